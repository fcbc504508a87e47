"""Summarise each mask once, for all the attention that reads it."""

import bisect
import operator
from dataclasses import replace
from typing import Any

from torch.fx import Graph

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns.attention.match import AttentionMatch
from vendorfuse.compiler.select import placement
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.ops.attention.live_keys import LIVE_KEYS, LiveKeysArgs, LiveKeysConfig
from vendorfuse.lowering.ops.attention.op import has_live_keys
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.tensors import fake_mode_of


def share_live_keys(state: GraphState) -> None:
    """An op that is given no summary makes its own, as it must if the mask is a DTensor or is updated later."""
    shared: dict[Any, list[Value]] = {}
    # A summary stands before its first reader, so that no op has to wait for it.
    in_order = sorted(enumerate(state.decisions), key=lambda pair: pair[1].match.result.node)
    for index, decision in in_order if state.edits else ():
        match = decision.match
        if decision.reason or not isinstance(match, AttentionMatch) or not has_live_keys(match.args, match.config):
            continue
        args = LiveKeysArgs(match.args.mask, match.args.bias)
        if any(term.subclass is not None or state.view.writes_after(term) for term in present(args)):
            continue
        layouts = tuple(pair for pair in match.config.axes.layouts if pair[0] in args._fields)
        config = LiveKeysConfig(
            replace(match.config.axes, layouts=layouts), match.config.masking, match.config.dtype == "float16"
        )
        stream = bisect.bisect(state.view.barriers, placement.position(match))
        if (key := (args, config, stream)) not in shared:
            with state.gm.graph.inserting_before(match.result.node):
                shared[key] = _insert(state.gm.graph, args, config, decision.target.name)
        given = match.args._replace(**dict(zip(("first", "last", *args._fields), shared[key])))
        match = replace(match, args=given, input_aliases=(*match.input_aliases, *present(args)))
        state.decisions[index] = replace(decision, match=match)


def _insert(graph: Graph, args: LiveKeysArgs, config: LiveKeysConfig, target: str) -> list[Value]:
    rest = config.to_json(), compile_tag(target).to_json()
    call = graph.call_function(LIVE_KEYS.overload, (*(arg and arg.fx_nodes[0] for arg in args), *rest))
    with fake_mode_of(args.mask.tensor):
        call.meta["example_value"] = LIVE_KEYS.overload(*(arg and arg.tensor for arg in args), *rest)
    results = []
    for output, tensor in enumerate(call.meta["example_value"]):
        node = graph.call_function(operator.getitem, (call, output))
        node.meta["example_value"] = tensor
        results.append(Value(node, args.mask.index, tensor, fx_nodes=[node]))
    return results
