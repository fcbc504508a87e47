"""Inductor, with our patches around each graph that it builds. It builds a backward at its first use."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule

from vendorfuse.compiler.fused_ops import graphs
from vendorfuse.lowering import targets
from vendorfuse.lowering.runtime import backward_fallback, fallback
from vendorfuse.lowering.runtime.recording import kernel_names
from vendorfuse.torch_compat.dynamo import is_dynamo_signal, snapshot
from vendorfuse.torch_compat.inductor import aot_eager, inductor_through, uncached
from vendorfuse.torch_compat.patches import extern_call, update_order
from vendorfuse.torch_compat.patches.kernel_ir_cache import caching_kernel_ir
from vendorfuse.torch_compat.patches.static_launch import launching_statically

Compiler = Callable[..., Any]


def patched(inductor: Compiler, devices: Collection[torch.device], has_fused_ops: bool, strict: bool) -> Compiler:
    """A graph without our ops gets only the patch that keeps its results right, and only where that is needed."""
    if inductor is aot_eager:
        return inductor
    if has_fused_ops:
        return _for_our_kernels(inductor, devices, strict)
    if update_order.IS_NEEDED and torch.device("cpu") in devices:
        return inductor_through(inductor, lambda build, gm, is_backward: _in_order(build))
    return inductor


def _in_order(build: Callable[[], Any]) -> Any:
    with update_order.keeping_updates_in_order():
        return build()


def _for_our_kernels(inductor: Compiler, devices: Collection[torch.device], strict: bool) -> Compiler:
    is_proven = any(targets.detect(device).proven for device in devices)

    def each_graph(build: Callable[[], Any], gm: GraphModule, is_backward: bool) -> Any:
        extern_call.install()
        ours = kernel_names() if is_proven else ()
        with caching_kernel_ir(), launching_statically(ours), update_order.keeping_updates_in_order():
            return _build_backward(build, gm) if is_backward and not strict else build()

    return caching_kernel_ir()(inductor_through(inductor, each_graph))


def _build_backward(build: Callable[[], Any], gm: GraphModule) -> Any:
    if not any(backward_fallback.has_launches(module.graph) for module in graphs(gm)):
        return build()
    restore = snapshot(gm)
    try:
        return build()
    except Exception as error:
        if is_dynamo_signal(error):
            raise
        restore()
        for module in graphs(gm):
            backward_fallback.replace_launches(module.graph)
            module.recompile()
        with uncached():  # or later runs would be slow, with no warning
            compiled = build()  # if this raises too, the fault was not ours
        fallback.tell(fallback.reason("building a backward", error), "PyTorch references run in place of its kernels")
        return compiled
