"""Store tables of sines and cosines once.

Inductor takes them for cheap, and computes them again for every element that they are broadcast over: in a rotary
embedding, for each head of each layer.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph

from vendorfuse import torch_compat as compat
from vendorfuse.compiler.aten_view import AtenView
from vendorfuse.compiler.patterns import rope
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import FLOATS, Value, chain
from vendorfuse.lowering import stored  # noqa: F401 (registers the op)

LEAST_REPEATS = 4  # of an element by one reader
LEAST_WORK = 2**23  # elements of all readers. Their sines take an H200 longer than the host takes for a launch
MOST_READERS = 16  # however small they are, each waits a fraction of a microsecond for its sines

_JOINS = ("_to_copy", "convert_element_type", "clone", "cat", "stack")


def worth_storing(view: AtenView, lowered: Sequence[Match]) -> list[Value]:
    fused = {value for match in lowered for value in match.interior}
    from_sines: set[Value] = set()
    work = Counter(dict.fromkeys(_views_given(lowered), LEAST_WORK))
    for value in view.values:
        carries = value.is_pointwise or value.is_view or value.op in _JOINS
        if value.op in ("sin", "cos") or (carries and not from_sines.isdisjoint(value.operands)):
            from_sines.add(value)
        for operand in from_sines.intersection(value.operands) if value not in fused else ():
            table, elements = chain(operand, lambda v: v.is_view)[-1], _work(value)
            if elements >= LEAST_REPEATS * _size(table):
                work[table] += max(elements, LEAST_WORK // MOST_READERS)
                from_sines.discard(value)
    return [table for table in work if work[table] >= LEAST_WORK and table not in fused and _can_be_copied(table)]


def _views_given(matches: Sequence[Match]) -> Iterator[Value]:
    """The tables, of any kind, of which our kernels take views. Inductor would compute one again for each view."""
    for view in (view for match in matches if rope.NAME in match.patterns for view in match.args[-3:-1]):
        table = chain(view, lambda v: v.is_view)[-1]
        if table.op and _size(table) <= 2 * _size(view):  # of a table for all positions, a step may read little
            yield table


def store(graph: Graph, table: Value, build: str) -> None:
    """All later uses go to the copy, so its views and updates in place keep their meaning."""
    node, users = table.node, list(table.node.users)
    with graph.inserting_after(node):
        call = graph.call_function(torch.ops.vendorfuse.stored.default, (node, build))
    with compat.fake_mode_of(table.tensor):
        call.meta = node.meta | {"example_value": torch.empty_like(table.tensor)}
    for user in users:
        user.replace_input_with(node, call)


def _size(value: Value) -> int:
    return 0 if value.tensor is None else compat.hint(value.tensor.numel())


def _work(reader: Value) -> int:
    """A checkpointed region is not looked into, and is taken to work on its largest input."""
    if compat.checkpointed_region(reader.node):
        return max(map(_size, reader.operands))
    return _size(reader) if reader.is_pointwise else 0


def _can_be_copied(table: Value) -> bool:
    is_plain = table.subclass is None and table.dtype in FLOATS
    return is_plain and table.names[:1] == [table.node] and not table.requires_grad
