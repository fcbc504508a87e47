"""Ops that launch their kernel themselves, because Inductor cannot host Gluon or a dependent launch. Needs Triton.

Planning a launch takes the host longer than a small kernel takes the device. So a launch is planned once
for each set of sizes, and then replayed with other tensors.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED, first_launch
from vendorfuse.lowering import faults, launches
from vendorfuse.lowering.hosting import accepted
from vendorfuse.lowering.launches import Tiled
from vendorfuse.torch_compat import Size, without_dynamo

MOST_REPLAYS = 4096  # of one op; each dynamic size has its own

_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_thread = threading.local()


@dataclass(frozen=True)
class Call:
    """A launch. Its tensors are the op's own arguments and results, not views of them."""

    kernel: Any
    programs: Size
    options: dict[str, Any]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def direct_op(
    name: str, arguments: str, allocate: Callable[..., list[Tensor]], plan: Callable[..., Call | None],
    otherwise: Callable[..., list[Tensor]],
) -> None:  # fmt: skip
    """Register an op. `plan` takes the results, then the arguments. `otherwise` serves if it gives none, or fails."""
    replays: dict[tuple[Any, ...], _Replay] = {}

    def run(*args: Any) -> list[Tensor]:
        key = _signature(args)
        if (replay := replays.get(key)) and not launches.is_recording():
            return replay(args)
        results = allocate(*args)
        if not (call := plan(results, *args)):
            return otherwise(*args)
        if len(replays) >= MOST_REPLAYS:
            replays.clear()
        replays[key] = _Replay(call, args, results)
        return results

    def rehearse(*args: Any) -> list[Tensor]:
        results = allocate(*args)
        if launches.is_recording() and (call := plan(results, *args)):
            launches.record(call.kernel, (call.programs,), call.options, call.arguments, call.constants)
        return results

    _LIBRARY.define(f"{name}({arguments}, str settings, str build) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, without_dynamo(faults.guarded(name, run, otherwise)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"vendorfuse::{name}", rehearse, lib=_LIBRARY)


def _signature(args: Sequence[Any]) -> tuple[Any, ...]:
    """All that a plan and Triton's specialisation may depend on, and which arguments are the same tensor."""
    ids = list(map(id, args))
    return tuple(
        (a.shape, a.stride(), a.dtype, a.device, a.data_ptr() % 16, ids.index(i)) if isinstance(a, Tensor) else a
        for a, i in zip(args, ids)
    )


class _Replay:
    """Making one launches the kernel for the first time. It keeps no tensor."""

    def __init__(self, call: Call, args: Sequence[Any], results: Sequence[Tensor]) -> None:
        self._device = results[0].device
        self._results = [(result.shape, result.dtype) for result in results]
        self._constants = [None if isinstance(a, (Tensor, Tiled)) else a for a in call.arguments]
        self._tensors: list[tuple[int, int, Callable[[Tensor], Any] | None]] = []
        self._uses_tma = self._device.type == "cuda" and any(isinstance(a, Tiled) for a in call.arguments)
        ids = list(map(id, (*args, *results)))
        for place, argument in enumerate(call.arguments):
            if isinstance(argument, Tiled):
                from vendorfuse.kernels.gluon.compat import describer

                self._tensors.append((place, ids.index(id(argument.tensor)), describer(*argument)))
            elif isinstance(argument, Tensor):
                self._tensors.append((place, ids.index(id(argument)), None))
        options = {} if INTERPRETED else accepted(call.options)
        with self._on_device():
            self._launch = first_launch(
                call.kernel, call.programs, self._filled(args, results), call.constants, options
            )

    def __call__(self, args: Sequence[Any]) -> list[Tensor]:
        results = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._results]
        with self._on_device():
            self._launch(self._filled(args, results))
        return results

    def _filled(self, args: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
        if self._uses_tma and getattr(_thread, "device", None) != self._device:
            # Triton makes descriptors before it makes sure of a context, and autograd's threads start without one.
            torch.cuda.set_device(self._device)
            _thread.device = self._device
        tensors, arguments = (*args, *results), self._constants.copy()
        for place, index, describe in self._tensors:
            arguments[place] = describe(tensors[index]) if describe else tensors[index]
        return arguments

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Triton uses the current one."""
        if self._device.index is None:
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self._device.index)
