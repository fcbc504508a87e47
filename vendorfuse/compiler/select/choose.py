"""Decide, for each place where a pattern was found, whether a kernel takes it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import contest, placement, prefetch, profit, readers, subclasses
from vendorfuse.compiler.aten_view import AtenView
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns import add
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value
from vendorfuse.lowering import availability, targets
from vendorfuse.lowering.measure import Contender
from vendorfuse.lowering.targets.base import Target


@dataclass(frozen=True)
class Decision:
    match: Match
    target: Target
    reason: str | None  # why it is left to Inductor


def decide(view: AtenView, places: list[list[Match]], options: Options) -> list[Decision]:
    matches = [match for place in places for match in _usable(view, place, options)]
    entrants = [match for match in matches if isinstance(match.variant, Contender)]
    expected: dict[Any, float | str] = {}
    outcomes = {
        id(match): _why_not(view, match, options) or contest.speed_up(match, _target(match, options), options, expected)
        for match in entrants
    }
    decisions = []
    stored: set[Value] = set()
    last_decode = None
    for match in _without_overlaps(sorted(matches, key=lambda match: _rank(match, outcomes.get(id(match))))):
        if isinstance(match.variant, Contender):
            decision = _after_contest(match, options, outcomes[id(match)])
        else:
            decision = _against_inductor(view, match, options, stored)
        if decision.reason is None:
            stored.update(match.results)
            decision = dataclasses.replace(decision, match=prefetch.chained(view, decision.match, last_decode))
            last_decode = match if prefetch.is_decode(match) else last_decode
        decisions.append(decision)
    return decisions


def _after_contest(match: Match, options: Options, outcome: float | str) -> Decision:
    target = _target(match, options)
    if isinstance(outcome, str):
        return Decision(match, target, outcome)
    return Decision(contest.as_chosen(match, target, options), target, None)


def _against_inductor(view: AtenView, match: Match, options: Options, stored: set[Value]) -> Decision:
    target, reason = _target(match, options), _why_not(view, match, options)
    if reason is None:
        match = readers.serve(view, match)
        has_rival = availability.has_inductor(target, match.result.tensor.device)
        if has_rival and not options.force and (options.dry_run or not availability.interpreting()):
            with compat.fake_mode_of(match.result.tensor):
                reason = profit.why_slower(match, target, stored, options.disable)
    if reason is None and not options.dry_run:
        reason = availability.why_dropped(target, match.variant, match.tensors, match.trains)
    return Decision(match, target, reason)


def _usable(view: AtenView, matches: list[Match], options: Options) -> list[Match]:
    """Those of one place that a kernel could take or, failing that, those worth reporting."""
    if len(matches) == 1:
        return matches
    possible = [match for match in matches if not _why_not(view, match, options)]
    return possible or [match for match in matches if not placement.why_not_replaceable(view, match)] or matches[:1]


def _rank(match: Match, outcome: float | str | None) -> tuple[float, ...]:
    """Among overlapping matches the largest is taken, and then the fastest. But linears that are chosen come before
    all others, led by those that take an add from a norm, and linears that are not come last.
    """
    if isinstance(outcome, float):
        return 0 if match.patterns[-1] == add.NAME else 1, -len(match.interior), -outcome
    return 3 if isinstance(match.variant, Contender) else 2, -len(match.interior)


def _without_overlaps(ranked: list[Match]) -> list[Match]:
    """The first matches that share no work, in the graph's order."""
    taken: set[Value] = set()
    chosen: list[Match] = []
    for match in ranked:
        own = _own_work(match)
        if taken.isdisjoint(own):
            taken |= own
            chosen.append(match)
    return sorted(chosen, key=lambda match: match.anchor.index)


def _own_work(match: Match) -> set[Value]:
    """Casts, views and squares may serve two matches; the add and what follows an anchor may not."""
    return match.own_values | {value for value in match.interior if value.op == "add" and len(value.operands) == 2}


def _target(match: Match, options: Options) -> Target:
    return targets.choose(options.target, match.result.tensor.device)


def _why_not(view: AtenView, match: Match, options: Options) -> str | None:
    target = _target(match, options)
    for name in match.patterns:
        if name in options.disable:
            return f"the pattern {name} is disabled"
    tensors = [value.tensor for value in match.floats]
    if reason := availability.why_unsupported(target, tensors) or match.variant.why_too_large(target, match.tensors):
        return reason
    if not options.dry_run and (reason := availability.why_not_runnable(target, tensors[0].device)):
        return reason
    if not match.rounds_like_eager and compat.emulates_precision_casts(options.inductor):
        return "emulate_precision_casts is on, and the kernel keeps more precision than the graph"
    if match.assumptions and compat.is_recompiling_often():
        return "it would tie the graph to the value of a symbolic number, and this code keeps recompiling"
    return placement.why_not_replaceable(view, match) or subclasses.why_not(match)
