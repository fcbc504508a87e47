"""Seeing tensors as rows, and giving results the layout that eager gives them. Adds no guards."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from vendorfuse.torch_compat.sizes import Size, hint, is_static, statically_known_true
from vendorfuse.torch_compat.tensors import is_traced

S = TypeVar("S", bound=Size)
T = TypeVar("T")

_VECTOR = 8  # elements in the widest access: 128 bits of a 16-bit type


def cdiv(a: S, b: int) -> S:
    return cast(S, (a + b - 1) // b)


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dims from outermost to innermost in memory. Those with no say in it keep their place."""
    placed = [d for d in range(tensor.dim()) if hint(tensor.shape[d]) > 1 and hint(tensor.stride(d)) > 0]
    ranked = iter(sorted(placed, key=lambda d: -hint(tensor.stride(d))))
    return tuple(next(ranked) if d in placed else d for d in range(tensor.dim()))


def is_transposed(tensor: torch.Tensor) -> bool:
    """Whether another dim than the last is innermost in memory."""
    return dim_order(tensor)[-1:] != tuple(range(tensor.dim()))[-1:]


def same_shape(a: Iterable[Size], b: Iterable[Size]) -> bool:
    a, b = tuple(a), tuple(b)
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b))


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def with_dense_rows(x: Any) -> Any:
    return x if x is None or statically_known_true(x.stride(-1) == 1) else x.contiguous()


def with_equal_strides(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Broadcast against each other, with a last stride of 1. Copies only if it must."""
    a, b = torch.broadcast_tensors(a, b)
    is_equal = all(
        statically_known_true(n == 1) or statically_known_true(x == y)
        for n, x, y in zip(a.shape, a.stride(), b.stride())
    )
    return (a, b) if is_equal and statically_known_true(a.stride(-1) == 1) else (a.contiguous(), b.contiguous())


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order."""
    span = 1 + sum((hint(size) - 1) * hint(stride) for size, stride in zip(tensor.shape, tensor.stride()))
    return bool(span == math.prod(map(hint, tensor.shape)))


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether it starts at a multiple of 16 bytes. A traced tensor's memory is taken to."""
    start = hint(tensor.storage_offset()) * tensor.itemsize if is_traced(tensor) else tensor.data_ptr()
    return bool(start % 16 == 0)


def permuted(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor if list(order) == sorted(order) else tensor.permute(*order)


def unpermuted(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return permuted(tensor, sorted(range(len(order)), key=order.__getitem__))


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The same values, dense with this dim order. Copies only if it must."""
    return unpermuted(permuted(tensor, order).contiguous(), order)


@dataclass(frozen=True)
class Rows:
    """Tensors of one shape, each seen as [count / inner, inner, width] with strides of its own."""

    tensors: tuple[torch.Tensor, ...]
    count: Size
    inner: Size
    width: Size
    strides: tuple[tuple[Size, Size, Size], ...]

    @property
    def is_strided(self) -> bool:
        return not all(statically_known_true(step == 1) for *_, step in self.strides)

    @property
    def align(self) -> int:
        """The largest vector length that divides the width and the start of every row."""
        return alignment(self.width, *(stride for strides in self.strides for stride in strides[:2]))


def alignment(*sizes: Size) -> int:
    """The largest vector length that divides them all."""
    return next(n for n in (_VECTOR, 4, 2, 1) if all(statically_known_true(size % n == 0) for size in sizes))


def merged_dims(tensors: Sequence[torch.Tensor], dims: range) -> list[tuple[Size, list[Size]]]:
    """(size, each tensor's stride) for the dims left once those that all tensors can merge are merged."""
    merged: list[tuple[Size, list[Size]]] = []
    for dim in dims:
        size: Size = tensors[0].shape[dim]
        strides: list[Size] = [tensor.stride(dim) for tensor in tensors]
        if statically_known_true(size == 1):
            continue
        if merged and all(statically_known_true(outer == inner * size) for outer, inner in zip(merged[-1][1], strides)):
            size = size * merged.pop()[0]
        merged.append((size, strides))
    return merged


def as_rows(*tensors: torch.Tensor, elementwise: bool = False) -> Rows | None:
    """None if two row strides cannot describe them. For elementwise work, rows are as long as possible."""
    rank = tensors[0].dim()
    dims = merged_dims(tensors, range(rank if elementwise else rank - 1))
    if not elementwise:
        dims.append((tensors[0].shape[-1], [tensor.stride(-1) for tensor in tensors]))
    width, steps = dims.pop() if dims else (1, [1] * len(tensors))
    if len(dims) > 2:
        return None
    unused: tuple[Size, list[Size]] = (1, [0] * len(tensors))
    (outer, outer_strides), (inner, inner_strides) = [*dims, unused, unused][:2]
    strides = tuple(zip(outer_strides, inner_strides, steps))
    return Rows(tensors, math.prod((outer, inner)), inner, int(width) if is_static(width) else width, strides)


def as_rows_or_copy(*tensors: torch.Tensor, elementwise: bool = False) -> Rows:
    rows = as_rows(*tensors, elementwise=elementwise)
    rows = rows or as_rows(*(tensor.contiguous() for tensor in tensors), elementwise=elementwise)
    assert rows is not None
    return rows


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def padded(values: Sequence[T], length: int) -> list[T | None]:
    """For a kernel's optional pointers."""
    return [*values, *[None] * (length - len(values))]
