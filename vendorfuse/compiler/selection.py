"""Decide, for each place where a pattern was found, whether a kernel takes it."""

import itertools
from dataclasses import dataclass
from typing import Any

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import placement, profit, readers, subclasses
from vendorfuse.compiler.aten_view import AtenView
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value, downstream
from vendorfuse.lowering import availability, targets
from vendorfuse.lowering.targets.base import Target


@dataclass(frozen=True)
class Decision:
    match: Match
    target: Target
    reason: str | None  # why it is left to Inductor


def decide(view: AtenView, places: list[list[Match]], options: Options) -> list[Decision]:
    decisions = []
    stored: set[Value] = set()
    for match in _without_overlaps([_usable(view, matches, options) for matches in places]):
        target, reason = _target(match, options), _why_not(view, match, options)
        if reason is None:
            match = readers.serve(view, match)
            has_rival = availability.has_inductor(target, match.result.tensor.device)
            if has_rival and not options.force and (options.dry_run or not availability.interpreting()):
                with compat.fake_mode_of(match.result.tensor):
                    reason = profit.why_slower(match, target, stored, options.disable)
        if reason is None and not options.dry_run:
            training = any(value.requires_grad for value in match.results)
            reason = availability.why_dropped(target, match.variant, _tensors(match), training)
        if reason is None:
            stored.update(match.results)
        decisions.append(Decision(match, target, reason))
    return decisions


def _tensors(match: Match) -> list[Any]:
    return [arg.tensor if isinstance(arg, Value) else None for arg in match.args]


def _usable(view: AtenView, matches: list[Match], options: Options) -> list[Match]:
    """Those of one place that a kernel could take or, failing that, those worth reporting."""
    possible = [match for match in matches if not _why_not(view, match, options)]
    return possible or [match for match in matches if not placement.why_not_replaceable(view, match)] or matches[:1]


def _without_overlaps(places: list[list[Match]]) -> list[Match]:
    """The largest matches that share no work, in the graph's order."""
    taken: set[Value] = set()
    chosen: list[Match] = []
    for match in sorted(itertools.chain(*places), key=lambda match: -len(match.interior)):
        own = _own_work(match)
        if taken.isdisjoint(own):
            taken |= own
            chosen.append(match)
    return sorted(chosen, key=lambda match: match.anchor.index)


def _own_work(match: Match) -> set[Value]:
    """Casts, views and squares may serve two matches; the add and what follows an anchor may not."""
    adds = {value for value in match.interior if value.op == "add" and len(value.operands) == 2}
    return adds.union(*(downstream(anchor, match.interior) for anchor in (match.anchor, *match.absorbed)))


def _target(match: Match, options: Options) -> Target:
    return targets.choose(options.target, match.result.tensor.device)


def _why_not(view: AtenView, match: Match, options: Options) -> str | None:
    target = _target(match, options)
    for name in match.patterns:
        if name in options.disable:
            return f"the pattern {name} is disabled"
    tensors = [value.tensor for value in match.floats]
    if reason := availability.why_unsupported(target, tensors) or match.variant.why_too_large(target, _tensors(match)):
        return reason
    if not options.dry_run and (reason := availability.why_not_runnable(target, tensors[0].device)):
        return reason
    if not match.rounds_like_eager and compat.emulates_precision_casts(options.inductor):
        return "emulate_precision_casts is on, and the kernel keeps more precision than the graph"
    if match.assumptions and compat.is_recompiling_often():
        return "it would tie the graph to the value of a symbolic number, and this code keeps recompiling"
    return placement.why_not_replaceable(view, match) or subclasses.why_not(match)
