"""Find the patterns in a graph, and decide which matches are lowered."""

from vendorfuse.compiler import patterns
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.select import choose, shared_casts


def find_and_choose(state: GraphState) -> None:
    """Which casts are shared depends on the matches that are taken, so a graph with any is searched again."""
    while True:
        matches, state.misses = patterns.find(state.view, state.options.disable)
        state.decisions = choose.decide(state.view, matches, state.options)
        shared = [cast for decision in state.lowered for cast in shared_casts.inside(decision.match)]
        if not shared:
            lowered = [decision.match for decision in state.lowered]
            state.misses = [miss for miss in state.misses if not any(_takes(match, miss) for match in lowered)]
            return
        for cast in shared:
            cast.is_boundary = True


def _takes(match: Match, miss: Miss) -> bool:
    """What another pattern has fused was not left alone. A miss of the match's own says why it took no faster way."""
    return miss.pattern not in match.patterns and miss.at in match.own_values
