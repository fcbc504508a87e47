"""Learn which launches a fused op would make, with no GPU: its kernel ops record their plans."""

import contextvars
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from vendorfuse.lowering.runtime.plan import Launch, Plan, Tiled
from vendorfuse.torch_compat.sizes import hint, is_static, statically_known_true
from vendorfuse.torch_compat.tensors import fake_run, tree_leaves, tree_map_only


@dataclass(frozen=True)
class Descriptor:
    """What a kernel's compiler knows of a `Tiled` tensor."""

    dtype: torch.dtype
    block: tuple[int, ...]
    in_gluon: bool


@dataclass(frozen=True)
class Pointer:
    """What a kernel's compiler may know of a tensor."""

    dtype: torch.dtype
    aligned: bool  # to 16 bytes
    within_2gib: bool


@dataclass(frozen=True)
class Dynamic:
    """A size that may be another in the next call."""

    example: int


@dataclass(frozen=True)
class LaunchRecord:
    """Plain data, so that it can travel to a process that compiles it."""

    module: str  # that defines the kernel
    kernel: str
    grid: tuple[int, ...]  # at the example's sizes
    options: dict[str, Any]  # Triton's own, such as num_warps
    arguments: dict[str, Any]  # by name: a Pointer, a Descriptor, a Dynamic, a number or None
    constants: dict[str, Any]
    backward: bool = False


_recorded: contextvars.ContextVar[list[LaunchRecord] | None] = contextvars.ContextVar("launches", default=None)


def launches_of(op: Callable[..., Any], *args: Any) -> list[LaunchRecord]:
    """The launches of `op(*args)` and then, if a tensor requires a gradient, those of its backward.

    The tensors are fake or meta, and the op's tag names the target. Adds no guards. Empty without Triton.
    """
    forward: list[LaunchRecord] = []
    backward: list[LaunchRecord] = []
    token = _recorded.set(forward)
    try:
        # On this thread, because autograd's own threads do not see the recording.
        with (
            fake_run(args),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),  # it would look for NaN in tensors that have no values
        ):
            args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
            results = _differentiable(op(*tree_map_only(torch.SymFloat, hint, args)))
            _recorded.set(backward)
            if results:
                grads = list(map(torch.empty_like, results))
                torch.autograd.grad(results, _differentiable(args), grads, allow_unused=True)
    finally:
        _recorded.reset(token)
    return forward + [replace(launch, backward=True) for launch in backward]


def kernel_names() -> set[str]:
    """Of those that have been imported."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("vendorfuse.kernels.")]
    return {name for module in modules for name, value in vars(module).items() if hasattr(value, "arg_names")}


def is_active() -> bool:
    return _recorded.get() is not None


def record(plan: Plan) -> None:
    recorded = _recorded.get()
    assert recorded is not None
    for step in plan:
        if isinstance(step, Launch):
            function, grid = step.kernel.fn, tuple(map(hint, step.grid))
            arguments = dict(zip(inspect.signature(function).parameters, map(_described, step.args)))
            recorded.append(
                LaunchRecord(function.__module__, function.__name__, grid, step.options, arguments, step.constants)
            )


def _differentiable(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf) and leaf.requires_grad]


def _described(value: Any) -> Any:
    if isinstance(value, Tiled):
        return Descriptor(value.tensor.dtype, value.block, value.in_gluon)
    if isinstance(value, torch.Tensor):
        start, span = value.storage_offset(), sum((n - 1) * step for n, step in zip(value.shape, value.stride()))
        return Pointer(
            value.dtype,
            statically_known_true(start * value.itemsize % 16 == 0),
            statically_known_true(span * value.itemsize < 2**31),
        )
    if isinstance(value, torch.SymInt) and not is_static(value):
        return Dynamic(hint(value))
    return hint(value)
