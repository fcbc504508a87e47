"""Store tables of sines and cosines once.

Inductor takes them for cheap, and computes them again for every element that they are broadcast over: in a rotary
embedding, for each head of each layer.
"""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph

from vendorfuse.compiler.ir.value import FLOATS, Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns import rope
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.report import build
from vendorfuse.lowering.args import Role, with_role
from vendorfuse.lowering.ops.materialize import MATERIALIZE, MaterializeConfig
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.dynamo import checkpointed_region
from vendorfuse.torch_compat.sizes import hint
from vendorfuse.torch_compat.tensors import fake_mode_of

MIN_REPEATS = 4  # of an element by one reader
MIN_WORK = 2**23  # elements of all readers. Their sines take an H200 longer than the host takes for a launch
MAX_USERS = 16  # however small they are, each waits a fraction of a microsecond for its sines

_JOINS = ("_to_copy", "convert_element_type", "clone", "cat", "stack")


def materialize_rope_tables(state: GraphState) -> None:
    """A graph in which nothing is lowered, not even in its regions, gets only Inductor's code."""
    target = next((site.target for site in state.report.sites if site.kernel), None)
    if target is None or rope.NAME in state.options.disable:
        return
    tables = _worth_storing(state.view, [decision.match for decision in state.lowered])
    state.report.stored_tables += [build.source(table.node) for table in tables]
    if state.edits and tables:
        for table in tables:
            _store(state.gm.graph, table, target)
        state.gm.recompile()


def _worth_storing(view: AtenView, lowered: Sequence[Match]) -> list[Value]:
    fused = {value for match in lowered for value in match.interior}
    from_sines: set[Value] = set()
    work = Counter(dict.fromkeys(_views_given(lowered), MIN_WORK))
    for value in view.values:
        carries = value.is_pointwise or value.is_view or value.op in _JOINS
        if value.op in ("sin", "cos") or (carries and not from_sines.isdisjoint(value.operands)):
            from_sines.add(value)
        for operand in from_sines.intersection(value.operands) if value not in fused else ():
            table, elements = walk_back(operand, lambda v: v.is_view)[-1], _work(value)
            if elements >= MIN_REPEATS * _size(table):
                work[table] += max(elements, MIN_WORK // MAX_USERS)
                from_sines.discard(value)
    return [table for table in work if work[table] >= MIN_WORK and table not in fused and _can_be_copied(table)]


def _views_given(matches: Sequence[Match]) -> Iterator[Value]:
    """The tables, of any kind, of which our kernels take views. Inductor would compute one again for each view."""
    for view in (view for match in matches for view in with_role(match.args, Role.TABLE)):
        table = walk_back(view, lambda v: v.is_view)[-1]
        if table.op and _size(table) <= 2 * _size(view):  # of a table for all positions, a step may read little
            yield table


def _store(graph: Graph, table: Value, target: str) -> None:
    """All later uses go to the copy, so its views and updates in place keep their meaning."""
    node, users = table.node, list(table.node.users)
    with graph.inserting_after(node):
        call = graph.call_function(
            MATERIALIZE.overload, (node, MaterializeConfig().to_json(), compile_tag(target).to_json())
        )
    with graph.inserting_after(call):
        copy = graph.call_function(operator.getitem, (call, 0))
    with fake_mode_of(table.tensor):
        example = torch.empty_like(table.tensor)
    call.meta, copy.meta = node.meta | {"example_value": [example]}, node.meta | {"example_value": example}
    for user in users:
        user.replace_input_with(node, copy)


def _size(value: Value) -> int:
    return 0 if value.tensor is None else hint(value.tensor.numel())


def _work(user: Value) -> int:
    """A checkpointed region is not looked into, and is taken to work on its largest input."""
    if checkpointed_region(user.node):
        return max(map(_size, user.operands))
    return _size(user) if user.is_pointwise else 0


def _can_be_copied(table: Value) -> bool:
    is_plain = table.subclass is None and table.dtype in FLOATS
    return is_plain and table.fx_nodes[:1] == [table.node] and not table.requires_grad
