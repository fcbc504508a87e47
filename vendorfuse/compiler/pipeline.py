"""The passes, in order, for a graph and its checkpointed regions."""

from collections.abc import Callable

from torch.fx import GraphModule

from vendorfuse.compiler.ir.view import swaps_storage
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.passes import (
    counters,
    mask_summaries,
    matching,
    pdl,
    prebuild,
    rewrite,
    rope_tables,
    workarounds,
)
from vendorfuse.compiler.passes.state import Declined, GraphState
from vendorfuse.compiler.report import build
from vendorfuse.compiler.report.dump import Change
from vendorfuse.compiler.report.model import Report, is_collected, merge
from vendorfuse.lowering.runtime.prebuild import Build
from vendorfuse.torch_compat.dynamo import break_after, checkpointed_region, transforms_floats, unseen_subclass


def fuse(gm: GraphModule, options: Options, change: Change | None = None, start_build: Build | None = None) -> Report:
    """Edits gm in place. A dry run does so only if there is a `change` to show the result."""
    edits = change is not None or not options.dry_run
    in_detail = change is not None or options.dry_run or is_collected()
    state = GraphState(gm, options, edits, in_detail, build=start_build)
    _run(state)
    state.report.graph_breaks = [build.graph_break(*found) for found in break_after(gm)]
    if change:
        change.finish(gm, [*state.region_decisions, *state.decisions])
    return state.report


def _run(state: GraphState) -> None:
    try:
        for run_pass in PASSES:
            run_pass(state)
    except Declined as declined:
        state.report.fallbacks.append(str(declined))
        if "view" in vars(state):  # a graph that is declined before that may be unsafe to view
            build.add_leftovers(state, is_declined=True)


def _decline_unsupported(state: GraphState) -> None:
    graph = state.gm.graph
    if transforms_floats(graph.nodes):
        raise Declined("it takes derivatives or applies a torch.func transform")
    if any(map(swaps_storage, graph.nodes)):
        raise Declined("it gives a tensor other memory, with set_ or by assigning to .data")
    if subclass := next(filter(None, map(unseen_subclass, graph.find_nodes(op="placeholder"))), None):
        raise Declined(f"one of its inputs is a {subclass.__name__}, a subclass of Tensor")


def _report_sites(state: GraphState) -> None:
    state.report.sites += map(build.site_in_detail if state.in_detail else build.site, state.decisions)
    state.report.near_misses += map(build.near_miss, state.misses)
    build.add_leftovers(state)


def _fuse_regions(state: GraphState) -> None:
    for node, autocasts in state.view.autocasts.items():
        if gm := checkpointed_region(node):
            region = GraphState(
                gm, state.options, state.edits, state.in_detail, autocasts, is_region=True, build=state.build
            )
            _run(region)
            merge(region.report, state.report)
            state.region_decisions += [*region.region_decisions, *region.decisions]


PASSES: tuple[Callable[[GraphState], None], ...] = (
    _decline_unsupported,
    workarounds.respell_misshapen_norms,
    matching.find_and_choose,
    pdl.chain_launches,
    prebuild.start_builds,
    _report_sites,
    _fuse_regions,
    mask_summaries.share_summaries,
    rewrite.insert_ops,
    counters.batch_counters,
    rope_tables.materialize_rope_tables,
)
