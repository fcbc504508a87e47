"""Kernel ops that launch their kernels themselves. Needs Triton.

Inductor cannot launch Gluon kernels, and assumes that a dependent launch modifies all its inputs. Planning a launch
takes the host longer than a small kernel takes the device. So such an op is planned once for each set of sizes, and
then replayed with other tensors. Its plan must name the op's own arguments and results, not views of them: any other
tensor is taken for scratch memory.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED, accepted_options, descriptor, first_launch
from vendorfuse.lowering.runtime import fallback
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, Tiled, TorchCall
from vendorfuse.torch_compat.patches.extern_call import register_extern_call
from vendorfuse.torch_compat.tensors import allocator, current_device_index, plain_alias, without_dynamo

MAX_REPLAYS = 4096  # of one op; each dynamic size has its own

_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_NOT_TENSORS = frozenset([type(None), str, float])
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
_STAY = contextlib.nullcontext()
_thread = threading.local()


def register(op: KernelOp) -> None:
    replays: dict[Any, _Replay] = {}

    def run(layout_key: str, *inputs: Any) -> list[Tensor] | None:
        is_known = layout_key and not any(a.data_ptr() & 15 for a in inputs if type(a) not in _NOT_TENSORS)
        key = layout_key if is_known else _signature(inputs)
        if replay := replays.get(key):
            return replay(inputs) or None
        inputs = tuple(map(plain_alias, inputs))  # two may be one tensor, this time only
        results = op.results_for(inputs)
        if len(replays) >= MAX_REPLAYS:
            replays.clear()
        plan = op.plan_for(inputs, results) if inputs[0].numel() else []
        replays[key] = _Replay(plan, inputs, results)
        return results or None

    @functools.cache
    def for_layout(layout_key: str) -> Callable[..., Any]:
        return without_dynamo(fallback.guarded(op, functools.partial(run, layout_key)))

    _LIBRARY.define(op.name + op.schema(), tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(op.name, for_layout(""), "CompositeExplicitAutograd")
    torch.library.register_fake(f"vendorfuse::{op.name}", op.declared(op.fake), lib=_LIBRARY)
    register_extern_call(getattr(torch.ops.vendorfuse, op.name).default, for_layout)


def _signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """All that a plan and Triton's specialisation may depend on."""
    return tuple([
        a if type(a) in _NOT_TENSORS else (a.shape, a.stride(), a.dtype, a.get_device(), a.data_ptr() & 15)
        for a in inputs
    ])  # fmt: skip


class _Replay:
    """Making one runs the plan for the first time. It keeps no tensor."""

    def __init__(self, plan: Plan, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        self._device, self._count = inputs[0].device, len(results)
        self._empty = allocator(self._device)
        self._uses_tma = self._device.type == "cuda" and any(isinstance(a, Tiled) for s in plan for a in s.args)
        places = {id(value): place for place, value in enumerate((*inputs, *results))}
        scratch = {id(t): t for step in plan for t in _tensors(step) if id(t) not in places}
        places |= {key: place for place, key in enumerate(scratch, len(inputs) + len(results))}
        self._made = [(tuple(t.shape), t.stride(), t.dtype) for t in (*results, *scratch.values())]
        with self._on_device():
            self._steps = [(_run(s), operator.itemgetter(*(places[id(t)] for t in _tensors(s)))) for s in plan]

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        with self._on_device():
            made = [self._empty(*layout) for layout in self._made]
            tensors = *inputs, *made
            for again, pick in self._steps:
                again(*pick(tensors))
        return made[: self._count]

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Triton uses the current one."""
        index = self._device.index
        if index is not None and index != current_device_index():
            return torch.accelerator.device_index(index)
        if self._uses_tma and getattr(_thread, "index", None) != index:
            # Triton makes descriptors before it makes sure of a context, and autograd's threads start without one.
            torch.cuda.set_device(index)
            _thread.index = index
        return _STAY


def _tensors(step: Launch | TorchCall) -> list[Tensor]:
    return [a.tensor if isinstance(a, Tiled) else a for a in step.args if isinstance(a, (Tensor, Tiled))]


def _run(step: Launch | TorchCall) -> Callable[..., Any]:
    """Returns a function that runs the step again, given its tensors."""
    if isinstance(step, TorchCall):
        step.function(*step.args)
        return _on_plain_tensors(step.function)
    (programs,) = step.grid
    options = {} if INTERPRETED else accepted_options(step.options)
    again = first_launch(step.kernel, programs, list(map(_described, step.args)), step.constants, options)
    return _on_plain_tensors(again) if INTERPRETED else again


def _on_plain_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a step that runs torch's ops on its tensors. A compiled kernel takes only their addresses."""
    return lambda *tensors: function(*[t if type(t) in _PLAIN else plain_alias(t) for t in tensors])


def _described(argument: Any) -> Any:
    if not isinstance(argument, Tiled):
        return argument
    if not argument.in_gluon:
        return descriptor(argument.tensor, argument.block)
    from vendorfuse.kernels.gluon import compat

    return compat.descriptor(argument.tensor, argument.block, argument.transposed)
