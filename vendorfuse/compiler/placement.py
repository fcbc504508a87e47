"""Where a fused op can stand in the Dynamo graph without changing what the graph means."""

import bisect

from torch.fx import Node

from vendorfuse.compiler.aten_view import AtenView, storages
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value


def position(match: Match) -> Node:
    """The node after which the op stands: as early as its first result is needed."""
    first_result = min(value.ready for value in (match.result, match.total) if value)
    return max(first_result, *(value.ready for value in match.inputs))


def why_not_replaceable(view: AtenView, match: Match) -> str | None:
    ends = [*match.inputs, match.result, *([match.total] if match.total else [])]
    if not all(value.names for value in ends) or not all(map(_is_own_call, match.views)):
        return "it is only a part of one PyTorch call"
    if match.result.overwrites_visible:
        return "it overwrites a tensor that is visible outside it"
    if any(view.pinned.intersection(storages(name)) for value in (*ends, *match.interior) for name in value.names):
        return "the shape or the autograd state of one of its tensors is changed in place"
    nodes = [value.node for value in match.interior]
    barrier = bisect.bisect(view.barriers, min(nodes))
    if barrier < len(view.barriers) and view.barriers[barrier] < max(nodes):
        return "the grad mode or other global state changes inside it"
    if match.total and _is_read_before(match, match.total, position(match)):
        return "the sum is read before the weight is known"
    return None


def _is_own_call(view: Value) -> bool:
    """Whether the view's Dynamo node does nothing else, so that it can be repeated on another tensor."""
    source = view.operands[0]
    while source.node is view.node:
        if not (source.is_view or source.is_reshape):
            return False
        source = source.operands[0]
    return bool(view.node.args) and view.node.args[0] in source.names


def _is_read_before(match: Match, total: Value, place: Node) -> bool:
    return any(r.node <= place and (r.is_view or r not in match.interior) for r in total.readers)
