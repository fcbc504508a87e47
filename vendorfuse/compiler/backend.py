"""`torch.compile(backend="vendorfuse")`: our pass, then Inductor."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from vendorfuse import env
from vendorfuse.compiler import fused_ops
from vendorfuse.compiler.inductor import patched
from vendorfuse.compiler.options import Options, parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.report import dump
from vendorfuse.compiler.report.model import Report, publish
from vendorfuse.compiler.safeguards import attention, saved_tensors
from vendorfuse.lowering import tag, targets
from vendorfuse.lowering.op import OPS
from vendorfuse.lowering.runtime import availability, dispatch, fallback, prebuild
from vendorfuse.torch_compat.ahead_of_time import is_ahead_of_time, saveable
from vendorfuse.torch_compat.attention_patterns import reviewing_attention
from vendorfuse.torch_compat.dynamo import forget_specialised_floats, is_dynamo_signal, snapshot
from vendorfuse.torch_compat.inductor import aot_eager, inductor_wrapper, mode_options


class Backend:
    __name__ = "vendorfuse"

    def __init__(self) -> None:
        self._inductors: list[Any] = []

    def __call__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours = parse(options)
        why_eager = _why_eager(inputs, ours)
        wrap = saved_tensors.checked if _trains(inputs) else None
        if not is_ahead_of_time():
            compiled = self._compile(gm, inputs, mode, ours, why_eager)
            return wrap(compiled) if wrap else compiled
        if why_eager:
            raise RuntimeError(f"aot_compile can save only what Inductor builds. {why_eager}.")
        compiled = self._compile(gm, inputs, mode, ours, why_eager)
        version = tag.version() if fused_ops.calls(gm) else None
        return saveable(compiled, gm, wrap, before_loading=functools.partial(_load_kernels, version))

    def _compile(
        self, gm: GraphModule, inputs: Sequence[Any], mode: str | None, ours: Options, why_eager: str | None
    ) -> Callable[..., Any]:
        inductor = aot_eager if why_eager else self._inductor(mode, ours)

        restore = snapshot(gm)
        change = dump.Change(gm) if ours.dump else None
        report, untouched = Report(), False
        try:
            with prebuild.building() as start_build:
                report = fuse(gm, _with_mode(ours, mode), change, start_build)
                untouched = not fused_ops.calls(gm)
                if ours.strict != env.strict():  # the launches would go by the environment
                    fused_ops.retag(gm, strict=ours.strict)
                compiled = patched(inductor, _devices(inputs), not untouched, ours.strict)(gm, inputs)
        except Exception as error:
            if ours.strict or untouched or is_dynamo_signal(error):
                raise
            restore()
            fused_ops.retag(gm, target="cpu")  # calls of the functional API then trace to their references
            compiled = inductor(gm, inputs)  # if this raises too, the fault was not ours
            reason = fallback.reason("vendorfuse", error)
            fallback.warn(reason, "The graph went to Inductor")
            report = report.fallen_back(reason)
        if why_eager:
            report.faults.append(why_eager)
            fallback.warn_once(f"{why_eager}.")
        forget_specialised_floats()
        publish(report)
        if change:
            dump.write(change, report, ours)
        return compiled

    def _inductor(self, mode: str | None, ours: Options) -> Callable[..., Any]:
        """What compiles the rest of the graph."""
        options = reviewing_attention(ours.inductor, attention.review, version=tag.version())
        inductor = inductor_wrapper(mode, options)
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        return inductor

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to release CUDA graphs."""
        while self._inductors:
            self._inductors.pop().reset()


def _why_eager(inputs: Sequence[Any], ours: Options) -> str | None:
    """Where a stack has no Inductor, the rest of the graph runs eagerly."""
    for device in _devices(inputs):
        target = targets.choose(ours.target, device)
        if not availability.has_inductor(target, device):
            return (
                f"Inductor has no backend for the {target.name} target on {device.type}, "
                "so all that vendorfuse does not fuse runs eagerly"
            )
    return None


def _load_kernels(saved_by: str | None) -> None:
    """For a saved result of `aot_compile`. `saved_by` is the version of its fused ops, if it has any."""
    if saved_by is None:
        return
    if saved_by != tag.version():
        raise RuntimeError(
            "This function was saved by another version of vendorfuse, or with another TRITON_INTERPRET. "
            "Compile and save it again."
        )
    for op in OPS.values():
        dispatch.load_kernels(op)


def _with_mode(ours: Options, mode: str | None) -> Options:
    """The pass reads Inductor's options, and a mode stands for some."""
    return dataclasses.replace(ours, inductor=mode_options(mode) | ours.inductor) if mode else ours


def _trains(inputs: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs)


def _devices(inputs: Sequence[Any]) -> set[torch.device]:
    return {value.device for value in inputs if isinstance(value, torch.Tensor)}


backend = Backend()
