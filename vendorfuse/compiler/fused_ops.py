"""The calls of our ops in a graph and its subgraphs."""

import dataclasses
from typing import Any

from torch.fx import GraphModule, Node

from vendorfuse.lowering.tag import CompileTag


def graphs(gm: GraphModule) -> list[GraphModule]:
    return [module for module in gm.modules() if isinstance(module, GraphModule)]


def calls(gm: GraphModule) -> list[Node]:
    """Those that the pass put in, and calls of the functional API."""
    nodes = (node for module in graphs(gm) for node in module.graph.nodes if node.op == "call_function")
    return [node for node in nodes if str(node.target).startswith("vendorfuse.")]


def retag(gm: GraphModule, **fields: Any) -> None:
    for node in calls(gm):
        changed = dataclasses.replace(CompileTag.from_json(str(node.args[-1])), **fields)
        node.update_arg(len(node.args) - 1, changed.to_json())
    for module in graphs(gm):
        module.recompile()
