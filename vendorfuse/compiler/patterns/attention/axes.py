"""Follow a tensor of attention through views, keeping track of what each of its dims stands for.

The letters are those of `lowering.ops.attention.config.Axes`. A dim has a string of them, outermost first.
"""

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch

from vendorfuse.compiler.ir.value import Value, scaling
from vendorfuse.compiler.patterns.quick_gelu import MAX_FACTOR
from vendorfuse.torch_compat.sizes import Size, expression, guard_or_true, hint, is_static, symbols

Dims = tuple[str, ...]


@dataclass(frozen=True)
class Operand:
    value: Value
    dims: Dims
    scale: float = 1.0  # by which the graph multiplies it on its way to the product

    def has(self, axis: str) -> bool:
        return any(axis in dim for dim in self.dims)

    @property
    def can_be_passed(self) -> bool:
        """The op splits a dim by the sizes of its inner axes, which must not be dynamic."""
        return bool(self.value.fx_nodes) and not any("b" in dim[1:] or "s" in dim[1:] for dim in self.dims)


class Sizes:
    """Of the axes. The batch, the tokens and the slots stay dynamic: the others are taken at their present values."""

    def __init__(self, batch: Size, tokens: Size, slots: Size, is_end: Callable[[Value], bool]) -> None:
        self.of: dict[str, Any] = {"b": batch, "t": hint(tokens) if is_static(tokens) else tokens, "s": slots}
        self.assumed: dict[Any, torch.SymInt] = {}  # by symbol
        self._is_end = is_end  # no operand is followed further back than such a value

    def can_pass(self, operand: Operand) -> bool:
        return operand.can_be_passed and (is_static(self.of["t"]) or not any("t" in dim[1:] for dim in operand.dims))

    def earliest(self, sources: Iterable[Operand]) -> Operand | None:
        """Of those that the op can be given."""
        return next(filter(self.can_pass, reversed(list(sources))), None)

    def fixed(self, size: Size) -> int:
        self.assumed |= symbols(size)
        return int(hint(size))

    def dims(self, *dims: str) -> Dims:
        """Without the axes of size 1."""
        return tuple("".join(axis for axis in dim if self._resolved(self.of[axis]) != 1) for dim in dims)

    def fits(self, dim: str, size: Size) -> bool:
        return bool(math.prod(self._resolved(self.of[axis]) for axis in dim) == self._resolved(size))

    def reshaped(self, dims: Dims, shape: Sequence[Size]) -> Dims | None:
        left, found = "".join(dims), []
        for size in shape:
            count = next((count for count in range(len(left) + 1) if self.fits(left[:count], size)), None)
            if count is None:
                return None
            found.append(left[:count])
            left = left[count:]
        return None if left else tuple(found)

    def broadcast(self, value: Value, dims: Dims) -> Operand | None:
        """The value, if it is broadcast against a tensor with these dims."""
        if len(value.shape) > len(dims):
            return None
        pairs = list(zip(dims[len(dims) - len(value.shape) :], value.shape))
        for dim, size in pairs:
            # An input's dynamic size may have a symbol of its own. The graph fails unless the two are equal.
            if dim in ("b", "t", "s") and hint(size) == hint(self.of[dim]):
                guard_or_true(size == self.of[dim])
        if not all(self.fits(dim, size) or self.fits("", size) for dim, size in pairs):
            return None
        return Operand(value, tuple(dim if self.fits(dim, size) else "" for dim, size in pairs))

    def after(self, operand: Operand, user: Value) -> Operand | None:
        """The user of a value, if it is a view, a copy or a cast."""
        dims = operand.dims if user.is_cast else None
        if user.is_reshape:
            dims = self.reshaped(operand.dims, user.shape)
        elif user.permutation:
            dims = tuple(operand.dims[dim] for dim in user.permutation)
        return None if dims is None else Operand(user, dims)

    def sources(
        self, operand: Operand, dtype: torch.dtype | None = None, scales: bool = False, own: Set[Value] = frozenset()
    ) -> list[Operand]:
        """The operand and what it is made from, by views, copies and casts that lose nothing or that go to `dtype`.

        It ends at a value that has other users than the match's `own`, since they may share it.
        """
        found = [operand]
        while True:
            value = found[-1].value
            if self.can_pass(found[-1]) and (len(set(value.users) - own) > 1 or self._is_end(value)):
                break
            if value.is_exact_cast or (value.is_cast and value.dtype == dtype):
                source: Operand | None = replace(found[-1], value=value.operands[0])
            elif scales and (step := scaling(value)) and 1 / MAX_FACTOR <= found[-1].scale * step <= MAX_FACTOR:
                source = Operand(value.operands[0], found[-1].dims, found[-1].scale * step)
            else:
                source = self._viewed(found[-1])
            if source is None:
                break
            found.append(source)
        return found

    def _viewed(self, operand: Operand) -> Operand | None:
        value, dims = operand.value, None
        if value.is_reshape:
            dims = self.reshaped(operand.dims, value.operands[0].shape)
        elif value.permutation:
            dims = tuple(operand.dims[value.permutation.index(dim)] for dim in range(len(operand.dims)))
        elif value.op == "expand" and (source := self.broadcast(value.operands[0], operand.dims)):
            dims = source.dims
        return None if dims is None else Operand(value.operands[0], dims, operand.scale)

    def _resolved(self, size: Size) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        dynamic = symbols(self.of["b"]) | symbols(self.of["t"]) | symbols(self.of["s"])
        self.assumed |= {symbol: value for symbol, value in symbols(size).items() if symbol not in dynamic}
        return expression(size).subs({symbol: hint(value) for symbol, value in self.assumed.items()})
