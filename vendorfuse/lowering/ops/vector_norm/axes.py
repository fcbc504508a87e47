"""Seeing a tensor as a kept axis and a reduced one, without a copy. Adds no guards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vendorfuse.lowering.layout import alignment, dim_order, merged_dims, unpermuted
from vendorfuse.lowering.targets.plans import Problem
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true


def reduced_last(x: Tensor, dims: Sequence[int]) -> list[int]:
    """The kept dims and then the reduced ones, each from outermost in memory."""
    return sorted(dim_order(x), key=lambda dim: dim in dims)


def copied_to_matrix(x: Tensor, kept: int) -> Tensor:
    """For the layouts that `Axes` cannot describe."""
    return x.contiguous().view(math.prod(x.shape[:kept]), math.prod(x.shape[kept:]))


@dataclass(frozen=True)
class Axis:
    """At most two dims, in tensors of one shape."""

    count: Size
    inner: Size | None  # the size of the inner dim, if there are two
    outer_strides: Sequence[Size]  # one for each tensor
    steps: Sequence[Size]

    @classmethod
    def of(cls, tensors: Sequence[Tensor], dims: range) -> "Axis | None":
        unused: list[Size] = [0] * len(tensors)
        *outer, (inner, steps) = merged_dims(tensors, dims) or [(1, unused)]
        if len(outer) > 1:
            return None
        return cls(outer[0][0] * inner, inner, outer[0][1], steps) if outer else cls(inner, None, unused, steps)

    @property
    def addressing(self) -> tuple[Size | None, ...]:
        """As the kernels take it."""
        return self.inner, *(stride for pair in zip(self.outer_strides, self.steps) for stride in pair)

    @property
    def spacing(self) -> float:
        """How far apart neighbours are in the first tensor; infinite if they are one element."""
        return hint(self.steps[0]) or math.inf


@dataclass(frozen=True)
class Axes:
    rows: Axis  # kept
    cols: Axis  # reduced

    @classmethod
    def of(cls, *tensors: Tensor, kept: int) -> "Axes | None":
        """The first `kept` dims against the rest. None if two strides do not describe either."""
        rows, cols = Axis.of(tensors, range(kept)), Axis.of(tensors, range(kept, tensors[0].dim()))
        return cls(rows, cols) if rows and cols else None

    @classmethod
    def with_gradient(cls, x: Tensor, kept: int) -> "Axes | None":
        """For x, and for a dense tensor in its dim order."""
        order = dim_order(x)
        dense = x.new_empty([x.shape[dim] for dim in order], device="meta")
        return cls.of(x, unpermuted(dense, order), kept=kept)

    @property
    def by_columns(self) -> bool:
        """Whether the kept axis is the inner one in memory."""
        return self.rows.spacing < self.cols.spacing

    @property
    def aligns(self) -> dict[str, int]:
        """The vector length along each axis: it divides the inner one's runs, and every stride but its own."""
        inner, outer = (self.rows, self.cols) if self.by_columns else (self.cols, self.rows)
        sizes = [inner.count if inner.inner is None else inner.inner]
        sizes += [*inner.outer_strides, *outer.outer_strides, *outer.steps]
        align = alignment(*sizes)
        return {"ROW_ALIGN": align if self.by_columns else 1, "COL_ALIGN": 1 if self.by_columns else align}

    def problem(self, x: Tensor) -> Problem:
        return Problem.sized(
            self.rows.count, self.cols.count, x, strided=not statically_known_true(self.cols.steps[0] == 1)
        )
