"""Take our kernels back out of a backward graph that Inductor cannot build.

A backward is built at its first use, when the forward has run and its inputs are gone. By then the graph holds
bare launches. So tracing leaves a note on each, which says from which kernel op's call it came. Building the
backward with the forward would need none of this, but torch then refuses `retain_graph=True`.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from vendorfuse.torch_compat.aot_autograd import graph_behind, is_traced_launch, node_of
from vendorfuse.torch_compat.tensors import tree_leaves, tree_map_only

_NOTE = "vendorfuse_call"
_UNPLACED = (Node, torch.Tensor, torch.SymInt, torch.SymFloat)  # these mean nothing in another graph


@dataclass(frozen=True)
class _Slot:
    """Where a tensor is found among a call's launches."""

    launch: int
    parameter: str


@dataclass(frozen=True, eq=False)
class _Call:
    fallback: Callable[[], Any]  # gives an op that Inductor does not look into
    args: Any  # with slots for tensors
    results: Any


def annotated(launch: Callable[..., Any], fallback: Callable[[], Any], args: tuple[Any, ...]) -> Any:
    """`launch(*args)`, with a note on each launch that this adds to the graph. The graph is otherwise the same."""
    graph = graph_behind(args[0])
    if graph is None:
        return launch(*args)
    inputs = tree_map_only(torch.Tensor, node_of, args)
    last = next(iter(reversed(graph.nodes)))
    results = launch(*args)

    launches = []
    while (last := last.next).op != "root":
        if is_traced_launch(last):
            launches.append(last)
    call = _Call(
        fallback,
        tree_map_only(Node, lambda node: _read_at(node, launches), inputs),
        tree_map_only(torch.Tensor, lambda result: _written_at(node_of(result), launches), results),
    )
    if not any(isinstance(leaf, _UNPLACED) for leaf in tree_leaves((call.args, call.results))):
        for index, node in enumerate(launches):
            node.meta[_NOTE] = call, index
    return results


def _read_at(tensor: Node, launches: list[Node]) -> _Slot | Node:
    """The node itself if no launch takes it or a copy of it."""
    for index, launch in enumerate(launches):
        for parameter, arg in _arguments(launch).items():
            while arg is not tensor and getattr(arg, "target", None) is torch.ops.aten.clone.default:
                arg = arg.args[0]
            if arg is tensor:
                return _Slot(index, parameter)
    return tensor


def _written_at(result: Any, launches: list[Node]) -> _Slot | Node:
    if getattr(result, "target", None) is operator.getitem and result.args[0] in launches:
        return _Slot(launches.index(result.args[0]), result.args[1])
    return result


def _arguments(launch: Any) -> dict[str, Any]:
    return launch.kwargs["kwargs"]


def has_launches(graph: Graph) -> bool:
    return any(_NOTE in node.meta for node in graph.nodes)


def replace_launches(graph: Graph) -> None:
    """Put each kernel op's fallback in place of its launches."""
    calls: dict[_Call, dict[int, Node]] = defaultdict(dict)
    for node in graph.nodes:
        if _NOTE in node.meta:
            call, index = node.meta[_NOTE]
            calls[call][index] = node
    for call, launches in calls.items():
        readers = {leaf.launch for leaf in tree_leaves(call.args) if isinstance(leaf, _Slot)}
        if readers <= launches.keys():  # else this is the end of a forward call, computed again: it has been built
            with graph.inserting_before(launches[max(readers)]):
                _replace(graph, call, launches)
    graph.lint()


def _replace(graph: Graph, call: _Call, launches: dict[int, Node]) -> None:
    args = tree_map_only(_Slot, lambda slot: _arguments(launches[slot.launch])[slot.parameter], call.args)
    whole = graph.call_function(call.fallback(), args)
    written = {
        (slot.launch, slot.parameter): graph.call_function(operator.getitem, (whole, index))
        for index, slot in enumerate(call.results)
    }
    for index, launch in launches.items():
        for item in list(launch.users):
            # The others are scratch, or inputs: torch takes a kernel that does not compile to write them all.
            parameter = str(item.args[1])
            item.replace_all_uses_with(written.get((index, parameter), _arguments(launch)[parameter]))
            graph.erase_node(item)
        graph.erase_node(launch)
