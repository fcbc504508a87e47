"""What a pattern finds."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView, storages
from vendorfuse.compiler.ir.walk import downstream, subgraph, walk_back, walk_forward
from vendorfuse.lowering.config import OpConfig, Roundings, dtype_name
from vendorfuse.lowering.op import FusedOp, op_of
from vendorfuse.torch_compat.tensors import storage_id

M = TypeVar("M", bound="Match")


class Priority(enum.IntEnum):
    """If a match is faster, it displaces those of a lower priority, even if they are larger."""

    NONE = 0
    JOINED = 1  # linears, experts or a pair of rotations, which take in other matches
    WITH_ADD = 2  # those that take an add from the next norm
    ADAPTED = 3  # any other linear would take the adapter's add for a residual's
    ADAPTED_WITH_ADD = 4
    ATTENTION = 3  # it takes in a pair of rotations, and shares no work with an adapter


@dataclass(frozen=True)
class Match:
    """A part of the graph, and the call that can replace it. The config's class says which op that is."""

    patterns: tuple[str, ...]
    config: OpConfig
    args: Any  # the op's, with Values for tensors
    anchor: Value  # the reduction, the sigmoid or the matmul
    result: Value
    views: tuple[Value, ...] = ()  # which turn the op's result into `result`; without them, a reshape does
    side_results: tuple[Value, ...] = ()  # values inside it that the op returns too, for their other users
    writes: tuple[Value, ...] = ()  # updates in place that the op makes itself, to its `Written` arguments
    merged_anchors: tuple[Value, ...] = ()  # those of other matches that this one includes
    input_aliases: tuple[Value, ...] = ()  # views that equal one of the inputs, and that the graph reads in its place
    restated: tuple[Value, ...] = ()  # made from its inputs outside it. The op makes them again
    keeps_own_strides: bool = False  # nothing can tell whether its result has eager's
    rounds_like_eager: bool = True
    assumed_sizes: tuple[Any, ...] = ()
    conditions: tuple[Any, ...] = ()  # on dynamic sizes. They hold now, and Dynamo recompiles when one does not

    # For choosing among matches.
    priority: Priority = Priority.NONE
    adds_residual: bool = False  # an input with other users is in memory anyway
    loses_to_user_fusion: bool = True  # Inductor gains more by fusing the same work with a user of its result
    untransposes: bool = False  # it reads an earlier op's result as that was written, not with eager's strides
    folds_cast: bool = False  # the op returns its result in the dtype to which its users cast it

    @property
    def op(self) -> FusedOp:
        return op_of(self.config)

    @property
    def inputs(self) -> list[Value]:
        return [arg for arg in self.args if isinstance(arg, Value)]

    @functools.cached_property
    def fake_args(self) -> Any:
        return self.args._make(arg.tensor if isinstance(arg, Value) else arg for arg in self.args)

    @functools.cached_property
    def read_storages(self) -> set[int]:
        return {storage for value in self.inputs for storage in storages(value.fx_nodes[0])}

    @functools.cached_property
    def written_storages(self) -> set[int]:
        return {storage_id(write.tensor) for write in self.writes}

    @property
    def trains(self) -> bool:
        return any(value.requires_grad for value in self.results)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.result, *self.side_results

    @property
    def main_results(self) -> tuple[Value, ...]:
        """Those that Inductor would not store if it could fuse their users."""
        return (self.result,)

    @property
    def assumptions(self) -> list[Any]:
        """The symbolic numbers and conditions that were read at their present values."""
        floats = [arg for value in self.interior for arg in value.args.values() if isinstance(arg, torch.SymFloat)]
        return [*floats, *self.assumed_sizes, *self.conditions]

    @functools.cached_property
    def interior(self) -> set[Value]:
        """Every value that the op computes."""
        given = [*self.inputs, *self.input_aliases, *self.restated]
        return set().union(*(subgraph(given, end) for end in (*self.results, *self.writes)))

    @functools.cached_property
    def own_values(self) -> set[Value]:
        """Its anchors, and what it computes from them."""
        return set().union(*(downstream(anchor, self.interior) for anchor in (self.anchor, *self.merged_anchors)))

    @property
    def is_closed(self) -> bool:
        """Otherwise the graph would do its work again, for another reader. A reshape of a result is no work."""
        shared = (value for value in self.own_values if not self.interior.issuperset(value.users))
        return all(not set(walk_back(value, lambda v: v.is_reshape)).isdisjoint(self.results) for value in shared)

    def including(self: M, other: Any, **changes: Any) -> M:
        """With these changes, and with all that it must assume to do the work of another match or of a rotation."""
        return replace(
            self, **changes,
            input_aliases=(*self.input_aliases, *other.input_aliases),
            rounds_like_eager=self.rounds_like_eager and other.rounds_like_eager,
            assumed_sizes=(*self.assumed_sizes, *other.assumed_sizes),
            conditions=(*self.conditions, *getattr(other, "conditions", ())),
        )  # fmt: skip

    def with_consumers(self, view: AtenView) -> "Match":
        """Once it has won its place: with whatever work of its result's users the op can do for them."""
        return self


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
    outside = [user for user in value.users if user not in interior]
    if len(outside) == 1 and passes(outside[0]):
        return next((step for step in reversed(walk_forward(outside[0], passes)) if step.fx_nodes), value)
    return value if outside else None


def last_complete(candidates: list[Value], anchor: Value) -> Value:
    """Of several values that complete a pattern, the last that hides none of the others from a reader."""

    def hides_nothing(result: Value) -> bool:
        inside = subgraph([anchor], result, since=anchor.index)
        return all(inside.issuperset(value.users) for value in inside.intersection(candidates) - {result})

    def can_end(value: Value) -> bool:
        starts_other_work = value.is_exact_cast and any(user.is_pointwise for user in value.users)
        return bool(value.fx_nodes) and not (value.is_view or starts_other_work or value.dtype == torch.float64)

    return next((value for value in reversed(candidates) if can_end(value) and hides_nothing(value)), candidates[0])
