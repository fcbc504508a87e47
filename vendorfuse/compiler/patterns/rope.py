"""The rotary embedding after a per-head RMSNorm.

    before:  n = rms_norm(q).transpose(1, 2); y = n * cos + rotate_half(n) * sin
    after:   y = vendorfuse.rope(q, cos, sin)

Slices, signs, products and concatenations are followed column by column, so any spelling that turns
the two halves into each other is found.
"""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from vendorfuse.compiler.ir.value import FLOATS, Value, constant, same_shape
from vendorfuse.compiler.ir.walk import downstream, narrowed, subgraph, uncast, walk_forward
from vendorfuse.compiler.patterns.match import Match, roundings_at
from vendorfuse.compiler.patterns.norm import rms as rms_norm
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.rope.config import MAX_HEAD_WIDTH, RopeArgs, RopeConfig
from vendorfuse.torch_compat.sizes import hint, is_static
from vendorfuse.torch_compat.tensors import tree_leaves

NAME = "rope"
MAX_REGION = 24  # values followed from the norm


class _Term(NamedTuple):
    """sign * n[column] * table[table_column]"""

    sign: int
    column: int
    table: Value | None = None
    table_column: int = 0


Columns = list[tuple[_Term, ...]]  # the terms that add up to each column of a value


def extend(norm: NormMatch, earlier: Earlier) -> Iterator[Match]:
    norm, width = rms_norm.in_its_own_shape(norm), hint(norm.result.shape[-1])
    if not rms_norm.is_bare(norm, dims=1) or not 2 <= width <= MAX_HEAD_WIDTH:
        return
    last = len(norm.result.shape) - 1
    reshaped = [v for v in walk_forward(norm.result, lambda v: v.is_reshape) if same_shape(v.shape, norm.result.shape)]
    _, *transposes = steps = walk_forward(
        reshaped[-1], lambda v: v.permutation is not None and v.permutation[-1] == last
    )
    permutation = tuple(range(last + 1))
    for transpose in transposes:
        permutation = tuple(permutation[dim] for dim in transpose.permutation or ())

    columns_of: dict[Value, Columns] = {steps[-1]: [(_Term(1, column),) for column in range(width)]}
    waiting = sorted((user.index, user) for user in steps[-1].users)
    while waiting and len(columns_of) < MAX_REGION:
        _, value = heapq.heappop(waiting)
        if (
            value in columns_of
            or not _keeps_leading_dims(value, steps[-1])
            or not (columns := _columns(value, columns_of))
        ):
            continue
        columns_of[value] = columns
        if len(columns) == width and (rotation := _as_rotation(columns)):
            yield from _describe(norm, steps[-1], value, permutation if transposes else None, *rotation)
            return
        for user in value.users:
            heapq.heappush(waiting, (user.index, user))


def _keeps_leading_dims(value: Value, head: Value) -> bool:
    return value.op is not None and value.dtype in FLOATS and same_shape(value.shape[:-1], head.shape[:-1])


def _columns(value: Value, columns_of: dict[Value, Columns]) -> Columns | None:
    """None if the op is of another kind."""
    op, args, width = value.op, value.args, hint(value.shape[-1])
    given = [columns_of[operand] for operand in value.operands if operand in columns_of]
    if op == "mul" and len(given) == 1:
        other = next((operand for operand in value.operands if operand not in columns_of), None)
        if other is None:
            return _negated(given[0]) if constant(args["other"]) == -1 else None
        is_table = other.dtype in FLOATS and other.shape and hint(other.shape[-1]) == len(given[0])
        if not is_table or any(len(terms) > 1 or terms[0].table for terms in given[0]):
            return None
        earlier = (terms[0].table for columns in columns_of.values() for terms in columns[:1])
        table = next((table for table in earlier if table and is_same_view(table, uncast(other))), uncast(other))
        return [(term._replace(table=table, table_column=i),) for i, (term,) in enumerate(given[0])]
    if len(given) != len(value.operands):
        return None
    if value.is_cast or value.is_reshape:
        return given[0]
    if op == "neg":
        return _negated(given[0])
    if op in ("add", "sub") and list(map(len, given)) == [width, width] and constant(args.get("alpha", 1)) == 1:
        return [a + b for a, b in zip(given[0], given[1] if op == "add" else _negated(given[1]))]
    if op not in ("cat", "slice", "split", "split_with_sizes") or args["dim"] not in (-1, len(value.shape) - 1):
        return None
    if op == "cat":
        return [column for columns in given for column in columns]
    if op == "slice":
        return given[0][slice(*(hint(args[name]) for name in ("start", "end", "step")))]
    start = args["split_size"] * value.output if op == "split" else sum(args["split_sizes"][: value.output])
    return given[0][hint(start) :][:width]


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


def _as_rotation(columns: Columns) -> tuple[int, Value, Value] | None:
    """(the width of a half, cos, sin), if that is what the columns are."""
    half = sum(len(terms) == 2 for terms in columns) // 2
    tables = {term.column: term.table for term in columns[0]}
    cos, sin = tables.get(0), tables.get(half)
    if not (half and cos and sin and hint(cos.shape[-1]) == hint(sin.shape[-1]) in (half, 2 * half)):
        return None
    second = hint(cos.shape[-1]) - half
    expected = [{_Term(1, i, cos, i), _Term(-1, half + i, sin, i)} for i in range(half)]
    expected += [{_Term(1, half + i, cos, second + i), _Term(1, i, sin, second + i)} for i in range(half)]
    expected += [{_Term(1, i)} for i in range(2 * half, len(columns))]
    is_equal = all(len(terms) == len(wanted) and set(terms) == wanted for terms, wanted in zip(columns, expected))
    return (half, cos, sin) if is_equal else None


def _describe(
    norm: NormMatch, head: Value, rotated: Value, permutation: tuple[int, ...] | None, half: int, cos: Value, sin: Value
) -> Iterator[Match]:
    region = downstream(head, subgraph([head], rotated, since=head.index)) - {head}
    own = region - {rotated}
    if cos.requires_grad or sin.requires_grad or not all(region.issuperset(v.users) for v in (head, *own)):
        return
    result = narrowed(rotated)
    products = [value for value in region if value.op == "mul" and len(value.operands) == 2]
    rounds_alike = len({value.dtype for value in products}) == 1
    roundings = roundings_at("result", norm.result) + (roundings_at("rotated", *products) if rounds_alike else ())
    config = RopeConfig(
        dtype_name(result.dtype), dim_order(result.tensor), half, permutation,
        norm.config.offset, norm.config_with(roundings).roundings,
    )  # fmt: skip
    numbers: list[Any] = [v.shape[-1] for v in (head, cos, sin)] + tree_leaves([value.args for value in region])
    dynamic = [number for number in numbers if isinstance(number, torch.SymInt) and not is_static(number)]
    tables = (uncast(v) for product in products for v in product.operands if v is not head and v not in region)
    yield Match(
        (*norm.patterns, NAME), config, RopeArgs(norm.args.x, cos, sin, norm.args.weight, norm.args.eps), norm.anchor,
        result, input_aliases=(*norm.input_aliases, *tables),
        # Inductor's kernels for a rotation take several times what their bytes need, more than a copy after ours.
        loses_to_user_fusion=False,
        rounds_like_eager=norm.rounds_like_eager and rounds_alike and not any(v.is_narrowing_cast for v in own),
        assumed_sizes=(*norm.assumed_sizes, *dynamic),
    )  # fmt: skip


PATTERN = Pattern(NAME, extend=of_norms(extend))
