"""Shorter ways from Inductor's generated code to a launch. Without CUDA graphs, a small model waits for the host."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Collection, Iterator
from types import FunctionType
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd import profiler
from torch.utils._pytree import tree_leaves

_SHORTCUTS: list[OpOverload] = []


def offer_shortcut(op: OpOverload, at: Callable[[str], Callable[..., Any]]) -> None:
    """After `take_shortcuts`, Inductor's code calls `at(site)` for the op. The dispatcher costs half a launch.

    Calls with one `site` differ only in their tensors' addresses. It is "" if their sizes may differ too.
    """
    vars(op)["at"] = at
    _SHORTCUTS.append(op)


def take_shortcuts() -> None:
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        results = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        call: Any = next(call for call in reversed(V.graph.operations) if getattr(call, "op_overload", None) is op)
        tensors = [(t.get_device(), t.get_dtype(), *t.get_size(), *t.get_stride()) for t in call.inputs]
        others = [isinstance(arg, ir.IRNode) or arg for arg in (*args, *kwargs.values())]
        is_symbolic = any(getattr(leaf, "free_symbols", None) for leaf in tree_leaves([tensors, others]))
        site = "" if is_symbolic else hashlib.sha256(repr([tensors, others]).encode()).hexdigest()[:16]
        if not V.graph.cpp_wrapper:
            call.python_kernel_name = f'torch.ops.{op}.at("{site}")'
        return results

    while _SHORTCUTS:
        op = _SHORTCUTS.pop()
        lowering.needs_realized_inputs.add(op)
        lowering.lowerings[op] = functools.partial(lower, op)


@contextlib.contextmanager
def launching_statically(kernels: Collection[str]) -> Iterator[None]:
    """Inductor launches these hosted kernels, if built inside the block, as it does its own: Triton's way is slower.

    The setting does not reach Inductor's compile workers, so they are built in this process.
    """
    from unittest import mock

    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    build = AsyncCompile.triton

    def triton(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        settings = {"static_launch_user_defined_triton_kernels": True, "compile_threads": 1}
        with config.patch(settings) if name in kernels else contextlib.nullcontext():
            return build(self, name, *args, **kwargs)

    with mock.patch.object(AsyncCompile, "triton", triton):
        yield


@contextlib.contextmanager
def launching_by_address() -> Iterator[None]:
    """Code that Inductor builds, or loads from its caches, inside the block gets a `_Kernel` for each of its kernels.

    This rests on the insides of the static launcher, so it is only for the release that has run it on a card.
    """
    from unittest import mock

    from torch._inductor.async_compile import AsyncCompile

    if not (torch.__version__.startswith("2.11.") and torch.version.cuda):
        yield
        return
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    built = AsyncCompile.wait

    def wait(self: Any, scope: dict[str, Any]) -> None:
        built(self, scope)
        tuners = {name: value for name, value in scope.items() if type(value) is CachingAutotuner}
        scope |= {name: _Kernel(tuner) for name, tuner in tuners.items() if not _is_debugged(tuner)}

    with mock.patch.object(AsyncCompile, "wait", wait):
        yield


def _is_debugged(tuner: Any) -> bool:
    dumps = tuner.dump_launch_params or tuner.dump_launch_tensors or tuner.inductor_meta.get("store_cubin")
    return bool(dumps or tuner.triton_interpret)


class _Kernel:
    """Inductor's autotuner makes the first launch, which settles its settings, and any that a tool is watching."""

    def __init__(self, tuner: Any) -> None:
        from torch.utils._debug_mode import get_active_debug_mode

        self._tuner, self._launch, self._debug_mode = tuner, self._first_launch, get_active_debug_mode

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)

    @property
    def run(self) -> Callable[..., Any]:
        return self._tuner.run if profiler._is_profiler_enabled or self._debug_mode() else self._launch

    def _first_launch(self, *args: Any, **kwargs: Any) -> None:
        self._tuner.run(*args, **kwargs)
        (launcher,) = self._tuner.launchers
        self._launch = _by_address(launcher) if getattr(launcher, "_is_static", False) else self._tuner.run


def _by_address(launcher: Any) -> Any:
    """The same function, but torch's C++ gets addresses. Given a tensor, it asks the driver about its memory."""
    kernel = launcher.__globals__["runner"].__self__
    launch, function, warps, shared = kernel.C_impl._launch_kernel, kernel.function, kernel.num_warps, kernel.shared
    pointers = [place for place, kind in enumerate(kernel.arg_tys) if kind == "O"]
    no_scratch = [None] * (kernel.has_global_scratch + kernel.has_profile_scratch)
    kinds = kernel.arg_tys + "O" * len(no_scratch)

    def runner(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        values = [*args, *no_scratch]
        for place in pointers:
            values[place] = args[place].data_ptr()
        launch(function, x, y, z, warps, shared, kinds, tuple(values), stream)

    return FunctionType(launcher.__code__, launcher.__globals__ | {"runner": runner})
