"""See through views by their strides, and read a sum of products, spelled as `bmm`, `einsum` or `mul` and `sum`.

Strides count a source's elements in their logical order, wherever they lie in memory. A size is its present value.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vendorfuse.compiler.ir.value import Value, count, reduced_dims, sizes
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.compiler.patterns.experts.bounds import is_idle
from vendorfuse.torch_compat.sizes import hint

Loops = tuple[tuple[int, int], ...]  # (size, stride), outermost first

_PARTS = ("slice", "split", "split_with_sizes")


def coalesced(*loops: tuple[int, int]) -> Loops:
    """The fewest that visit the same elements in the same order. So equal orders have equal loops."""
    found: list[tuple[int, int]] = []
    for size, stride in loops:
        if size > 1:
            outer = found.pop()[0] if found and found[-1][1] == size * stride else 1
            found.append((outer * size, stride))
    return tuple(found)


class Strided(NamedTuple):
    """A value, as elements of `source`."""

    source: Value
    dims: Sequence[Loops]
    offset: int = 0

    @property
    def loops(self) -> Loops:
        return coalesced(*(loop for dim in self.dims for loop in dim))

    @property
    def is_whole(self) -> bool:
        return self.loops == coalesced((count(self.source), 1))


def sources(value: Value) -> Iterator[Strided]:
    """The value and all that it is made from by views, copies and casts, nearest first."""
    steps = walk_back(value, lambda v: _keeps_order(v) or bool(v.permutation) or v.op in ("expand", *_PARTS))
    for place, source in enumerate(steps if all(map(count, steps)) else ()):
        found = _reshaped(Strided(source, [((count(source), 1),)]), sizes(source))
        for step in reversed(steps[:place]):
            found = found and _after(found, step)
        if found:
            yield found


def equals(value: Value) -> list[Value]:
    """Those of its sources that have the same elements in the same order."""
    return [found.source for found in sources(value) if found.is_whole] or [value]


def _keeps_order(step: Value) -> bool:
    return step.is_reshape or step.is_cast or is_idle(step)


def before_reshapes(value: Value) -> Value:
    """And before casts."""
    return walk_back(value, _keeps_order)[-1]


def _after(before: Strided, step: Value) -> Strided | None:
    dims, shape = list(before.dims), sizes(step)
    if _keeps_order(step):
        return _reshaped(before, shape)
    if step.permutation:
        return before._replace(dims=[dims[dim] for dim in step.permutation])
    if step.op == "expand":
        padded = [()] * (len(shape) - len(dims)) + dims
        return before._replace(dims=[loops or coalesced((size, 0)) for loops, size in zip(padded, shape)])
    dim = step.args["dim"]
    if len(dims[dim]) != 1:
        return None
    ((size, stride),), every = dims[dim], 1
    if step.op == "slice":
        start, _, every = slice(hint(step.args["start"]), None, hint(step.args["step"])).indices(size)
    elif step.op == "split":
        start = step.output * hint(step.args["split_size"])
    else:
        start = sum(map(hint, step.args["split_sizes"][: step.output]))
    dims[dim] = coalesced((shape[dim], stride * every))
    return Strided(before.source, dims, before.offset + start * stride)


def _reshaped(before: Strided, shape: Sequence[int]) -> Strided | None:
    left, dims = list(before.loops), []
    for wanted in shape:
        taken = []
        while wanted > 1:
            if not left:  # a size that depends on data has only a guess for its value
                return None
            size, stride = left.pop(0)
            if (part := math.gcd(size, wanted)) not in (size, wanted):
                return None
            taken.append((part, stride * size // part))
            left[:0] = coalesced((size // part, stride))
            wanted //= part
        dims.append(tuple(taken))
    return before._replace(dims=dims)


class Factor(NamedTuple):
    """One side of a product with a sum, as elements of `source`."""

    source: Value
    kept: Loops  # for the result's elements
    summed: Loops  # for the terms of each


def factors(value: Value, terms: Value | None = None) -> list[list[Factor]]:
    """For each of the two sides, a Factor for each of its sources. A bare `mul` sums over nothing.

    A sum is taken to read `terms`, if they are given.
    """
    if value.op == "bmm":
        a, b = value.operands
        shape = *sizes(value), sizes(a)[-1]
        return [_factors(a, (0, 1, None, 2), shape, shape, (3,)), _factors(b, (0, None, 2, 1), shape, shape, (3,))]
    read, summed = (value.operands[0], reduced_dims(value)) if value.op == "sum" else (value, ())
    product = before_reshapes(terms or read)
    if product.op != "mul" or len(product.operands) != 2:
        return []
    rank, shapes = len(product.shape), (sizes(product), sizes(read))
    return [
        _factors(side, [*[None] * (rank - len(side.shape)), *range(len(side.shape))], *shapes, summed)
        for side in product.operands
    ]


def _factors(
    side: Value, dims: Sequence[int | None], shape: Sequence[int], as_summed: Sequence[int], summed: Sequence[int]
) -> list[Factor]:
    """`dims` has the side's own dim for each of the product's. The sum sees the product in the shape `as_summed`."""

    def spread(found: Strided) -> Strided | None:
        own = (() if dim is None else found.dims[dim] for dim in dims)
        return _reshaped(found._replace(dims=[loops or ((size, 0),) for loops, size in zip(own, shape)]), as_summed)

    def along(found: Strided, is_summed: bool) -> Loops:
        chosen = (loops for dim, loops in enumerate(found.dims) if (dim in summed) == is_summed)
        return coalesced(*(loop for loops in chosen for loop in loops))

    whole = filter(None, (spread(found) for found in sources(side) if not found.offset))
    return [Factor(found.source, along(found, False), along(found, True)) for found in whole]
