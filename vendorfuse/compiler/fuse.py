"""The pass: find, decide, rewrite and report, for a graph and its checkpointed regions."""

import os
import re

import torch
from torch.fx import GraphModule, Node

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import patterns, repairs, rewrite, selection
from vendorfuse.compiler.aten_view import AtenView, Autocasts
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.report import NearMiss, Report, Site, merge
from vendorfuse.lowering.fused_op import dtype_name

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


def fuse(gm: GraphModule, options: Options, autocasts: Autocasts = ()) -> Report:
    """Edits gm in place, unless this is a dry run."""
    if any(map(compat.differentiates_inside, gm.graph.nodes)):
        return Report(fallbacks=["it takes derivatives or applies a torch.func transform"])
    view = AtenView(gm.graph, autocasts)
    if norms := repairs.misshapen_norms(view):
        if not options.dry_run:
            repairs.respell(gm.graph, norms)
            gm.recompile()
        return Report(fallbacks=["torch traced a norm over an axis of length one to the wrong shape"])
    found = list(patterns.find(view, options.disable))
    decisions = selection.decide(view, [place for place in found if isinstance(place, list)], options)

    report = Report(sites=list(map(_site, decisions)))
    for miss in found:
        if isinstance(miss, Miss):
            report.near_misses.append(NearMiss(miss.pattern, miss.reason, _module(miss.at.node), _source(miss.at.node)))
    for node, open_autocasts in view.autocasts.items():
        if region := compat.checkpointed_region(node):
            merge(fuse(region, options, open_autocasts), report)

    lowered = [decision for decision in decisions if decision.reason is None]
    if lowered and not options.dry_run:
        rewrite.apply(gm.graph, view, lowered)
        gm.recompile()
    return report


def _site(decision: selection.Decision) -> Site:
    match = decision.match
    return Site(
        patterns=match.patterns,
        kernel=None if decision.reason else match.variant.kernel,
        reason=decision.reason,
        module=_module(match.anchor.node),
        source=_source(match.anchor.node),
        target=decision.target.name,
        shape=tuple(int(size) if compat.is_static(size) else str(size) for size in match.result.shape),
        dtype=dtype_name(match.result.dtype),
    )


def _module(node: Node) -> str:
    """Dynamo's "L['self']._modules['layers'][0].norm" as "layers.0.norm"."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", None)}).values()))
    parts = re.findall(r"\w+", re.sub(r"^.*?\b[LG]\[.*?\]|\.__closure__\[\d+\]\.cell_contents", "", path))
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod"))


def _source(node: Node) -> str:
    """The innermost line outside torch and `explain`."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    return ":".join((outside or frames or [()])[-1])
