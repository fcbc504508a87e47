"""The pass: find, decide, rewrite and report, for a graph and its checkpointed regions."""

from torch.fx import GraphModule

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import describe, patterns, repairs, rewrite, selection, shared_casts, sines
from vendorfuse.compiler.aten_view import AtenView, Autocasts
from vendorfuse.compiler.dump import Change
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.report import Report, is_collected, merge
from vendorfuse.lowering.fused_op import build_tag


def fuse(gm: GraphModule, options: Options, change: Change | None = None) -> Report:
    """Edits gm in place. A dry run does so only if there is a `change` to show the result."""
    report = _fuse(gm, options, change, (), is_region=False)
    report.graph_breaks = [describe.graph_break(*found) for found in compat.break_after(gm)]
    if change:
        change.finish(gm)
    return report


def _fuse(gm: GraphModule, options: Options, change: Change | None, autocasts: Autocasts, is_region: bool) -> Report:
    if compat.transforms_floats(gm.graph.nodes):
        return Report(fallbacks=["it takes derivatives or applies a torch.func transform"])
    for subclass in filter(None, map(compat.unseen_subclass, gm.graph.find_nodes(op="placeholder"))):
        return Report(fallbacks=[f"one of its inputs is a {subclass.__name__}, a subclass of Tensor"])
    view = AtenView(gm.graph, autocasts, is_region)
    edits = change or not options.dry_run
    if norms := repairs.misshapen_norms(view):
        if edits:
            repairs.respell(gm.graph, norms)
            gm.recompile()
        return Report(fallbacks=["torch traced a norm over an axis of length one to the wrong shape"])
    is_watched = bool(change) or options.dry_run or is_collected()
    decisions, misses = _find_and_decide(view, options)

    site = describe.site_in_detail if is_watched else describe.site
    report = Report(list(map(site, decisions)), list(map(describe.near_miss, misses)))
    for node, open_autocasts in view.autocasts.items():
        if region := compat.checkpointed_region(node):
            merge(_fuse(region, options, change, open_autocasts, is_region=True), report)

    if change:
        change.decisions += decisions
    lowered = [decision for decision in decisions if decision.reason is None]
    # A graph in which nothing is lowered, not even in its regions, stays exactly Inductor's.
    target = next((site.target for site in report.sites if site.kernel), None)
    if target is None:
        return report
    tables = [] if patterns.rope.NAME in options.disable else sines.worth_storing(view, [d.match for d in lowered])
    report.stored_tables += [describe.source(table.node) for table in tables]
    if edits:
        rewrite.apply(gm.graph, view, lowered)
        for table in tables:
            sines.store(gm.graph, table, build_tag(target))
        gm.recompile()
    return report


def _find_and_decide(view: AtenView, options: Options) -> tuple[list[selection.Decision], list[Miss]]:
    """Which casts are shared depends on the matches that are taken, so a graph with any is searched again."""
    while True:
        found = list(patterns.find(view, options.disable))
        decisions = selection.decide(view, [place for place in found if isinstance(place, list)], options)
        shared = [cast for decision in decisions if not decision.reason for cast in shared_casts.inside(decision.match)]
        if not shared:
            return decisions, [miss for miss in found if isinstance(miss, Miss)]
        for cast in shared:
            cast.is_boundary = True
