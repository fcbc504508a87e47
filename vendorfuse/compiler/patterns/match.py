"""What a pattern finds."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vendorfuse.compiler.values import Value, between, downstream, onward, same_shape
from vendorfuse.lowering.fused_op import Roundings, Variant, dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.rms_norm import Arguments, RMSNorm
from vendorfuse.torch_compat import Size


@dataclass(frozen=True)
class Match:
    patterns: tuple[str, ...]
    variant: Variant
    args: tuple[Any, ...]  # of the fused op, x first, with Values for tensors
    anchor: Value  # the reduction or the sigmoid
    result: Value
    views: tuple[Value, ...] = ()  # which turn the op's result into `result`; without them, a reshape does
    side_results: tuple[Value, ...] = ()  # values inside it that the op returns too, for their other readers
    absorbed: tuple[Value, ...] = ()  # the anchors of other matches that this one includes
    twins: tuple[Value, ...] = ()  # views that equal one of the inputs, and that the graph reads in its place
    rounds_like_eager: bool = True
    assumed_sizes: tuple[Any, ...] = ()

    @property
    def inputs(self) -> list[Value]:
        return [arg for arg in self.args if isinstance(arg, Value)]

    @property
    def tensors(self) -> list[Any]:
        """One for each argument: None if it is no tensor."""
        return [arg.tensor if isinstance(arg, Value) else None for arg in self.args]

    @property
    def trains(self) -> bool:
        return any(value.requires_grad for value in self.results)

    @property
    def streams(self) -> list[Value]:
        """The inputs that the kernel's time goes into reading: not weights or tables."""
        return self.inputs[:1]

    @property
    def results(self) -> tuple[Value, ...]:
        return self.result, *self.side_results

    @property
    def floats(self) -> list[Value]:
        """What the kernel must read or compute as floats."""
        return [*self.inputs, *self.interior]

    @property
    def assumptions(self) -> list[Any]:
        """The symbolic numbers that were read at their present values."""
        floats = [arg for value in self.interior for arg in value.args.values() if isinstance(arg, torch.SymFloat)]
        return [*floats, *self.assumed_sizes]

    @functools.cached_property
    def interior(self) -> set[Value]:
        """Every value that the op computes."""
        return set().union(*(between([*self.inputs, *self.twins], result) for result in self.results))

    @functools.cached_property
    def own_values(self) -> set[Value]:
        """Its anchors, and what it computes from them."""
        return set().union(*(downstream(anchor, self.interior) for anchor in (self.anchor, *self.absorbed)))


@dataclass(frozen=True)
class Norm(Match):
    """A match of the row kernel, which other patterns extend at either end."""

    variant: RMSNorm
    args: Arguments

    @property
    def streams(self) -> list[Value]:
        return [value for value in (self.args.x, self.args.residual, self.args.gate) if value]

    @property
    def floats(self) -> list[Value]:
        return [value for value in super().floats if not (self.variant.quant and value is self.result)]

    @property
    def span(self) -> Size:
        """The length of a row, with all its groups."""
        return math.prod(self.args.x.shape[-self.variant.dims :])

    def order_for(self, result: Value) -> tuple[int, ...] | None:
        """The op's dim order, for a result that is its own or a reshape of it."""
        return dim_order(result.tensor) if same_shape(result.shape, self.args.x.shape) else self.variant.order

    def varied(self, more_roundings: Roundings = (), **fields: Any) -> RMSNorm:
        roundings = tuple(sorted({*self.variant.roundings, *more_roundings}))
        return dataclasses.replace(self.variant, roundings=roundings, **fields)


@dataclass(frozen=True)
class Miss:
    """Close to a pattern, but another function."""

    pattern: str
    reason: str
    at: Value


def roundings_at(point: str, *values: Value) -> Roundings:
    return tuple(sorted({(point, dtype_name(value.dtype)) for value in values if value.dtype.itemsize == 2}))


def kept_for_others(value: Value, interior: set[Value], passes: Callable[[Value], bool]) -> Value | None:
    """What to store for the readers of `value` outside a match: itself, or what their only step makes of it."""
    outside = [reader for reader in value.readers if reader not in interior]
    if len(outside) == 1 and passes(outside[0]):
        return next((step for step in reversed(onward(outside[0], passes)) if step.names), value)
    return value if outside else None


def last_complete(candidates: list[Value], anchor: Value) -> Value:
    """Of several values that complete a pattern, the last that hides none of the others from a reader."""

    def hides_nothing(result: Value) -> bool:
        inside = between([anchor], result, since=anchor.index)
        return all(inside.issuperset(value.readers) for value in inside.intersection(candidates) - {result})

    def can_end(value: Value) -> bool:
        starts_other_work = value.is_exact_cast and any(reader.is_pointwise for reader in value.readers)
        return bool(value.names) and not (value.is_view or starts_other_work or value.dtype == torch.float64)

    return next((value for value in reversed(candidates) if can_end(value) and hides_nothing(value)), candidates[0])
