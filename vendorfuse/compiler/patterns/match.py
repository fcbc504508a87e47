"""What a pattern finds."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from vendorfuse.compiler.values import Value, between
from vendorfuse.lowering.fused_op import Variant


@dataclass(frozen=True)
class Match:
    patterns: tuple[str, ...]
    variant: Variant
    args: tuple[Any, ...]  # of the fused op, x first, with Values for tensors
    anchor: Value  # the reduction or the sigmoid
    result: Value
    views: tuple[Value, ...] = ()  # which turn the op's result into `result`
    total: Value | None = None  # the residual sum, where the op is to store it
    rounds_like_eager: bool = True
    assumed_sizes: tuple[Any, ...] = ()

    @property
    def inputs(self) -> list[Value]:
        return [arg for arg in self.args if isinstance(arg, Value)]

    @property
    def assumptions(self) -> list[Any]:
        """The symbolic numbers that were read at their present values."""
        floats = [arg for value in self.interior for arg in value.args.values() if isinstance(arg, torch.SymFloat)]
        return [*floats, *self.assumed_sizes]

    @functools.cached_property
    def interior(self) -> set[Value]:
        """Every value that the op computes."""
        return between(self.inputs, self.result) | ({self.total} if self.total else set())


@dataclass(frozen=True)
class Miss:
    """Close to a pattern, but another function."""

    pattern: str
    reason: str
    at: Value


def last_complete(candidates: list[Value], anchor: Value) -> Value:
    """Of several values that complete a pattern, the last that hides none of the others from a reader."""

    def hides_nothing(result: Value) -> bool:
        inside = between([anchor], result, since=anchor.index)
        return all(inside.issuperset(value.readers) for value in inside.intersection(candidates) - {result})

    def can_end(value: Value) -> bool:
        starts_other_work = value.is_exact_cast and any(reader.is_pointwise for reader in value.readers)
        return bool(value.names) and not (value.is_view or starts_other_work or value.dtype == torch.float64)

    return next((value for value in reversed(candidates) if can_end(value) and hides_nothing(value)), candidates[0])
