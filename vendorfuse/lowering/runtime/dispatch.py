"""Register a fused op with torch. Each call then goes to its kernels or, where they do not apply, to its reference."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import sharding
from vendorfuse.lowering.args import Role, names_with, needs_gradient, with_signature
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.op import OPS, FusedOp
from vendorfuse.lowering.runtime import availability, recording
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.tensors import is_dtensor, viewable, without_autocast, without_dynamo

_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_registering = threading.Lock()
_switched_off = contextvars.ContextVar("kernels_switched_off", default=False)


def register(op: FusedOp) -> FusedOp:
    """Given DTensors that one of its splits covers, the op sees this rank's shards. It sees others as they are."""
    written = names_with(op.args, Role.WRITTEN)

    def on_tensors(config: OpConfig, tag: CompileTag, *values: Any) -> list[Tensor]:
        args = op.args._make(v if name in written else viewable(v) for name, v in zip(op.args._fields, values))
        with without_autocast(args[0].device):  # the config has the dtypes that autocast chose in the graph
            if op.implementation and kernels_apply(op, args, config, tag):
                return op.implementation(args, config, tag)
            return op.reference(args, config)

    def run(*inputs: Any) -> list[Tensor]:
        values, config, tag = inputs[:-2], op.config.from_json(inputs[-2]), CompileTag.from_json(inputs[-1])
        if any(map(is_dtensor, values)):
            plan = sharding.plan(op.splits(op.args(*values), config), values)
            if isinstance(plan, sharding.Plan):
                return plan.run(functools.partial(on_tensors, config, tag), values)
        return on_tensors(config, tag, *values)

    define_composite(op.name, with_signature(run, op.args, list[Tensor]), written)
    OPS[op.config] = op
    return op


def define_composite(name: str, function: Callable[..., Any], written: list[str]) -> None:
    """An op that Dynamo keeps whole and AOTAutograd traces through. Its last argument must be a tag."""
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=written))
    _LIBRARY.impl(name, without_dynamo(function), "CompositeImplicitAutograd")


def kernels_apply(op: FusedOp, args: Any, config: OpConfig, tag: CompileTag) -> bool:
    device, trains = args[0].device, needs_gradient(args)
    target = tag.target_on(device)
    if (trains and not op.has_backward) or availability.why_unsupported(args, config, target):
        return False
    if recording.is_active():  # as the target would on its own device
        return load_kernels(op)
    if _switched_off.get() or availability.why_not_runnable(target, device):
        return False
    return load_kernels(op) and not (tag.self_check and availability.why_self_check_fails(args, config, target, trains))


def load_kernels(op: FusedOp) -> bool:
    """Register its kernel ops with torch, if Triton is there. How depends on whether Triton interprets."""
    if availability.triton_problem():
        return False
    with _registering:
        for kernel_op in op.kernel_ops:
            _register_once(kernel_op)
    return True


@functools.cache
def _register_once(kernel_op: KernelOp) -> None:
    from vendorfuse.lowering.runtime import inductor, replay

    (replay if kernel_op.replayed else inductor).register(kernel_op)


@contextlib.contextmanager
def kernels_switched_off() -> Iterator[None]:
    """Fused ops called eagerly inside the block use their references."""
    token = _switched_off.set(True)
    try:
        yield
    finally:
        _switched_off.reset(token)
