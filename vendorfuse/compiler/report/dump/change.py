"""A graph before and after the pass, as code and as networkx graphs in program order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vendorfuse.compiler.ir.view import example
from vendorfuse.compiler.report import build
from vendorfuse.compiler.select.choose import Decision
from vendorfuse.lowering.config import dtype_name
from vendorfuse.torch_compat.dynamo import checkpointed_region
from vendorfuse.torch_compat.tensors import OpOverload

# Light enough for black text. Matches that are left to Inductor are grey.
_COLOURS = ("#a6d8f5", "#ffd08a", "#b5e3a9", "#e3bdf0", "#f7b6b6", "#f2ea8f", "#a3e4d7", "#d9c3a5")
_GREY = "#dddddd"


@dataclass(frozen=True)
class Region:
    """The kind of match that a node belongs to."""

    label: str
    colour: str


class Picture:
    """`graph` has a node for each input and call, with `op`, `result`, `module`, `source`, and `region` if in one.

    Checkpointed regions are drawn in place.
    """

    def __init__(self, gm: GraphModule) -> None:
        import networkx  # late, as it is slow to import

        self.code = gm.print_readable(print_output=False)
        self.graph: Any = networkx.DiGraph()
        self.names: dict[Node, str] = {}
        self._add(gm, "")

    def _add(self, gm: GraphModule, prefix: str) -> None:
        for node in gm.graph.nodes:
            if node in self.names or (node.op == "get_attr" and not torch.is_tensor(example(node))):
                continue
            inputs = node.all_input_nodes
            if region := checkpointed_region(node):
                given = zip(region.graph.find_nodes(op="placeholder"), node.args[1:])
                self.names.update({inner: self.names[outer] for inner, outer in given if isinstance(outer, Node)})
                self._add(region, f"{prefix}{node.args[0]}.")
                inputs = region.graph.find_nodes(op="output")
            name = self.names[node] = prefix + node.name
            self.graph.add_node(
                name, op=_op(node), result=_result(node), module=build.module(node), source=build.source(node)
            )
            self.graph.add_edges_from((self.names[earlier], name) for earlier in inputs if earlier in self.names)


class Change:
    """Made before the passes, and finished after them."""

    def __init__(self, gm: GraphModule) -> None:
        self.before = self.after = Picture(gm)
        self.decisions: list[Decision] = []

    def finish(self, gm: GraphModule, decisions: list[Decision]) -> None:
        self.after, self.decisions = Picture(gm), decisions
        colours: dict[str, str] = {}
        ops: dict[tuple[str, int], Region] = {}
        for decision in self.decisions:
            match, label = decision.match, "+".join(decision.match.patterns)
            if decision.reason:
                region, pictures = Region(f"{label}, left to Inductor", _GREY), [self.before, self.after]
            else:
                colour = colours.setdefault(label, _COLOURS[len(colours) % len(_COLOURS)])
                region, pictures = Region(label, colour), [self.before]
                ops[match.config.to_json(), sum(arg is not None for arg in match.args)] = region
            # A call that changes nothing, such as a cast to the same dtype, is only another name for a value.
            inside = {node for value in match.interior for node in value.fx_nodes if node not in self.after.names}
            for node in inside | {value.node for value in match.interior}:
                for picture in pictures:
                    if node in picture.names:
                        picture.graph.nodes[picture.names[node]]["region"] = region
        self._mark_inserted(ops)

    def _mark_inserted(self, ops: dict[tuple[str, int], Region]) -> None:
        """A fused op is known by its arguments, and passes its region on to the new nodes that read it."""
        regions: dict[Node, Region | None] = {}
        for node, name in self.after.names.items():
            if node in self.before.names:
                continue
            if _is_fused_op(node):
                *args, config, _ = node.args
                regions[node] = ops.get((str(config), sum(arg is not None for arg in args)))
            else:
                regions[node] = next(filter(None, map(regions.get, node.all_input_nodes)), None)
            self.after.graph.nodes[name]["region"] = regions[node]

    def undo(self) -> None:
        """The graph went to Inductor as it was."""
        for _, node in self.before.graph.nodes(data=True):
            node.pop("region", None)
        self.after = self.before


def _is_fused_op(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "vendorfuse"


def _op(node: Node) -> str:
    if not node.op.startswith("call"):
        return "output" if node.op == "output" else "input"
    name = str(getattr(node.target, "__name__", node.target)).removesuffix(".default")
    return f"vendorfuse.{name}" if _is_fused_op(node) else name


def _result(node: Node) -> str:
    value = example(node)
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return ""
    return f"{dtype_name(value.dtype)}[{', '.join(map(str, value.shape))}]"
