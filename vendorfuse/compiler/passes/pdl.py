"""Let kernels that use programmatic dependent launch prefetch their weights while the kernel before them still runs.

Such a kernel lets the next one start only after all earlier GPU work is done. So once one of a graph's has begun,
nothing from outside the graph is still running, and a parameter that the graph never writes is safe to read.
The first in a graph never prefetches: an optimiser's step may be just ahead of it.
"""

import bisect
from dataclasses import replace

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView, storages, viewed_parameter
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.select import placement
from vendorfuse.lowering.args import Role, names_with, with_role
from vendorfuse.torch_compat.sizes import is_static, statically_known_true


def chain_launches(state: GraphState) -> None:
    """A match that may prefetch gets the earlier one's result as an argument, which fixes their order."""
    if state.is_region:  # Inductor may put a write from the graph around it anywhere before the weight's first reader
        return
    earlier = None
    for index, decision in enumerate(state.decisions):
        match = decision.match
        dependency = names_with(type(match.args), Role.DEPENDENCY)
        if decision.reason or not dependency:
            continue
        if earlier and _may_prefetch(state.view, match, earlier):
            args = match.args._replace(**dict.fromkeys(dependency, earlier.result))
            state.decisions[index] = replace(decision, match=replace(match, args=args))
        if all(map(is_static, match.args[0].shape)):  # with a dynamic row count, other kernels may run in its place
            earlier = match


def _may_prefetch(view: AtenView, match: Match, earlier: Match) -> bool:
    position = placement.position(match)
    barriers_before = {bisect.bisect(view.barriers, node) for node in (placement.position(earlier), position)}
    return (
        earlier.result.available_after <= position
        and len(barriers_before) == 1  # so both are on one stream
        and not view.writes_after(earlier.result)
        and all(_is_constant(view, value) for value in with_role(match.args, Role.WEIGHT, Role.PREFETCHED))
        and all(_is_whole(vector, match) for vector in with_role(match.args, Role.PREFETCHED))
        and all(map(_is_dense, with_role(match.args, Role.WEIGHT)))
    )


def _is_whole(vector: Value, match: Match) -> bool:
    """The op copies one that is broadcast or strided."""
    fits = bool(vector.shape) and statically_known_true(vector.shape[-1] == match.args[0].shape[-1])
    return fits and statically_known_true(vector.tensor.stride(-1) == 1)


def _is_dense(weight: Value) -> bool:
    return any(statically_known_true(stride == 1) for stride in weight.tensor.stride())


def _is_constant(view: AtenView, weight: Value) -> bool:
    """An input that is no parameter or buffer may be copied on its way in, if it is misaligned."""
    node = viewed_parameter(weight)
    return node is not None and not any(view.writes[storage] for storage in storages(node))
