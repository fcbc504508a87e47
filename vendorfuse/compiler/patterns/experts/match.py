"""The weighted sum of each token's experts, and the match that ends in it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from vendorfuse.compiler.ir.trees import leaves
from vendorfuse.compiler.ir.value import Value, count, is_sum, same_shape, sizes
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.ir.walk import narrowed, subgraph, walk_back, walk_forward
from vendorfuse.compiler.patterns.experts import grouped, hidden, projection, router
from vendorfuse.compiler.patterns.experts.hidden import Projections
from vendorfuse.compiler.patterns.experts.projection import Projection
from vendorfuse.compiler.patterns.experts.strides import Factor, before_reshapes, coalesced, equals, factors
from vendorfuse.compiler.patterns.experts.weights import gather
from vendorfuse.compiler.patterns.match import Match, Miss, Priority
from vendorfuse.compiler.patterns.norm.residual import NAME as ADD
from vendorfuse.compiler.patterns.quantized import dequant
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.experts.config import ExpertsArgs, ExpertsConfig, Gating
from vendorfuse.torch_compat.sizes import is_static

NAME = "experts"


def find(view: AtenView, others: Sequence[Match]) -> Iterator[Match | Miss]:
    if not any(map(gather, view.values)):
        return
    products = [value for value in view.values if value.op in ("bmm", "sum", "_grouped_mm")]
    read = [projection.read(view, product) or grouped.read(product) for product in products]
    yield from (miss for miss in read if isinstance(miss, Miss))
    whole = (projection.with_scale_and_bias(found) for found in read if isinstance(found, Projection))
    projections = {found.result: found for found in whole}
    left = {found.indices: found for found in projections.values()}  # the last of each block
    # With one expert for each token, `einsum` only multiplies.
    unsummed = (v for v in view.values if v.op == "mul" and v.node.target is torch.einsum)
    for total in (*products, *unsummed) if projections else ():
        # The rows may be weighted while they are still sorted.
        restored = grouped.restored(before_reshapes(total.operands[0])) if total.op == "sum" else None
        weighted, late_order = restored or (None, None)
        sides = factors(total, weighted)
        for terms, weights in zip(sides, sides[::-1]):
            if (found := _down(terms, projections)) and not (late_order and found[1]):
                down, order, top_k = found
                if late_order:
                    order, weights = late_order, grouped.before_sort(weights, late_order)
                left.pop(down.indices, None)
                match = _match(total, weights, down, order, top_k, projections)
                yield from [Miss(NAME, match, total)] if isinstance(match, str) else _extended(match)
    for last in left.values():
        yield Miss(NAME, "no weighted sum over each token's experts reads its last product", last.anchor)


def _down(terms: Sequence[Factor], projections: Projections) -> tuple[Projection, Value | None, int] | None:
    """The projection whose rows are summed, the permutation that had sorted them, and how many each token has."""
    for factor in terms:
        rows, order = grouped.restored(factor.source) or (factor.source, None)
        if down := next(filter(None, map(projections.get, equals(rows))), None):
            top_k = factor.summed[0][0] if factor.summed else 1
            kept = coalesced((down.pairs // top_k, top_k * down.width), (down.width, 1))
            if (factor.kept, factor.summed) == (kept, coalesced((top_k, down.width))) and not down.pairs % top_k:
                return down, order, top_k
    return None


def _match(
    total: Value, weights: Sequence[Factor], down: Projection, order: Value | None, top_k: int, known: Projections
) -> Match | str:
    """With the indices and their weights as the graph computes them. Or why there is none."""
    tokens, experts = down.pairs // top_k, sizes(down.weight)[0]
    wanted = coalesced((tokens, top_k), (down.width, 0)), coalesced((top_k, 1))
    routing = _named([w.source for w in weights if w[1:] == wanted and count(w.source) == down.pairs])
    steps = walk_forward(total, lambda v: v.is_reshape or bool(v.permutation))
    result = _named([step for step in steps if total in equals(step)])
    if not (routing and result):
        return "its sum does not have one weight for each of a token's experts"
    if not (first := next(filter(None, (hidden.read(rows, known) for rows in down.inputs(1)[:1])), None)):
        return "no activation or gate that the kernel has stands between its products"
    named = {name: p for name, p in {"gate": first.gate, "up": first.up, "down": down}.items() if p}
    indices = grouped.unsorted_indices(down, order) if order else down.indices
    if not indices or any((p.indices, sizes(p.weight)[0]) != (down.indices, experts) for p in named.values()):
        return "its products do not all choose their experts by the same indices"
    read = [grouped.tokens(p, order, top_k) if order else p.inputs(top_k) for p in (first.gate, first.up or first.gate)]
    if not (x := _named([v for v in read[0] if v in read[1] and sizes(v)[-1:] == (first.gate.depth,)])):
        return "a token's experts do not all read the same row"
    if first.up and len({p.quantized and p.quantized.kind for p in (first.gate, first.up)}) > 1:
        return "its gate and its up projection are not quantized alike"
    match = _described(named, first.gating, x, indices, routing, narrowed(result))
    return _why_not(match, named) or _with_router(match, experts, top_k)


def _described(
    named: dict[str, Projection], gating: Gating, x: Value, indices: Value, routing: Value, result: Value
) -> Match:
    quantized, down = {name: p.quantized for name, p in named.items() if p.quantized}, named["down"]
    dtype = down.anchor.dtype
    formats = {name: weight.format for name, weight in quantized.items()}
    args = ExpertsArgs(
        x, **{name: p.weight for name, p in named.items()}, **{f"{name}_bias": p.bias for name, p in named.items()},
        **{f"{name}_scale": w.scale for name, w in quantized.items()},
        **{f"{name}_zero": w.zero for name, w in quantized.items()}, indices=indices, routing=routing,
    )  # fmt: skip
    config = ExpertsConfig(
        gating, dtype_name(dtype), dtype_name(result.dtype),
        transposed=tuple(name for name, p in named.items() if p.transposed), grouped=down.anchor.op == "_grouped_mm",
        quantization=formats.get("gate"), down_quantization=formats.get("down"),
    )  # fmt: skip
    anchor, *merged = (p.anchor for p in named.values())
    return Match(
        (NAME, dequant.NAME) if quantized else (NAME,), config, args, anchor, result, merged_anchors=tuple(merged),
        rounds_like_eager=dtype == torch.float32 and not quantized,
        priority=Priority.JOINED, loses_to_user_fusion=False,
    )  # fmt: skip


def _why_not(match: Match, named: dict[str, Projection]) -> str | None:
    dtype = named["down"].anchor.dtype
    if not _is_static(match):
        return "its sizes are dynamic, and its kernels can be timed for only one number of tokens"
    dtypes = {value.dtype for value in match.own_values - {match.result}} - {dtype, torch.float32}
    if dtypes or any(p.anchor.dtype != dtype for p in named.values()):
        return "its steps do not all compute in one dtype"
    return None if match.is_closed else "a value inside it has another reader"


def _is_static(match: Match) -> bool:
    numbers = [size for value in match.inputs for size in value.shape]
    numbers += [leaf for value in match.interior for leaf in leaves(value.args) if isinstance(leaf, torch.SymInt)]
    return all(map(is_static, numbers))


def _named(values: Sequence[Value]) -> Value | None:
    return next((value for value in values if value.fx_nodes), None)


def _with_router(match: Match, experts: int, top_k: int) -> Match:
    """If it is known, and nothing else needs what it computes."""
    assert isinstance(match.config, ExpertsConfig)
    found = router.read(match.args.indices, match.args.routing, experts, top_k)
    if not found or not found.logits.fx_nodes:
        return match
    args = match.args._replace(indices=None, routing=None, logits=found.logits)
    routed = replace(match, args=args, config=replace(match.config, router=found.router))
    steps = subgraph([found.logits], match.args.indices) | subgraph([found.logits], match.args.routing)
    is_own = all(routed.interior.issuperset(step.users) and not step.overwrites_visible for step in steps)
    keeps_bits = match.rounds_like_eager and all(step.dtype.itemsize > 2 for step in steps)
    return replace(routed, rounds_like_eager=keeps_bits) if is_own and _is_static(routed) else match


def _extended(match: Match) -> Iterator[Match]:
    """Also with the add of a residual or a shared expert, unless that comes from a linear, which can take it too."""
    yield match
    y = walk_forward(match.result, lambda v: v.is_reshape)[-1]
    if len(y.users) != 1 or not is_sum(total := y.users[0]) or not total.fx_nodes:
        return
    addend = next((term for term in total.operands if term is not y), None)
    if addend and same_shape(addend.shape, y.shape) and addend.tensor.device == y.tensor.device:
        source = walk_back(addend, lambda v: v.is_reshape)[-1]
        if source.op not in ("mm", "addmm") or len(source.users) > 1:
            args = match.args._replace(addend=addend)
            added = replace(match, patterns=(*match.patterns, ADD), args=args, result=total)
            yield replace(added, priority=Priority.WITH_ADD, adds_residual=True)
