"""Ops that launch their kernels themselves, because Inductor cannot host Gluon or a dependent launch. Needs Triton.

Planning a launch takes the host longer than a small kernel takes the device. So an op is planned once
for each set of sizes, and then replayed with other tensors.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vendorfuse import torch_compat as compat
from vendorfuse.kernels.compat import INTERPRETED, first_launch
from vendorfuse.lowering import faults, launches
from vendorfuse.lowering.hosting import accepted, options_of
from vendorfuse.lowering.launches import Tiled
from vendorfuse.lowering.targets.plans import Tile

MOST_REPLAYS = 4096  # of one op; each dynamic size has its own

_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_NOT_TENSORS = frozenset([type(None), str, float])
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
_STAY = contextlib.nullcontext()
_thread = threading.local()


@dataclass(frozen=True)
class Call:
    """A launch."""

    kernel: Any
    programs: compat.Size
    options: dict[str, Any]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    @classmethod
    def of_tiles(
        cls, kernel: Any, tiles: compat.Size, tile: Tile, *arguments: Any, writes: Any = (), **constants: Any
    ) -> "Call":
        """What `hosting.launch_tiles` would launch."""
        loops = tile.programs is not None and compat.hint(tiles) > tile.programs
        constants |= {"ROWS": tile.rows, "BLOCK": tile.block, "LOOPS": loops}
        return cls(kernel, tile.programs if tile.programs and loops else tiles, options_of(tile), arguments, constants)


@dataclass(frozen=True)
class TorchCall:
    """A function of tensors that writes to one of them."""

    function: Callable[..., Any]
    arguments: tuple[Tensor, ...]


# Their tensors are the op's own arguments and results, not views of them. Any other is scratch.
Steps = Sequence[Call | TorchCall]


def direct_op(
    name: str, arguments: str, allocate: Callable[..., list[Tensor]], plan: Callable[..., Steps],
    fallback: Callable[..., list[Tensor]],
) -> None:  # fmt: skip
    """Register an op. `plan` takes the results, then the arguments. `faults.guarded` says what a fallback is."""
    replays: dict[Any, _Replay] = {}

    def steps(results: list[Tensor], args: Sequence[Any]) -> Steps:
        return plan(results, *args) if compat.hint(results[0].shape[0]) else []

    def run(site: str, *args: Any) -> list[Tensor]:
        is_known = site and not any(a.data_ptr() & 15 for a in args if type(a) not in _NOT_TENSORS)
        key = site if is_known else _signature(args)
        if replay := replays.get(key):
            return replay(args)
        args = tuple(map(compat.plain_alias, args))  # two may be one tensor, this time only
        results = allocate(*args)
        if len(replays) >= MOST_REPLAYS:
            replays.clear()
        replays[key] = _Replay(steps(results, args), args, results)
        return results

    @functools.cache
    def at(site: str) -> Callable[..., list[Tensor]]:
        return compat.without_dynamo(faults.guarded(name, functools.partial(run, site), fallback))

    def rehearse(*args: Any) -> list[Tensor]:
        results = allocate(*args)
        for call in steps(results, args) if launches.is_recording() else ():
            if isinstance(call, Call):
                launches.record(call.kernel, (call.programs,), call.options, call.arguments, call.constants)
        return results

    _LIBRARY.define(f"{name}({arguments}, str settings, str build) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, at(""), "CompositeExplicitAutograd")
    torch.library.register_fake(f"vendorfuse::{name}", rehearse, lib=_LIBRARY)
    compat.offer_shortcut(getattr(torch.ops.vendorfuse, name).default, at)


def _signature(args: Sequence[Any]) -> tuple[Any, ...]:
    """All that a plan and Triton's specialisation may depend on."""
    return tuple([
        a if type(a) in _NOT_TENSORS else (a.shape, a.stride(), a.dtype, a.get_device(), a.data_ptr() & 15)
        for a in args
    ])  # fmt: skip


class _Replay:
    """Making one takes the steps for the first time. It keeps no tensor."""

    def __init__(self, steps: Steps, args: Sequence[Any], results: Sequence[Tensor]) -> None:
        self._device, self._count = results[0].device, len(results)
        self._empty = compat.allocator(self._device)
        self._uses_tma = self._device.type == "cuda" and any(isinstance(a, Tiled) for s in steps for a in s.arguments)
        places = {id(value): place for place, value in enumerate((*args, *results))}
        scratch = {id(t): t for step in steps for t in _tensors(step) if id(t) not in places}
        places |= {key: place for place, key in enumerate(scratch, len(args) + len(results))}
        self._made = [(tuple(t.shape), t.stride(), t.dtype) for t in (*results, *scratch.values())]
        with self._on_device():
            self._steps = [(_take(s), operator.itemgetter(*(places[id(t)] for t in _tensors(s)))) for s in steps]

    def __call__(self, args: Sequence[Any]) -> list[Tensor]:
        with self._on_device():
            made = [self._empty(*layout) for layout in self._made]
            tensors = *args, *made
            for again, pick in self._steps:
                again(*pick(tensors))
        return made[: self._count]

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Triton uses the current one."""
        index = self._device.index
        if index is not None and index != compat.current_device_index():
            return torch.accelerator.device_index(index)
        if self._uses_tma and getattr(_thread, "index", None) != index:
            # Triton makes descriptors before it makes sure of a context, and autograd's threads start without one.
            torch.cuda.set_device(index)
            _thread.index = index
        return _STAY


def _tensors(step: Call | TorchCall) -> list[Tensor]:
    return [a.tensor if isinstance(a, Tiled) else a for a in step.arguments if isinstance(a, (Tensor, Tiled))]


def _take(step: Call | TorchCall) -> Callable[..., Any]:
    """Returns a function that takes the step again, given its tensors."""
    if isinstance(step, TorchCall):
        step.function(*step.arguments)
        return _on_plain_tensors(step.function)
    options = {} if INTERPRETED else accepted(step.options)
    again = first_launch(step.kernel, step.programs, list(map(_described, step.arguments)), step.constants, options)
    return _on_plain_tensors(again) if INTERPRETED else again


def _on_plain_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a step that runs torch's ops on its tensors. A compiled kernel takes only their addresses."""
    return lambda *tensors: function(*[t if type(t) in _PLAIN else compat.plain_alias(t) for t in tensors])


def _described(argument: Any) -> Any:
    if not isinstance(argument, Tiled):
        return argument
    from vendorfuse.kernels.gluon.compat import descriptor

    return descriptor(*argument)
