"""Where a fused op can stand in the Dynamo graph without changing what the graph means."""

import bisect

from torch.fx import Node

from vendorfuse.compiler.ir.algebra import repeats
from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView, is_shape_query, storages
from vendorfuse.compiler.ir.walk import downstream, walk_back
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.torch_compat.sizes import Size, hint, is_static, statically_known_true
from vendorfuse.torch_compat.tensors import storage_id


def position(match: Match) -> Node:
    """The node after which the op stands: as early as its first result is needed."""
    return max(
        min(value.available_after for value in match.results), *(value.available_after for value in match.inputs)
    )


def why_not_replaceable(view: AtenView, match: Match) -> str | None:
    ends = [*match.inputs, *match.results]
    if not all(value.fx_nodes for value in ends) or not all(map(_is_own_call, match.views)):
        return "it is only a part of one PyTorch call"
    if any(value.overwrites_visible for value in match.results):
        return "it overwrites a tensor that is visible outside it"
    repeated = [alias for alias in match.input_aliases if not (alias.is_view or alias in ends)]
    names = [name for value in (*ends, *match.interior, *repeated) for name in value.fx_nodes]
    if view.pins_any(names):
        return "the shape or the autograd state of one of its tensors is changed in place"
    originals = [original for alias in repeated for original in repeats(alias)]
    nodes = [value.node for value in (*match.interior, *originals)]
    barrier = bisect.bisect(view.barriers, min(nodes))
    if barrier < len(view.barriers) and view.barriers[barrier] < max(nodes):
        return "the grad mode or other global state changes inside it"
    place = position(match)
    if match.writes and (reason := _why_writes_cannot_move(view, match, place)):
        return reason
    early = match.results if match.result.available_after < place else match.side_results
    if any(_is_read_before(match, value, place) for value in early):
        return "one of its results is read before all its inputs are known"
    reshaped = match.side_results if match.views else match.results
    sources = [shape_sources(value, match) for value in reshaped]
    measured = [source[0].fx_nodes[0] for sizes in sources for source in sizes if isinstance(source, tuple)]
    if any(sizes.count(None) > 1 for sizes in sources) or view.pins_any(measured):
        return "the dynamic shape of a result does not follow from those of its inputs"
    return None


def _why_writes_cannot_move(view: AtenView, match: Match, place: Node) -> str | None:
    """The op makes them where it stands. So nothing else may use their memory between their old place and that."""
    if match.trains or any(write.requires_grad for write in match.writes):
        return "it updates a tensor in place, and autograd would have to record that"
    derived = set().union(*(downstream(write, match.interior) for write in match.writes))
    if not all(match.interior.issuperset(value.users) for value in derived.difference(match.results, match.writes)):
        return "it updates a tensor in place, and a value computed from that has another reader"
    # The graph's other updates stay, and would not see the write.
    updates = {node for storage in match.written_storages for node in view.writes[storage]}
    if any(value.overwrites_visible or value.node in updates for value in derived.difference(match.writes)):
        return "it updates a tensor in place, and another update depends on that"
    own = {value.node for value in match.interior}
    for write in match.writes:
        node, last = sorted((write.node, place))
        while node is not last:
            node = node.next
            touched = {storage for given in node.all_input_nodes for storage in storages(given)}
            if node not in own and storage_id(write.tensor) in touched and not is_shape_query(node):
                return "a tensor that it updates in place is used before the op could stand"
    return None


def clash(a: Match, b: Match) -> bool:
    """Whether one op would stand between the old place of the other's write and the new, and take that memory."""
    for reader, writer in ((a, b), (b, a)):
        if writer.writes and not writer.written_storages.isdisjoint(reader.read_storages):
            places = [position(writer), *(write.node for write in writer.writes)]
            if min(places) <= position(reader) <= max(places):
                return True
    return False


def shape_sources(result: Value, match: Match) -> list[int | tuple[Value, int] | None]:
    """For each of the result's sizes: the number, a value and its dim that has it, or None."""
    values = [*match.inputs, *_before_reshape(match.inputs[0])]
    given = [(value, dim) for value in values for dim in range(len(value.shape))]

    def source(size: Size) -> int | tuple[Value, int] | None:
        if is_static(size) or any(statically_known_true(size == assumed) for assumed in match.assumed_sizes):
            return hint(size)
        return next(((value, dim) for value, dim in given if statically_known_true(value.shape[dim] == size)), None)

    return list(map(source, result.shape))


def _before_reshape(x: Value) -> list[Value]:
    """Rows are often flattened for an op, and its result given their old shape."""
    return [value for value in walk_back(x, lambda v: v.is_reshape)[1:] if value.fx_nodes]


def _is_own_call(view: Value) -> bool:
    """Whether the view's Dynamo node does nothing else, so that it can be repeated on another tensor."""
    source = view.operands[0]
    while source.node is view.node:
        if not (source.is_view or source.is_reshape):
            return False
        source = source.operands[0]
    return bool(view.node.args) and view.node.args[0] in source.fx_nodes


def _is_read_before(match: Match, result: Value, place: Node) -> bool:
    return any(r.node <= place and (r.is_view or r not in match.interior) for r in result.users)
