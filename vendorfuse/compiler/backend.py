"""`torch.compile(backend="vendorfuse")`: our pass, then Inductor."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import attention, caches, dump, saved_tensors
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import Options, parse
from vendorfuse.compiler.report import Report, publish
from vendorfuse.lowering import availability, faults, targets, unhosting
from vendorfuse.lowering.fused_op import build_tag
from vendorfuse.lowering.launches import kernel_names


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
        if not compat.is_ahead_of_time():
            compiled = self._compile(gm, inputs, mode, ours, why_eager)
            return wrap(compiled) if wrap else compiled
        if why_eager:
            raise RuntimeError(f"aot_compile can save only what Inductor builds. {why_eager}.")
        compiled = self._compile(gm, inputs, mode, ours, why_eager)
        tag = build_tag("") if _fused_ops(gm) else None
        return compat.saveable(compiled, gm, wrap, before_loading=functools.partial(_load_kernels, tag))

    def _compile(
        self, gm: GraphModule, inputs: Sequence[Any], mode: str | None, ours: Options, why_eager: str | None
    ) -> Callable[..., Any]:
        inductor = compat.aot_eager if why_eager else self._inductor(mode, ours)

        restore = compat.snapshot(gm)
        change = dump.Change(gm) if ours.dump else None
        report, untouched = Report(), False
        try:
            report = fuse(gm, _with_mode(ours, mode), change)
            untouched = not _fused_ops(gm)
            _retag(gm, lambda tag: faults.marked(tag, ours.strict))
            build = inductor if untouched else _watched(inductor, inputs, ours.strict)
            compiled = caches.despite_damage(lambda: build(gm, inputs))
        except Exception as error:
            if ours.strict or untouched or compat.is_dynamo_signal(error):
                raise
            restore()
            _retag(gm, lambda _: build_tag("cpu"))  # direct ops then trace to their definitions
            compiled = inductor(gm, inputs)  # if this raises too, the fault was not ours
            reason = faults.reason("vendorfuse", error)
            faults.warn(reason, "The graph went to Inductor")
            report = report.fallen_back(reason)
        if why_eager:
            report.faults.append(why_eager)
            _warn_once(why_eager)
        compat.forget_specialised_floats()
        publish(report)
        if change:
            dump.write(change, report, ours)
        return compiled

    def _inductor(self, mode: str | None, ours: Options) -> Callable[..., Any]:
        """What compiles the rest of the graph."""
        options = compat.reviewing_attention(ours.inductor, attention.review, version=build_tag(""))
        inductor = compat.inductor_wrapper(mode, options)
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


@functools.cache
def _warn_once(message: str) -> None:
    """Python's own filter forgets what it has shown whenever torch compiles."""
    warnings.warn(f"{message}.", stacklevel=2)


def _load_kernels(tag: str | None) -> None:
    """For a saved result of `aot_compile`. `tag` is that of its fused ops, if it has any."""
    if tag is None:
        return
    if tag != build_tag(""):
        raise RuntimeError(
            "This function was saved by another version of vendorfuse, or with another TRITON_INTERPRET. "
            "Compile and save it again."
        )
    availability.triton_problem()  # registers the kernels' ops


def _with_mode(ours: Options, mode: str | None) -> Options:
    """The pass reads Inductor's options, and a mode stands for some."""
    return dataclasses.replace(ours, inductor=compat.mode_options(mode) | ours.inductor) if mode else ours


def _trains(inputs: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs)


def _devices(inputs: Sequence[Any]) -> set[torch.device]:
    return {value.device for value in inputs if isinstance(value, torch.Tensor)}


def _graphs(gm: GraphModule) -> list[GraphModule]:
    return [module for module in gm.modules() if isinstance(module, GraphModule)]


def _fused_ops(gm: GraphModule) -> list[Node]:
    """Those that the pass put in, and direct ones."""
    calls = (node for module in _graphs(gm) for node in module.graph.nodes if node.op == "call_function")
    return [node for node in calls if str(node.target).startswith("vendorfuse.")]


def _retag(gm: GraphModule, change: Callable[[str], str]) -> None:
    stale = [node for node in _fused_ops(gm) if change(str(node.args[-1])) != node.args[-1]]
    for node in stale:
        node.update_arg(len(node.args) - 1, change(str(node.args[-1])))
    for module in _graphs(gm) if stale else ():
        module.recompile()


def _watched(inductor: Callable[..., Any], inputs: Sequence[Any], strict: bool) -> Callable[..., Any]:
    """Inductor builds a backward at its first use, long after the backend has returned."""
    if inductor is compat.aot_eager:
        return inductor
    compat.take_shortcuts()
    is_proven = any(targets.detect(device).proven for device in _devices(inputs))

    @contextlib.contextmanager
    def adapted() -> Iterator[None]:
        with (
            compat.reading_each_kernel_once(),
            compat.launching_by_address() if is_proven else contextlib.nullcontext(),
        ):
            yield

    def each_graph(*args: Any) -> Any:
        with adapted(), compat.launching_statically(kernel_names() if is_proven else ()):
            return _build(strict, *args)

    return adapted()(compat.inductor_through(inductor, each_graph))


def _build(strict: bool, build: Callable[[], Any], gm: GraphModule, is_backward: bool) -> Any:
    if strict or not is_backward or not any(unhosting.has_launches(module.graph) for module in _graphs(gm)):
        return build()
    restore = compat.snapshot(gm)
    try:
        return build()
    except Exception as error:
        if compat.is_dynamo_signal(error):
            raise
        restore()
        for module in _graphs(gm):
            unhosting.unhost(module.graph)
            module.recompile()
        with compat.uncached():  # or later runs would be slow, with no warning
            compiled = build()  # if this raises too, the fault was not ours
        faults.tell(faults.reason("building a backward", error), "PyTorch definitions run in place of its kernels")
        return compiled


backend = Backend()
