"""Summarise each mask once, for all the attention that reads it."""

import bisect
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.select import placement
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.ops.attention.config import AttentionConfig, Axes
from vendorfuse.lowering.ops.attention.live_keys import LiveKeysArgs, LiveKeysConfig
from vendorfuse.lowering.ops.attention.op import has_live_keys
from vendorfuse.lowering.ops.flash_attention import summary
from vendorfuse.lowering.ops.flash_attention.config import FlashConfig
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.tensors import fake_mode_of


class _Summary(NamedTuple):
    """A call that makes one."""

    args: Any
    config: OpConfig
    names: Sequence[str]  # of attention's arguments that its results stand for
    sized_like: tuple[Value, ...] = ()  # those of its arguments of which it reads only the shape


def share_summaries(state: GraphState) -> None:
    """An op that is given no summary makes its own, as it must if the mask is a DTensor or is updated later."""
    shared: dict[Any, list[Value]] = {}
    # A summary stands before its first reader, so that no op has to wait for it.
    in_order = sorted(enumerate(state.decisions), key=lambda pair: pair[1].match.result.node)
    for index, decision in in_order if state.edits else ():
        match = decision.match
        if decision.reason or not (call := _summary_of(match)):
            continue
        terms = present([match.args.mask, match.args.bias])
        if any(v.subclass is not None for v in present(call.args)) or any(map(state.view.writes_after, terms)):
            continue
        stream = bisect.bisect(state.view.barriers, placement.position(match))
        key = match.args.mask, match.args.bias, repr([value.shape for value in call.sized_like]), call.config, stream
        if key not in shared:
            with state.gm.graph.inserting_before(match.result.node):
                shared[key] = _insert(state.gm.graph, call, terms[0], decision.target.name)
        given = match.args._replace(**dict(zip(call.names, shared[key])))
        match = replace(match, args=given, input_aliases=(*match.input_aliases, *terms))
        state.decisions[index] = replace(decision, match=match)


def _summary_of(match: Match) -> _Summary | None:
    args, config = match.args, match.config
    if isinstance(config, AttentionConfig) and has_live_keys(args, config):
        own = LiveKeysConfig(_only(config.axes, *LiveKeysArgs._fields), config.masking, config.dtype)
        return _Summary(LiveKeysArgs(args.mask, args.bias), own, ("first", "last", *LiveKeysArgs._fields))
    if isinstance(config, FlashConfig) and (args.mask or args.bias):
        if config.rounds_terms and any(term.requires_grad for term in present([args.mask, args.bias])):
            return None  # the layers' gradients would meet after the cast, in 16 bits
        # Layers may differ in their scale.
        common = replace(config, axes=_only(config.axes, "q", "keys", "mask", "bias"), scale=1.0, cap=None)
        args = args._replace(values=args.keys, sinks=None)
        return _Summary(args, summary.SummaryConfig(common), summary.names(args, config), (args.q, args.keys))
    return None


def _only(axes: Axes, *names: str) -> Axes:
    return replace(axes, layouts=tuple(pair for pair in axes.layouts if pair[0] in names))


def _insert(graph: Graph, call: _Summary, term: Value, target: str) -> list[Value]:
    overload, rest = op_of(call.config).overload, (call.config.to_json(), compile_tag(target).to_json())
    node = graph.call_function(overload, (*(arg and arg.fx_nodes[0] for arg in call.args), *rest))
    with fake_mode_of(term.tensor):
        node.meta["example_value"] = overload(*(arg and arg.tensor for arg in call.args), *rest)
    results = []
    for output, tensor in enumerate(node.meta["example_value"]):
        item = graph.call_function(operator.getitem, (node, output))
        item.meta["example_value"] = tensor
        results.append(Value(item, term.index, tensor, fx_nodes=[item]))
    return results
