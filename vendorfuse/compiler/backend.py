"""`torch.compile(backend="vendorfuse")`: our pass, then Inductor."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vendorfuse import env
from vendorfuse.compiler.options import Options, parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.report import dump
from vendorfuse.compiler.report.model import Report, publish
from vendorfuse.compiler.safeguards import attention, saved_tensors
from vendorfuse.lowering import tag, targets
from vendorfuse.lowering.op import OPS
from vendorfuse.lowering.runtime import availability, backward_fallback, dispatch, fallback, prebuild
from vendorfuse.lowering.runtime.recording import kernel_names
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.ahead_of_time import is_ahead_of_time, saveable
from vendorfuse.torch_compat.attention_patterns import reviewing_attention
from vendorfuse.torch_compat.dynamo import forget_specialised_floats, is_dynamo_signal, snapshot
from vendorfuse.torch_compat.inductor import aot_eager, inductor_through, inductor_wrapper, mode_options, uncached
from vendorfuse.torch_compat.patches import extern_call, update_order
from vendorfuse.torch_compat.patches.kernel_ir_cache import caching_kernel_ir
from vendorfuse.torch_compat.patches.static_launch import launching_statically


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
        version = tag.version() if _fused_ops(gm) else None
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
                untouched = not _fused_ops(gm)
                if ours.strict != env.strict():  # the launches would go by the environment
                    _retag(gm, strict=ours.strict)
                needs_patches = not untouched or (update_order.IS_NEEDED and torch.device("cpu") in _devices(inputs))
                build = _with_patches(inductor, inputs, ours.strict) if needs_patches else inductor
                compiled = build(gm, inputs)
        except Exception as error:
            if ours.strict or untouched or is_dynamo_signal(error):
                raise
            restore()
            _retag(gm, target="cpu")  # calls of the functional API then trace to their references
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


def _graphs(gm: GraphModule) -> list[GraphModule]:
    return [module for module in gm.modules() if isinstance(module, GraphModule)]


def _fused_ops(gm: GraphModule) -> list[Node]:
    """Those that the pass put in, and calls of the functional API."""
    calls = (node for module in _graphs(gm) for node in module.graph.nodes if node.op == "call_function")
    return [node for node in calls if str(node.target).startswith("vendorfuse.")]


def _retag(gm: GraphModule, **fields: Any) -> None:
    for node in _fused_ops(gm):
        changed = dataclasses.replace(CompileTag.from_json(str(node.args[-1])), **fields)
        node.update_arg(len(node.args) - 1, changed.to_json())
    for module in _graphs(gm):
        module.recompile()


def _with_patches(inductor: Callable[..., Any], inputs: Sequence[Any], strict: bool) -> Callable[..., Any]:
    """Inductor builds a backward at its first use, long after the backend has returned."""
    if inductor is aot_eager:
        return inductor
    is_proven = any(targets.detect(device).proven for device in _devices(inputs))

    def each_graph(build: Callable[[], Any], gm: GraphModule, is_backward: bool) -> Any:
        extern_call.install()
        ours = kernel_names() if is_proven else ()
        with caching_kernel_ir(), launching_statically(ours), update_order.keeping_updates_in_order():
            return _build_backward(build, gm) if is_backward and not strict else build()

    return caching_kernel_ir()(inductor_through(inductor, each_graph))


def _build_backward(build: Callable[[], Any], gm: GraphModule) -> Any:
    if not any(backward_fallback.has_launches(module.graph) for module in _graphs(gm)):
        return build()
    restore = snapshot(gm)
    try:
        return build()
    except Exception as error:
        if is_dynamo_signal(error):
            raise
        restore()
        for module in _graphs(gm):
            backward_fallback.replace_launches(module.graph)
            module.recompile()
        with uncached():  # or later runs would be slow, with no warning
            compiled = build()  # if this raises too, the fault was not ours
        fallback.tell(fallback.reason("building a backward", error), "PyTorch references run in place of its kernels")
        return compiled


backend = Backend()
