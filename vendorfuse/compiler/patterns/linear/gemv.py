"""Layers of a few rows, in inference, as matches of the GEMV kernel: alone, or with the norm that they read."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import subgraph, walk_back
from vendorfuse.compiler.patterns.linear import dequant
from vendorfuse.compiler.patterns.linear.epilogue import NAME, LinearWithEpilogue
from vendorfuse.compiler.patterns.linear.matmul import Matmul, Matmuls
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.gemv.config import (
    FEW_ROWS,
    MAX_LINEARS,
    MAX_ROWS,
    SCALES,
    ZEROS,
    GemvArgs,
    GemvConfig,
    row_class,
)
from vendorfuse.torch_compat.inductor import allows_tf32
from vendorfuse.torch_compat.sizes import hint, statically_known_true

MIN_VOCABULARY = 16384


def takes(matmul: Matmul) -> bool:
    """A dynamic row count is judged by its example. The op itself turns to the BLAS if there are more."""
    is_dense = 1 in map(hint, matmul.weight.tensor.stride())
    return matmul.rows <= MAX_ROWS and is_dense and not matmul.result.requires_grad


def _lies_by_column(matmul: Matmul) -> bool:
    outer, inner = (hint(matmul.weight.tensor.stride(dim)) for dim in ((1, 0) if matmul.transposed else (0, 1)))
    return outer == 1 and inner != 1


def takes_layer(layer: LinearWithEpilogue) -> bool:
    lie_alike = len(set(map(_lies_by_column, layer.matmuls))) == 1
    return all(map(takes, layer.matmuls)) and lie_alike and _can_be_halved(layer) and not layer.result.requires_grad


def _can_be_halved(layer: LinearWithEpilogue) -> bool:
    """Whether each half of a weight that holds both the gate and `up` has one run of scales."""
    if layer.gate_half is None or not (quantized := layer.first.quantized):
        return True
    rows = quantized.format.block_rows
    return not rows or (layer.first.width % (2 * rows) == 0 and not quantized.format.blocks_by_column)


def matches(layers: Sequence[LinearWithEpilogue], matmuls: Matmuls, norms: Sequence[NormMatch]) -> Iterator[Match]:
    yield from (_match([layer]) for layer in layers)

    users: dict[Value, list[Matmul]] = defaultdict(list)
    for matmul in filter(takes, matmuls.by_result.values()):
        for step in walk_back(matmul.x, lambda v: v.is_reshape):
            users[step].append(matmul)
    activated: dict[Value, list[LinearWithEpilogue]] = defaultdict(list)
    for layer in layers:
        if layer.activation:
            activated[layer.first.anchor].append(layer)
    branches = {}
    for norm in filter(_fits_prologue, norms):
        own = [
            p
            for p in users[norm.result]
            if statically_known_true(p.x.shape[-1] == norm.span) and p.is_beside(users[norm.result][0])
        ]
        for lead in (*(layer for matmul in own for layer in activated[matmul.anchor]), None):
            plain = [LinearWithEpilogue(p, p.result) for p in own if not lead or p not in lead.matmuls]
            if group := [lead, *plain] if lead else plain:
                yield _match([layer for layer in group if _can_join(layer, group[0])][:MAX_LINEARS], norm)
        if norm.args.residual and (branch := matmuls.behind(norm.args.x)) and takes(branch):
            branches[branch.anchor] = branch
    # Where a norm or a scale stands before the add, the linear is bare. Ours keeps the chain of dependent launches.
    # So is an LM head with a scale before it, as T5's. A quantized weight gains by itself.
    alone = (p for p in matmuls.by_result.values() if hint(p.width) >= MIN_VOCABULARY or p.quantized)
    bare = branches | {p.anchor: p for p in alone if takes(p)}
    yield from (_match([LinearWithEpilogue(p, p.result)]) for p in bare.values())


def _can_join(layer: LinearWithEpilogue, lead: LinearWithEpilogue) -> bool:
    """Whether its weight lies as the first does and, like its bias, is there when the first result is needed."""
    first = layer.first
    read = first.weight, first.bias, *([first.quantized.scale, first.quantized.zero] if first.quantized else [])
    return _lies_by_column(first) == _lies_by_column(lead.first) and all(
        value.available_after <= lead.result.available_after for value in read if value
    )


def _fits_prologue(norm: NormMatch) -> bool:
    config, args = norm.config, norm.args
    return (
        (config.dims, config.groups, config.divisor) == (1, 1, "rms")
        and not (config.axes or config.gate or config.quant or config.modulation or config.scale_dtype)
        and all(view.is_reshape for view in norm.views)
        and (not args.residual or same_shape(args.x.shape, args.residual.shape))
        and not any(value.requires_grad for value in norm.results)
    )


def _match(layers: Sequence[LinearWithEpilogue], norm: NormMatch | None = None) -> Match:
    lead, first = layers[0], layers[0].first
    matmuls = [matmul for layer in layers for matmul in layer.matmuls]
    args = GemvArgs(
        first.x, up=lead.up and lead.up.weight, up_bias=lead.up and lead.up.bias, addend=lead.residual,
        **{f"weight{i}": layer.first.weight for i, layer in enumerate(layers)},
        **{f"bias{i}": layer.first.bias for i, layer in enumerate(layers)},
    )  # fmt: skip
    named = {**{f"weight{i}": layer.first for i, layer in enumerate(layers)}, "up": lead.up}
    config = GemvConfig(
        dtype_name(first.dtype), activation=lead.activation, gate_half=lead.gate_half,
        transposed=tuple(name for name, matmul in named.items() if matmul and matmul.transposed),
        tf32=first.dtype == torch.float32 and allows_tf32(), max_rows=max(row_class(first.rows), FEW_ROWS),
    )  # fmt: skip
    match = Match(
        lead.patterns, config, args, first.anchor, lead.result,
        side_results=tuple(layer.result for layer in layers[1:]),
        merged_anchors=tuple(matmul.anchor for matmul in matmuls[1:]),
        input_aliases=tuple(matmul.x for matmul in matmuls[1:]),
        rounds_like_eager=all(layer.rounds_like_eager for layer in layers), **lead.selection,
    )  # fmt: skip
    if first.quantized:
        match = _with_quantized(match, {name: m.quantized for name, m in named.items() if m and m.quantized})
    return _behind(norm, match, matmuls) if norm else match


def _with_quantized(match: Match, weights: dict[str, dequant.QuantizedWeight]) -> Match:
    """At more rows Inductor's own code is better, so a dynamic count must stay small."""
    assert isinstance(match.config, GemvConfig)
    scales = {SCALES[name]: weight.scale for name, weight in weights.items()}
    zeros = {ZEROS[name]: weight.zero for name, weight in weights.items()}
    is_few = math.prod(match.args.x.shape[:-1]) <= match.config.max_rows
    return dataclasses.replace(
        match, patterns=(*match.patterns, dequant.NAME), args=match.args._replace(**scales, **zeros),
        config=dataclasses.replace(match.config, quantization=weights["weight0"].format), rounds_like_eager=False,
        conditions=() if statically_known_true(is_few) else (is_few,), loses_to_user_fusion=False,
    )  # fmt: skip


def _behind(norm: NormMatch, match: Match, matmuls: Sequence[Matmul]) -> Match:
    """The match with the norm as its prologue. The norm's result is stored only if something else reads it."""
    assert isinstance(match.config, GemvConfig) and isinstance(match.args, GemvArgs)
    inside = match.interior.union(*(subgraph([norm.result], matmul.x) for matmul in matmuls))
    keep_normed = not inside.issuperset(norm.result.users)
    own = norm.args
    return dataclasses.replace(
        match, patterns=(*norm.patterns, NAME, *match.patterns[1:]), anchor=norm.anchor,
        config=dataclasses.replace(match.config, norm=norm.config_with(order=None), keep_normed=keep_normed),
        args=match.args._replace(
            x=own.x, residual=own.residual, norm_weight=own.weight, norm_bias=own.bias, branch_weight=own.branch_weight,
            eps=own.eps,
        ),
        side_results=(*match.side_results, *([norm.result] if keep_normed else []), *norm.side_results),
        merged_anchors=(*norm.merged_anchors, match.anchor, *match.merged_anchors), input_aliases=norm.input_aliases,
        rounds_like_eager=match.rounds_like_eager and norm.rounds_like_eager, assumed_sizes=norm.assumed_sizes,
    )  # fmt: skip
