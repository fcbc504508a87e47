"""The rotary embedding, read column by column, so that any spelling of it is found.

Slices, signs, products and concatenations are followed from a head until they add up to a rotation. A value's columns
are its elements behind the head's leading dims, in order. A complex element has two.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vendorfuse.compiler.ir.value import FLOATS, Value, constant, same_shape, sizes
from vendorfuse.compiler.ir.walk import downstream, subgraph, uncast
from vendorfuse.compiler.patterns.match import roundings_at
from vendorfuse.lowering.config import Roundings
from vendorfuse.torch_compat.sizes import hint, is_static
from vendorfuse.torch_compat.tensors import tree_leaves

MAX_REGION = 24  # values followed from the head


@dataclass(frozen=True)
class Rotation:
    """Of the head's first `half` pairs of columns. A table has a column for each pair, or for each of its two."""

    head: Value
    result: Value
    region: frozenset[Value]  # its steps, with the result
    half: int
    interleaved: bool  # a pair is two neighbours. Otherwise its columns lie `half` apart
    cos: Value
    sin: Value  # the same value, if that is complex
    matrices: bool = False  # the two are the columns of a 2x2 matrix for each pair, and end in [half, 2]

    @property
    def is_closed(self) -> bool:
        """Nothing else reads the head or a step."""
        return all(self.region.issuperset(value.users) for value in (self.head, *self.region - {self.result}))

    @property
    def input_aliases(self) -> tuple[Value, ...]:
        operands = (operand for product in self._products for operand in product.operands)
        return tuple(uncast(value) for value in operands if value is not self.head and value not in self.region)

    @property
    def roundings(self) -> Roundings:
        return roundings_at("rotated", *self._products) if self._rounds_alike else ()

    @property
    def rounds_like_eager(self) -> bool:
        return self._rounds_alike and not any(value.is_narrowing_cast for value in self.region - {self.result})

    @property
    def assumed_sizes(self) -> tuple[Any, ...]:
        numbers: list[Any] = [value.shape[-1] for value in (self.head, self.cos, self.sin)]
        numbers += [table.shape[-2] for table in (self.cos, self.sin) if self.matrices]
        numbers += tree_leaves([value.args for value in self.region if not value.is_reshape])
        return tuple(number for number in numbers if isinstance(number, torch.SymInt) and not is_static(number))

    @property
    def _products(self) -> list[Value]:
        return [value for value in self.region if value.op == "mul" and len(value.operands) == 2]

    @property
    def _rounds_alike(self) -> bool:
        return len({value.dtype for value in self._products}) == 1


class _Term(NamedTuple):
    """sign * head[column] * table[table_column]"""

    sign: int
    column: int
    table: Value | None = None
    table_column: int = 0
    of_matrix: bool = False  # the table's columns span its last two dims


Columns = list[tuple[_Term, ...]]  # the terms that add up to each column of a value


def after(head: Value) -> Rotation | None:
    """The first that is computed from the head."""
    width = hint(head.shape[-1])
    columns_of: dict[Value, Columns] = {head: [(_Term(1, column),) for column in range(width)]}
    waiting = sorted((user.index, user) for user in head.users)
    while waiting and len(columns_of) < MAX_REGION:
        _, value = heapq.heappop(waiting)
        if value in columns_of or not _keeps_leading_dims(value, head):
            continue
        if not (columns := _columns(value, columns_of, leading=len(head.shape) - 1)):
            continue
        columns_of[value] = columns
        is_whole = len(columns) == width and same_shape(value.shape, head.shape)
        if is_whole and (found := _as_rotation(columns) or _as_matrices(columns)):
            region = downstream(head, subgraph([head], value, since=head.index)) - {head}
            return Rotation(head, value, frozenset(region), *found)
        for user in value.users:
            heapq.heappush(waiting, (user.index, user))
    return None


def before(result: Value) -> Rotation | None:
    """The one that ends in this value."""
    rotations = (after(head) for head in _earlier(result) if head.fx_nodes and same_shape(head.shape, result.shape))
    return next((rotation for rotation in rotations if rotation and rotation.result is result), None)


