"""Put fused ops into the Dynamo graph.

The op reads the match's inputs, and later readers of its results are pointed at the op's. The old
nodes are erased only once nothing reads them, so whatever else depends on them keeps its meaning.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from vendorfuse.compiler.ir.value import Value, same_shape, signature
from vendorfuse.compiler.ir.view import AtenView, callable_of, example, is_shape_query
from vendorfuse.compiler.ir.walk import uncopied
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.select import placement
from vendorfuse.compiler.select.choose import Decision
from vendorfuse.lowering.args import Role, with_role
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.sizes import guard
from vendorfuse.torch_compat.tensors import fake_mode_of

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


def insert_ops(state: GraphState) -> None:
    graph, view, decisions = state.gm.graph, state.view, state.lowered
    if not (state.edits and decisions):
        return
    examples: dict[Any, Any] = {}
    as_written: dict[Value, Node] = {}
    # All ops first, latest results first: an op that reads an earlier match's result is rewired too.
    insertions = (_Insertion(graph, view, decision, examples, as_written) for decision in decisions)
    replacements = [pair for insertion in insertions for pair in insertion.results()]
    for value, nodes in sorted(replacements, key=lambda pair: -pair[0].index):
        _redirect(value, nodes)

    # The ops make their matches' own writes. Any other must stay.
    taken_over = {write.node for decision in decisions for write in decision.match.writes}
    for node in taken_over:
        node.replace_all_uses_with(node.all_input_nodes[0])
    writers = {node for nodes in view.writes.values() for node in nodes} - taken_over
    replaced = {value for decision in decisions for value in decision.match.interior}
    for node in sorted({n for value in replaced for n in value.fx_nodes if n >= value.node} | taken_over, reverse=True):
        if not node.users and node not in writers:
            graph.erase_node(node)
    for _, nodes in replacements:
        if len(nodes) > 1:
            _give_each_use_its_own(nodes, replaced={value.node for value in replaced})
    graph.lint()
    state.gm.recompile()


def _redirect(value: Value, nodes: list[Node]) -> None:
    for name in value.fx_nodes:
        for user in [user for user in name.users if user > max(nodes[-1], value.node)]:
            if len(nodes) == 1 or user not in value.fx_nodes:
                user.replace_input_with(name, nodes[-1])


def _give_each_use_its_own(aliases: list[Node], replaced: set[Node]) -> None:
    """So far all read the last alias. Autograd would add the gradients of two uses of one in its 16 bits.

    A replaced node may still stand, before a split or an in-place update, but no gradient comes through it.
    """
    shared, unused = aliases[-1], iter(aliases)
    for user in sorted(shared.users):
        if user not in replaced and not is_shape_query(user):
            args = map_arg((user.args, user.kwargs), lambda node: next(unused) if node is shared else node)
            user.args, user.kwargs = args


class _Insertion:
    def __init__(
        self, graph: Graph, view: AtenView, decision: Decision, examples: dict[Any, Any], as_written: dict[Value, Node]
    ) -> None:
        self.graph, self.view, self.match, self.target = graph, view, decision.match, decision.target
        self.position = placement.position(self.match)
        self.training = self.match.trains
        self.examples = examples  # of the graph's new nodes, by call. Only their sizes and strides are read
        self.as_written = as_written  # results before they were copied to eager's strides. Nothing overwrites them

    def results(self) -> list[tuple[Value, list[Node]]]:
        """Insert the op, and return the nodes that now stand for each result."""
        match = self.match
        for number in match.assumptions:
            guard(number)
        with self.graph.inserting_before(self.position.next):
            args = [self._input(arg) if isinstance(arg, Value) else arg for arg in match.args]
            call = self._call(match.op.overload, *args, match.config.to_json(), compile_tag(self.target.name).to_json())
            outputs = [self._call(operator.getitem, call, i) for i in range(len(example(call)))]
            results = [(value, [self._output(outputs.pop(), value)]) for value in reversed(match.side_results)]
        if match.result.available_after > self.position:
            after = match.result.available_after.next
        else:
            after = max(node for nodes in (outputs, *(nodes for _, nodes in results)) for node in nodes).next
        with self.graph.inserting_before(after):
            return [*results, (match.result, [self._output(self._viewed(y), match.result) for y in outputs])]

    def _input(self, value: Value) -> Node:
        """The value as it was, if the graph overwrites it before the op or its backward reads it."""
        written = self.as_written.get(uncopied(value)) if self.match.untransposes else None
        if written and written <= self.position:
            return written
        node = value.fx_nodes[0]
        is_overwritten = any(self.training or write <= self.position for write in self.view.writes_after(value))
        if not is_overwritten or value in with_role(self.match.args, Role.WRITTEN):
            return self._inside(node, value)
        first_read = min(user.node for user in value.users if user in self.match.interior)
        if first_read > self.position:
            return self._call("clone", self._inside(node, value))
        with self.graph.inserting_before(first_read):
            return self._call("clone", self._inside(node, value))

    def _inside(self, node: Node, value: Value) -> Node:
        for name in value.attributes:
            node = self._call(getattr, node, name)
        return node

    def _output(self, node: Node, like: Value) -> Node:
        """With eager's shape and strides, and safe to overwrite. Inductor drops the copies that change nothing."""
        if not same_shape(example(node).shape, like.shape):
            node = self._call("reshape", node, tuple(map(self._size, placement.shape_sources(like, self.match))))
        written, node = node, node if self.match.keeps_own_strides else self._in_order(node, like)
        if node is not written:
            self.as_written[like] = written
        return self._call("clone", node) if self.training and self.view.writes_after(like) else node

    def _size(self, source: int | tuple[Value, int] | None) -> int | Node:
        if isinstance(source, tuple):
            return self._call("size", source[0].fx_nodes[0], source[1])
        return -1 if source is None else source

    def _viewed(self, node: Node) -> Node:
        for call, views in itertools.groupby(self.match.views, lambda view: view.node):
            source = self._in_order(node, next(views).operands[0])
            node = self._call(call.target, source, *call.args[1:], **call.kwargs)
        return node

    def _in_order(self, node: Node, like: Value) -> Node:
        order = dim_order(like.tensor)
        if dim_order(example(node)) == order:
            return node
        dense = self._call("contiguous", self._call("permute", node, order))
        return self._call("permute", dense, tuple(sorted(range(len(order)), key=order.__getitem__)))

    def _call(self, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        origin = self.match.result.node.meta
        node.meta.update({key: origin[key] for key in _PROVENANCE if key in origin})
        args, kwargs = map_arg((args, kwargs), example)
        key = signature(args) if getattr(target, "namespace", None) == "vendorfuse" else None
        if key is None or (target, key) not in self.examples:
            with fake_mode_of(self.match.result.tensor):
                self.examples[target, key] = callable_of(node)(*args, **kwargs)
        node.meta["example_value"] = self.examples[target, key]
        return node
