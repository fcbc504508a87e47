"""Store our kernels with each cached backward graph.

Why: a traced launch names its kernel and its constants by their places in a table that each process fills anew.
AOTAutograd caches a backward graph without that table, and compiled autograd runs it. On a cache hit the places
would be empty, or hold another kernel.
Versions: 2.9 to 2.14. It can go when AOTAutograd's cache stores the table.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, Proxy

from vendorfuse.torch_compat.aot_autograd import is_traced_launch


class _Entry(NamedTuple):
    module: str
    kernel: str
    configs: list[Any] | None  # a launch with options has an autotuner of its own
    constants: dict[str, Any]


@functools.cache
def cache_kernels_with_backwards() -> None:
    """From now on, a cached graph carries the entries of our launches. Other graphs are stored as before."""
    serialized = _serialized_graph()
    serialize = serialized.__init__

    def with_entries(self: Any, gm: GraphModule) -> None:
        serialize(self, gm)
        entries = list(map(_entry, _launches(gm)))
        if any(entries):
            self.fn, self.args = _restored, (self.fn, self.args, entries)

    serialized.__init__ = with_entries


def _serialized_graph() -> Any:
    try:
        from torch._functorch._aot_autograd.aot_autograd_result import SerializedGraphModule
    except ImportError:  # torch 2.9
        return importlib.import_module("torch._functorch._aot_autograd.autograd_cache").SerializedGraphModule
    return SerializedGraphModule


def _graphs(gm: GraphModule) -> list[GraphModule]:
    return [module for _, module in sorted(gm.named_modules()) if isinstance(module, GraphModule)]


def _launches(gm: GraphModule) -> list[Node]:
    return [node for graph in _graphs(gm) for node in graph.graph.nodes if is_traced_launch(node)]


def _entry(launch: Node) -> _Entry | None:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    places: Any = launch.kwargs
    kernel: Any = table.get_kernel(places["kernel_idx"])
    if not kernel.fn.__module__.startswith("vendorfuse."):
        return None
    constants = table.get_constant_args(places["constant_args_idx"])
    return _Entry(kernel.fn.__module__, kernel.fn.__name__, getattr(kernel, "configs", None), constants)


def _restored(deserialize: Callable[..., GraphModule], args: Any, entries: Sequence[_Entry | None]) -> GraphModule:
    import triton
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    with _launches_traceable():
        gm = deserialize(*args)
    for launch, entry in zip(_launches(gm), entries, strict=True):
        if entry:
            kernel = getattr(importlib.import_module(entry.module), entry.kernel)
            kernel = triton.autotune(entry.configs, key=[])(kernel) if entry.configs else kernel
            launch.update_kwarg("kernel_idx", table.add_kernel(kernel))
            launch.update_kwarg("constant_args_idx", table.add_constant_args(entry.constants))
    for graph in _graphs(gm):
        graph.recompile()
    return gm


def _launches_traceable() -> contextlib.AbstractContextManager[Any]:
    """A stored graph is read by tracing its code, and older releases refuse to trace a launch."""
    from unittest import mock

    launch = torch.ops.higher_order.triton_kernel_wrapper_functional

    def traced(**kwargs: Any) -> Any:
        proxy = next((value for value in kwargs["kwargs"].values() if isinstance(value, Proxy)), None)
        return launch(**kwargs) if proxy is None else proxy.tracer.create_proxy("call_function", launch, (), kwargs)

    return mock.patch.object(torch.ops.higher_order, launch.__name__, traced)