def _earlier(result: Value) -> Iterator[Value]:
    """Latest first. The ops of a table are few, since a head is at least as large."""
    seen, waiting = {result}, [(-result.index, result)]
    while waiting and len(seen) < 2 * MAX_REGION:
        _, value = heapq.heappop(waiting)
        yield value
        for operand in value.operands if value.op else ():
            if operand not in seen and operand.tensor is not None and _keeps_leading_dims(operand, result):
                seen.add(operand)
                heapq.heappush(waiting, (-operand.index, operand))


def _keeps_leading_dims(value: Value, head: Value) -> bool:
    if value.tensor is None or value.dtype not in (*FLOATS, torch.complex64):
        return False
    return len(value.shape) >= len(head.shape) and same_shape(value.shape[: len(head.shape) - 1], head.shape[:-1])


def _columns(value: Value, columns_of: dict[Value, Columns], leading: int) -> Columns | None:
    """None if the op is of another kind."""
    op, args = value.op, value.args
    given = [columns_of[operand] for operand in value.operands if operand in columns_of]
    if op == "mul" and len(given) == 1:
        other = next((operand for operand in value.operands if operand not in columns_of), None)
        if other is None:
            return _negated(given[0]) if constant(args["other"]) == -1 else None
        is_flat = all(len(v.shape) == leading + 1 for v in (value, *value.operands) if v is not other)
        if is_flat:
            return _times(given[0], value, other, columns_of)
        return _times_matrix_column(given[0], value, other, leading)
    if len(given) != len(value.operands):
        return None
    if value.is_cast or value.is_reshape or op in ("view_as_complex", "view_as_real"):
        return given[0]
    if op == "neg":
        return _negated(given[0])
    if value.dtype.is_complex:
        return None
    if op in ("add", "sub") and len(given) == 2 and constant(args.get("alpha", 1)) == 1:
        if not all(same_shape(operand.shape, value.shape) for operand in value.operands):
            return None
        return [a + b for a, b in zip(given[0], given[1] if op == "add" else _negated(given[1]))]
    if op in ("cat", "stack"):
        return _joined(given, value, leading)
    if op in ("slice", "select", "unbind", "split", "split_with_sizes"):
        return _part(given[0], value, leading)
    return None


def _times(columns: Columns, product: Value, factor: Value, columns_of: dict[Value, Columns]) -> Columns | None:
    is_complex = product.dtype.is_complex
    if any(operand.dtype.is_complex != is_complex for operand in product.operands):
        return None
    is_table = factor.dtype in (*FLOATS, torch.complex64) and bool(factor.shape)
    if not is_table or hint(factor.shape[-1]) * (1 + is_complex) != len(columns):
        return None
    if any(len(terms) > 1 or terms[0].table for terms in columns):
        return None
    earlier = (terms[0].table for columns in columns_of.values() for terms in columns[:1])
    table = next((table for table in earlier if table and is_same_view(table, uncast(factor))), uncast(factor))

    def times(column: int, table_column: int, sign: int = 1) -> _Term:
        (term,) = columns[column]
        return _Term(sign * term.sign, term.column, table, table_column)

    if not is_complex:
        return [(times(i, i),) for i in range(len(columns))]
    result: Columns = []
    for re, im in zip(range(0, len(columns), 2), range(1, len(columns), 2)):
        result += [(times(re, re), times(im, im, sign=-1)), (times(re, im), times(im, re))]
    return result


def _times_matrix_column(columns: Columns, product: Value, factor: Value, leading: int) -> Columns | None:
    """[..., pairs, 1] * [..., pairs, 2]"""
    (own,) = (operand for operand in product.operands if operand is not factor)
    if not (factor.dtype in FLOATS and own.dtype in FLOATS and len(own.shape) == len(product.shape) == leading + 2):
        return None
    if sizes(own)[-2:] != (len(columns), 1) or sizes(factor)[-2:] != (len(columns), 2):
        return None
    if any(len(terms) > 1 or terms[0].table for terms in columns):
        return None
    table = uncast(factor)
    return [(_Term(t.sign, t.column, table, 2 * i + row, True),) for i, (t,) in enumerate(columns) for row in (0, 1)]


