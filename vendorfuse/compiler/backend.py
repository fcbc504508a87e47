"""`torch.compile(backend="vendorfuse")`: our pass, then Inductor."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import caches, dump, saved_tensors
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
        inductor = self._inductor(inputs, mode, ours)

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
        compat.forget_specialised_floats()
        publish(report)
        if change:
            dump.write(change, report, ours)
        return saved_tensors.checked(compiled) if _trains(inputs) else compiled

    def _inductor(self, inputs: Sequence[Any], mode: str | None, ours: Options) -> Callable[..., Any]:
        """What compiles the rest of the graph. Where a stack has no Inductor, the rest runs eagerly."""
        devices = _devices(inputs)
        if not all(availability.has_inductor(targets.choose(ours.target, device), device) for device in devices):
            return compat.aot_eager
        inductor = compat.inductor_wrapper(mode, ours.inductor)
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        return inductor

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to release CUDA graphs."""
        while self._inductors:
            self._inductors.pop().reset()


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
