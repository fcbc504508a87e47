"""Layers of a few rows, in inference, as matches of the GEMV kernel: alone, or with the norm that they read."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import subgraph, walk_back
from vendorfuse.compiler.patterns.linear.epilogue import NAME, LinearWithEpilogue
from vendorfuse.compiler.patterns.linear.matmul import Matmul, Matmuls
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.gemv.config import MAX_LINEARS, MAX_ROWS, GemvArgs, GemvConfig
from vendorfuse.torch_compat.inductor import allows_tf32
from vendorfuse.torch_compat.sizes import hint, statically_known_true


def takes(matmul: Matmul) -> bool:
    """A dynamic row count is judged by its example. The op itself turns to the BLAS if there are more."""
    is_along_rows = not matmul.transposed and hint(matmul.weight.tensor.stride(1)) == 1
    return matmul.rows <= MAX_ROWS and is_along_rows and not matmul.result.requires_grad


def takes_layer(layer: LinearWithEpilogue) -> bool:
    return all(map(takes, layer.matmuls)) and not layer.result.requires_grad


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
                yield _match([layer for layer in group if _is_ready(layer, group[0])][:MAX_LINEARS], norm)
        if norm.args.residual and (branch := matmuls.behind(norm.args.x)) and takes(branch):
            branches[branch.anchor] = branch
    # Where a norm or a scale stands before the add, the linear is bare. Ours keeps the chain of dependent launches.
    yield from (_match([LinearWithEpilogue(branch, branch.result)]) for branch in branches.values())


def _is_ready(layer: LinearWithEpilogue, lead: LinearWithEpilogue) -> bool:
    """Whether its weight and bias are there by the time that the first result is needed."""
    return all(
        value.available_after <= lead.result.available_after
        for value in (layer.first.weight, layer.first.bias)
        if value
    )


def _fits_prologue(norm: NormMatch) -> bool:
    config, args = norm.config, norm.args
    return (
        (config.dims, config.groups, config.divisor) == (1, 1, "rms")
        and not (config.axes or config.gate or config.quant or config.scale_dtype)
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
    config = GemvConfig(
        dtype_name(first.dtype), activation=lead.activation, gate_half=lead.gate_half,
        tf32=first.dtype == torch.float32 and allows_tf32(),
    )  # fmt: skip
    match = Match(
        lead.patterns, config, args, first.anchor, lead.result,
        side_results=tuple(layer.result for layer in layers[1:]),
        merged_anchors=tuple(matmul.anchor for matmul in matmuls[1:]),
        input_aliases=tuple(matmul.x for matmul in matmuls[1:]),
        rounds_like_eager=all(layer.rounds_like_eager for layer in layers), **lead.selection,
    )  # fmt: skip
    return _behind(norm, match, matmuls) if norm else match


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
