"""Prove from a mask's expression that each query sees one run of keys, less the keys that no query sees.

Causal, windowed, padded and packed masks are all of that form, at any size and whatever their data.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from vendorfuse.compiler.ir.constants import arange_start, is_made_by
from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.attention.axes import Operand
from vendorfuse.torch_compat.sizes import Size, statically_known_true

MAX_STEPS = 256
_OPPOSITE = {"le": "gt", "lt": "ge", "ge": "lt", "gt": "le", "eq": "ne", "ne": "eq"}
_ANDS, _ORS = ("bitwise_and", "logical_and", "mul"), ("bitwise_or", "logical_or")
_NOTS = ("bitwise_not", "logical_not")


@dataclass(frozen=True)
class Runs:
    """What a mask may hide, besides whole rows."""

    early_keys: bool = False
    late_keys: bool = False
    columns: bool = False  # any keys, but the same for all queries
    diagonal: Size | None = None  # it surely hides the keys after `token + diagonal`
    is_exact: bool = False  # and it hides nothing else


ALL_TRUE = Runs(is_exact=True)


class _Grid(NamedTuple):
    """A value, and which of its dims, counted from the end, run along the tokens and the slots."""

    value: Value
    token: int | None
    slot: int | None

    def operand(self, source: Value) -> "_Grid":
        """One that is broadcast against this."""
        dims = (dim if dim and -dim <= len(source.shape) and dim in _long_dims(source) else None for dim in self[1:])
        return _Grid(source, *dims)


class _Line(NamedTuple):
    """token * of_token + slot * of_slot + constant."""

    of_token: int
    of_slot: int
    constant: Size


def runs_of(view: AtenView, mask: Operand, inverted: bool) -> Runs | None:
    if any(len(dim) > 1 for dim in mask.dims if "t" in dim or "s" in dim):
        return None
    token, slot = (mask.dims.index(axis) - len(mask.dims) if axis in mask.dims else None for axis in "ts")
    proof = _Proof()
    found = proof.runs(_Grid(mask.value, token, slot), inverted)
    return None if view.pins_any(proof.seen) else found  # a shape that is changed in place was another before


class _Proof:
    def __init__(self) -> None:
        self.seen: list[Node] = []

    def runs(self, grid: _Grid, negated: bool) -> Runs | None:
        """Of where the value is not zero or, if negated, where it is."""
        found = self._from_op(self._source(grid), negated)
        if found is None and grid.slot is None:
            return Runs()
        return Runs(columns=True) if found is None and grid.token is None else found

    def _from_op(self, grid: _Grid, negated: bool) -> Runs | None:
        value = grid.value
        if value.op in ("new_ones", "ones_like") or is_made_by(value, torch.ones):
            return Runs() if negated else ALL_TRUE
        if value.op is None or len(self.seen) > MAX_STEPS:
            return None
        operands = [grid.operand(operand) for operand in value.operands]
        is_logic = all(operand.dtype == torch.bool for operand in value.operands)
        if (value.op == "_to_copy" and value.dtype == torch.bool) or (value.op in _NOTS and is_logic):
            return self.runs(operands[0], negated != (value.op in _NOTS))
        if value.op in (*_ANDS, *_ORS) and is_logic and len(operands) == 2:
            combine = _both if (value.op in _ANDS) != negated else _either
            return combine(*(self.runs(operand, negated) for operand in operands))
        if value.op in ("tril", "triu") and grid[1:] == (-2, -1):
            kept = "le" if value.op == "tril" else "ge"
            triangle = _compared(_OPPOSITE[kept] if negated else kept, 1, _Line(-1, 1, -value.args["diagonal"]))
            return (_either if negated else _both)(self.runs(operands[0], negated), triangle)
        return self._comparison(grid, negated) if value.op in _OPPOSITE else None

    def _comparison(self, grid: _Grid, negated: bool) -> Runs | None:
        left, right = self._source(grid.operand(grid.value.args["self"])), grid.value.args["other"]
        op = _OPPOSITE[str(grid.value.op)] if negated else str(grid.value.op)
        if op in ("eq", "ne") and isinstance(right, int | float) and right == 0:
            return self.runs(left, op == "eq")
        right = grid.operand(right) if isinstance(right, Value) else right
        if left.value.op == "abs" and op in ("le", "lt") and self._slope(right) == 0:
            inner = self._slope(left.operand(left.value.operands[0]))
            return None if inner is None else Runs(early_keys=True, late_keys=True)
        slope = _sum_of_slopes(self._slope(left), self._slope(right), -1)
        return _compared(op, slope, _sum_of_lines(self._line(left), self._line(right), -1))

    def _slope(self, number: Any) -> int | None:
        """1 if it never falls from one slot to the next, -1 if it never rises, and 0 if both. Only of integers."""
        if not isinstance(number, _Grid):
            return 0 if isinstance(number, int | torch.SymInt) else None
        value = (grid := self._source(number)).value
        if value.dtype not in (torch.int32, torch.int64) or len(self.seen) > MAX_STEPS:
            return None
        if grid.slot is None:
            return 0
        if arange_start(value) is not None:
            return 1
        if terms := _terms(grid):
            return _sum_of_slopes(self._slope(terms[0]), self._slope(terms[1]), terms[2])
        if value.op == "cumsum" and value.operands[0].dtype == torch.bool:
            return 1 if (value.args["dim"] - grid.slot) % len(value.shape) == 0 else None
        return self._slope_of_lookup(grid) if value.op == "index" else None

    def _slope_of_lookup(self, grid: _Grid) -> int | None:
        table, indices = grid.value.args["self"], grid.value.args["indices"]
        if len(indices) != len(table.shape) or not all(index and index.dtype == torch.int64 for index in indices):
            return None
        moving = [(dim, grid.operand(index)) for dim, index in enumerate(indices) if grid.operand(index).slot]
        line = self._line(moving[0][1]) if len(moving) == 1 else None
        if line is None or line[:2] != (0, 1) or not statically_known_true(line.constant >= 0):
            return None
        return self._slope(_Grid(table, None, moving[0][0] - len(indices)))

    def _line(self, number: Any) -> _Line | None:
        if not isinstance(number, _Grid):
            return _Line(0, 0, number) if isinstance(number, int | torch.SymInt) else None
        grid = self._source(number)
        if (start := arange_start(grid.value)) is not None and (grid.token or grid.slot):
            return _Line(int(bool(grid.token)), int(bool(grid.slot)), start)
        terms = _terms(grid) if len(self.seen) <= MAX_STEPS else None
        return _sum_of_lines(self._line(terms[0]), self._line(terms[1]), terms[2]) if terms else None

    def _source(self, grid: _Grid) -> _Grid:
        """Before views and copies."""
        value = grid.value
        self.seen.append(value.node)
        if value.op == "expand" or (value.op == "_to_copy" and value.dtype == value.operands[0].dtype):
            return self._source(grid.operand(value.operands[0]))
        if order := value.permutation:
            return self._source(_Grid(value.operands[0], *(dim and order[dim] - len(order) for dim in grid[1:])))
        if value.is_reshape:
            source = value.operands[0]
            after, before = _long_dims(value), _long_dims(source)
            if same_shape((value.shape[dim] for dim in after), (source.shape[dim] for dim in before)):
                return self._source(_Grid(source, *(dim and dict(zip(after, before)).get(dim) for dim in grid[1:])))
        return grid


def _long_dims(value: Value) -> list[int]:
    return [dim for dim in range(-len(value.shape), 0) if not statically_known_true(value.shape[dim] == 1)]


def _terms(grid: _Grid) -> tuple[Any, Any, int] | None:
    """Of a sum or a difference that has room not to wrap, and the second's sign."""
    value = grid.value
    if value.op not in ("add", "sub") or value.dtype != torch.int64 or value.args["alpha"] != 1:
        return None
    left, right = (grid.operand(v) if isinstance(v, Value) else v for v in (value.args["self"], value.args["other"]))
    return left, right, 1 if value.op == "add" else -1


