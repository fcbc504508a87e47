"""The pass's findings as the report's entries."""

import ast
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.report import products
from vendorfuse.compiler.report.model import GraphBreak, Leftover, NearMiss, Site, by_line, is_logged
from vendorfuse.compiler.report.products import Product, size_of
from vendorfuse.compiler.select.choose import Decision
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.op import call
from vendorfuse.lowering.runtime.recording import launches_of
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.lowering.tuning.result import Timing
from vendorfuse.torch_compat.dynamo import checkpointed_region
from vendorfuse.torch_compat.sizes import is_static
from vendorfuse.torch_compat.tensors import fake_run, storage_id, tree_map_only

_STEP = re.compile(r"""((['"])(?:\\.|(?!\2).)*\2)|\.([^.\[,]+)|\[(\d+)\]""")  # ['key'], .name or [0]
_TORCH, _OURS = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep


def site(decision: Decision) -> Site:
    match, timing = decision.match, decision.timing or Timing()
    return Site(
        patterns=match.patterns,
        kernel=None if decision.reason else match.op.kernel,
        reason=decision.reason,
        module=module(match.anchor.node),
        source=source(match.anchor.node),
        target=decision.target.name,
        shape=tuple(int(size) if is_static(size) else str(size) for size in match.result.shape),
        dtype=dtype_name(match.result.dtype),
        variant=json.loads(match.config.to_json(), object_hook=_without_class),
        us=timing.us or None,
        inductor_us=timing.baseline_us or None,
        awaits_timing=decision.awaits_timing,
    )


def _without_class(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "class"}


def site_in_detail(decision: Decision) -> Site:
    """With its launches and traffic, for which the op is run on the graph's fake tensors."""
    if decision.reason:
        return site(decision)
    match, outputs = decision.match, []

    def op(*args: Any) -> list[torch.Tensor]:
        outputs.extend(call(args, match.config, compile_tag(decision.target.name)))
        return outputs

    def leaf(value: Value) -> torch.Tensor:
        return value.tensor.detach().requires_grad_(match.trains and value.requires_grad)

    with fake_run(match.result.tensor):
        launches = launches_of(op, *tree_map_only(Value, leaf, match.args))
    written = {storage_id(tensor): tensor for tensor in outputs}.values()  # a result may be returned twice
    moved = size_of(value.tensor for value in set(match.inputs)) + size_of(written)
    return replace(site(decision), launches=tuple(launches), bytes_saved=_moved_by_eager(match) - moved)


def _moved_by_eager(match: Match) -> int:
    """Each ATen call but a view reads its operands and writes its results."""
    results = [value for value in match.interior if not value.is_view]
    calls = {id(value.args): value for value in results}.values()  # the results of one call share its arguments
    return size_of(value.tensor for value in (*results, *(read for each in calls for read in set(each.operands))))


def add_leftovers(state: GraphState, is_declined: bool = False) -> None:
    """Only if someone will read them. A declined graph's checkpointed regions get no pass of their own."""
    if not (state.in_detail or is_logged()):
        return
    found = list(_with_regions(state.view) if is_declined else products.find(state.view))
    fused = set() if is_declined else set().union(*(decision.match.interior for decision in state.lowered))
    state.report.leftovers = _leftovers(product for product in found if product.at not in fused)
    state.report._fused = _leftovers(product for product in found if product.at in fused)


def _with_regions(view: AtenView) -> Iterator[Product]:
    yield from products.find(view)
    for node, autocasts in view.autocasts.items():
        if gm := checkpointed_region(node):
            yield from _with_regions(AtenView(gm.graph, autocasts))


def _leftovers(found: Iterable[Product]) -> list[Leftover]:
    return by_line(
        Leftover(source(at.node), module(at.node), (op,), (dtype_name(dtype),), 1, moved)
        for at, op, moved, dtype in found
    )


def near_miss(miss: Miss) -> NearMiss:
    return NearMiss(miss.pattern, miss.reason, module(miss.at.node), source(miss.at.node))


def graph_break(message: str, place: str) -> GraphBreak:
    """Of Dynamo's many lines, the title and the explanation's first sentence."""
    parts = re.search(r"(.+)\n +Explanation: (.+?)(?:\. [A-Z]|\.?$)", message, re.MULTILINE)
    return GraphBreak(f"{parts[1].strip()}: {parts[2]}" if parts else message.strip().partition("\n")[0], place)


def module(node: Node) -> str:
    """Dynamo's "L['self']._modules['layers'][0].norm" as "layers.0.norm"."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()] or [""]
    # A global module that all layers call, as transformers makes of a function, says nothing of the place.
    root = paths[0].partition("]")[0]
    path = [path for path in paths if path.startswith(root) or not path.startswith("G[")][-1]
    steps = re.sub(r"^.*?\b[LG]\[.*?\]((?<='args'\])\[0\])?|\.__closure__\[\d+\]\.cell_contents", "", path)
    parts = [ast.literal_eval(key) if key else name or index for key, _, name, index in _STEP.findall(steps)]
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod"))


def source(node: Node) -> str:
    """The innermost line outside torch and `explain`."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_OURS)]
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)]
    return ":".join((outside or frames or [()])[-1])