def _joined(given: Sequence[Columns], value: Value, leading: int) -> Columns | None:
    if (dim := value.args["dim"] % len(value.shape)) < leading:
        return None
    runs = math.prod(map(hint, value.shape[leading:dim]))
    pieces = (columns[run * len(columns) // runs :][: len(columns) // runs] for run in range(runs) for columns in given)
    return [column for piece in pieces for column in piece]


def _part(columns: Columns, value: Value, leading: int) -> Columns | None:
    op, args, shape = value.op, value.args, [hint(size) for size in value.operands[0].shape]
    if (dim := args["dim"] % len(shape)) < leading:
        return None
    indices: Sequence[int] = range(shape[dim])
    if op == "slice":
        indices = indices[slice(*(hint(args[name]) for name in ("start", "end", "step")))]
    elif op in ("select", "unbind"):
        indices = [indices[hint(args["index"]) if op == "select" else value.output]]
    else:
        start = args["split_size"] * value.output if op == "split" else sum(args["split_sizes"][: value.output])
        indices = indices[hint(start) :][: hint(value.shape[dim])]
    outer, inner = math.prod(shape[leading:dim]), math.prod(shape[dim + 1 :])
    return [columns[(o * shape[dim] + i) * inner + j] for o in range(outer) for i in indices for j in range(inner)]


def is_same_view(a: Value, b: Value) -> bool:
    """As when `cos.unsqueeze(1)` is written once for each half. Each of two that have a gradient needs its own."""
    if a is not b and (a.requires_grad or b.requires_grad):
        return False
    while a is not b:
        if not (a.is_view and a.op == b.op and a.output == b.output and len(a.operands) == len(b.operands) == 1):
            return False
        settings = [{name: str(arg) for name, arg in v.args.items() if not isinstance(arg, Value)} for v in (a, b)]
        if settings[0] != settings[1]:
            return False
        a, b = uncast(a.operands[0]), uncast(b.operands[0])
    return True


def _negated(columns: Columns) -> Columns:
    return [tuple(term._replace(sign=-term.sign) for term in terms) for terms in columns]


def _as_rotation(columns: Columns) -> tuple[int, bool, Value, Value, bool] | None:
    """(half, interleaved, cos, sin, matrices), if that is what the columns are."""
    half = sum(len(terms) == 2 for terms in columns) // 2
    tables = {term.column: term.table for term in columns[0]}
    partner = max(tables)
    cos, sin = tables.get(0), tables[partner]
    if not (half and cos and sin and partner in (1, half) and hint(cos.shape[-1]) == hint(sin.shape[-1])):
        return None
    interleaved, is_complex = partner != half or cos.dtype.is_complex, cos.dtype.is_complex
    if hint(cos.shape[-1]) not in (half, 2 * half) or (is_complex and (cos is not sin or hint(cos.shape[-1]) != half)):
        return None

    expected = [{_Term(1, column)} for column in range(len(columns))]
    for pair in range(half):
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, half + pair)
        for column, other, sign in ((first, second, -1), (second, first, 1)):
            at = pair if hint(cos.shape[-1]) == half else column
            at_cos, at_sin = (2 * pair, 2 * pair + 1) if is_complex else (at, at)
            expected[column] = {_Term(1, column, cos, at_cos), _Term(sign, other, sin, at_sin)}
    return (half, interleaved, cos, sin, False) if _are_equal(columns, expected) else None


def _as_matrices(columns: Columns) -> tuple[int, bool, Value, Value, bool] | None:
    """Likewise, if each pair of neighbours is multiplied by a matrix."""
    half = sum(len(terms) == 2 for terms in columns) // 2
    tables = {term.column: term.table for term in columns[0]}
    left, right = tables.get(0), tables.get(1)
    if not (left and right and sizes(left)[-2:] == sizes(right)[-2:] == (half, 2)):
        return None
    expected = [{_Term(1, column)} for column in range(len(columns))]
    for at in range(2 * half):
        expected[at] = {_Term(1, at - at % 2, left, at, True), _Term(1, at - at % 2 + 1, right, at, True)}
    return (half, True, left, right, True) if _are_equal(columns, expected) else None


def _are_equal(columns: Columns, expected: Sequence[set[_Term]]) -> bool:
    return all(len(terms) == len(wanted) and set(terms) == wanted for terms, wanted in zip(columns, expected))