def _sum_of_slopes(a: int | None, b: int | None, sign: int) -> int | None:
    return None if a is None or b is None or a * b * sign < 0 else a or b * sign


def _sum_of_lines(a: _Line | None, b: _Line | None, sign: int) -> _Line | None:
    if a is None or b is None:
        return None
    return _Line(a.of_token + sign * b.of_token, a.of_slot + sign * b.of_slot, a.constant + sign * b.constant)


def _compared(op: str, slope: int | None, line: _Line | None) -> Runs | None:
    """A number with this slope, and perhaps on this line, compared with zero."""
    if slope is None or op == "ne":
        return None
    if op == "eq":
        return Runs(early_keys=True, late_keys=True)
    if op in ("ge", "gt"):
        slope, line = -slope, _sum_of_lines(_Line(0, 0, 0), line, -1)
    highest = -1 if op in ("lt", "gt") else 0
    if line and line[:2] == (-1, 1):
        return Runs(late_keys=True, diagonal=highest - line.constant, is_exact=True)
    if line and max(line.of_token, line.of_slot) <= 0 and statically_known_true(line.constant <= highest):
        return ALL_TRUE
    return Runs(early_keys=slope < 0, late_keys=slope > 0)


def _both(a: Runs | None, b: Runs | None) -> Runs | None:
    if a is None or b is None:
        return None
    is_exact = a.is_exact and b.is_exact and (a.diagonal is None or b.diagonal is None)
    diagonal = b.diagonal if a.diagonal is None else a.diagonal
    return Runs(a.early_keys or b.early_keys, a.late_keys or b.late_keys, a.columns or b.columns, diagonal, is_exact)


def _either(a: Runs | None, b: Runs | None) -> Runs | None:
    """Two runs are one if both start at the first key or both end at the last, or if one is a whole row or nothing."""
    if a is None or b is None or a.columns or b.columns:
        return None
    if (a.early_keys and b.late_keys) or (a.late_keys and b.early_keys):
        return None
    return Runs(a.early_keys or b.early_keys, a.late_keys or b.late_keys)
