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

    @property
    def inputs(self) -> list[Value]:
        return [arg for arg in self.args if isinstance(arg, Value)]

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

    ends = [value for value in candidates if value.names and not value.is_view and value.dtype != torch.float64]
    return next(filter(hides_nothing, reversed(ends)), candidates[0])
