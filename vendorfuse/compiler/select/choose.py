"""Decide, for each place where a pattern was found, whether an op of ours takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.select import legality, placement
from vendorfuse.compiler.select.estimate import Estimator
from vendorfuse.lowering import targets
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.tuning.result import Timing


@dataclass(frozen=True)
class Decision:
    match: Match
    target: Target
    reason: str | None  # why it is left to Inductor
    timing: Timing | None = None  # if the card was asked
    awaits_timing: bool = False  # in a dry run: a real compile would ask the card


def decide(view: AtenView, matches: Sequence[Match], options: Options) -> list[Decision]:
    """Every candidate gives an estimated speed-up or a reason. The best that do not overlap are kept.

    Timing is dear, so a match that only the card can confirm is taken to win until it is kept.
    If it then loses, the choice is made again without it.
    """
    estimator = Estimator(options)
    candidates = []
    for match in matches:
        target = targets.choose(options.target, match.result.tensor.device)
        candidates.append(Decision(match, target, legality.why_not(view, match, target, options)))
    candidates.sort(key=lambda candidate: _rank(view, candidate, estimator))

    lost: list[Decision] = []
    while True:
        decisions = [_confirmed(decision, estimator) for decision in _best(view, candidates, estimator)]
        losers = [decision for decision in decisions if decision.reason and decision.timing]
        if not losers:
            return sorted([*lost, *decisions], key=lambda decision: decision.match.anchor.index)
        lost += losers
        # A smaller match of the same products would lose too.
        taken = set().union(*(loser.match.own_values for loser in losers))
        ops = {loser.match.op.name for loser in losers}
        candidates = [c for c in candidates if c.match.op.name not in ops or taken.isdisjoint(c.match.own_values)]


def _confirmed(decision: Decision, estimator: Estimator) -> Decision:
    match, target = decision.match, decision.target
    if decision.reason:
        return decision
    if not estimator.is_confirmed_on_card(match, target):
        return replace(decision, match=estimator.as_chosen(match, target), timing=estimator.timing_of(match))
    if estimator.is_dry_run:
        return replace(decision, match=estimator.as_chosen(match, target), awaits_timing=True)
    match, timing = estimator.confirm(match, target)
    return Decision(match, target, timing.why_lost, timing)


def _best(view: AtenView, candidates: Sequence[Decision], estimator: Estimator) -> list[Decision]:
    decisions = []
    stored: set[Value] = set()  # the values that the ops so far leave in memory
    for decision in sorted(_without_overlaps(candidates), key=lambda decision: decision.match.anchor.index):
        if decision.reason is None:
            match, target = decision.match.with_consumers(view), decision.target
            if isinstance(estimate := estimator.speed_up(match, target, stored), str):
                decision = Decision(match, target, estimate)
            else:
                decision = Decision(match, target, None)
                stored.update(match.results)
        decisions.append(decision)
    return decisions


def _rank(view: AtenView, candidate: Decision, estimator: Estimator) -> tuple[float, ...]:
    """Lowest first. A match with a priority comes before the others if it is faster, and after them if it is not.

    Then come the legal ones, the largest first. Of the others, the one that is most worth reporting comes first.
    """
    match, tier, speed_up = candidate.match, 0, 0.0
    if match.priority:
        estimate = candidate.reason or estimator.speed_up(match, candidate.target, stored=())
        tier, speed_up = (1, 0.0) if isinstance(estimate, str) else (-match.priority, estimate)
    if candidate.reason is None:
        return tier, 0, -len(match.interior), -speed_up
    return (
        (tier, 2, len(match.interior))
        if placement.why_not_replaceable(view, match)
        else (tier, 1, -len(match.interior))
    )


def _without_overlaps(ranked: Sequence[Decision]) -> list[Decision]:
    """The first that share no work, and of which none would read memory before another has written it."""
    taken: set[Value] = set()
    chosen: list[Decision] = []
    legal: list[Match] = []
    for candidate in ranked:
        match = candidate.match
        # Casts, views and squares may serve two matches; an add, a write and what follows an anchor may not.
        adds = {value for value in match.interior if value.op == "add" and len(value.operands) == 2}
        own = match.own_values | adds | set(match.writes)
        if not taken.isdisjoint(own):
            continue
        if candidate.reason is None:
            if any(placement.clash(match, other) for other in legal if match.writes or other.writes):
                continue
            legal.append(match)
        taken |= own
        chosen.append(candidate)
    return chosen
