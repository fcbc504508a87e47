"""Advance all the caches' counters in one launch.

transformers' static cache counts its tokens on the device, in each layer. Inductor gives each count a kernel.
"""

from collections import defaultdict

from torch.fx import Node

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView, storages
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns.attention.match import AttentionMatch
from vendorfuse.torch_compat.tensors import add_to_all


def batch_counters(state: GraphState) -> None:
    """Those that an attention op reads as its position, and that nothing reads once they have advanced."""
    matches = (decision.match for decision in state.lowered if state.edits)
    positions = {match.args.position for match in matches if isinstance(match, AttentionMatch)} - {None}
    by_step: dict[int, list[Node]] = defaultdict(list)
    for update in sorted((user for position in positions for user in position.users), key=lambda value: value.index):
        if _is_last_use_of_counter(update, state.view):
            by_step[update.args["other"]].append(update.node)
    graph = state.gm.graph
    for step, updates in by_step.items():
        if len(updates) > 1:
            with graph.inserting_before(graph.output_node()):
                graph.call_function(add_to_all, ([update.args[0] for update in updates], step))
            for update in updates:
                graph.erase_node(update)
            state.gm.recompile()


def _is_last_use_of_counter(update: Value, view: AtenView) -> bool:
    if update.op != "add" or type(update.args["other"]) is not int or update.args["alpha"] != 1:
        return False
    counter, node = update.operands[0], update.node
    is_only_write = [view.writes[storage] for storage in storages(counter.node)] == [[node]]
    is_input = counter.node.op == "placeholder" and node.args[:1] == (counter.node,)
    is_followed = bool(update.users or node.users) or any(barrier > node for barrier in view.barriers)
    return is_input and is_only_write and not is_followed
