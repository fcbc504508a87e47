"""Find the patterns in a graph, and decide which matches are lowered."""

from vendorfuse.compiler import patterns
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.select import choose, shared_casts


def find_and_choose(state: GraphState) -> None:
    """Which casts are shared depends on the matches that are taken, so a graph with any is searched again."""
    while True:
        matches, state.misses = patterns.find(state.view, state.options.disable)
        state.decisions = choose.decide(state.view, matches, state.options)
        shared = [cast for decision in state.lowered for cast in shared_casts.inside(decision.match)]
        if not shared:
            fused = set().union(*(decision.match.own_values for decision in state.lowered))
            state.misses = [miss for miss in state.misses if miss.at not in fused]  # another pattern has taken it
            return
        for cast in shared:
            cast.is_boundary = True
