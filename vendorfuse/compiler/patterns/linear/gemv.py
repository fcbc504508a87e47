"""Layers of a few rows, in inference, as matches of the GEMV kernel: alone, or with the norm that they read."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import subgraph, walk_back
from vendorfuse.compiler.patterns.linear import adapter
from vendorfuse.compiler.patterns.linear.epilogue import NAME, LinearWithEpilogue
from vendorfuse.compiler.patterns.linear.matmul import Adapter, Matmul, Matmuls
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.quantized import dequant
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.gemv.config import (
    ADAPTERS,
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
MIN_BARE_WEIGHTS = 2**23  # at one row. The BLAS streams those of SD3.5's modulations at 60% of an H200's bandwidth


def takes(matmul: Matmul) -> bool:
    """A dynamic row count is judged by its example. The op itself turns to the BLAS if there are more."""
    is_dense = 1 in map(hint, matmul.weight.tensor.stride())
    return matmul.rows <= MAX_ROWS and is_dense and not matmul.result.requires_grad


def _lies_by_column(matmul: Matmul) -> bool:
    outer, inner = (hint(matmul.weight.tensor.stride(dim)) for dim in ((1, 0) if matmul.transposed else (0, 1)))
    return outer == 1 and inner != 1


def takes_layer(layer: LinearWithEpilogue) -> bool:
    lie_alike = len(set(map(_lies_by_column, layer.matmuls))) == 1
    is_regular = lie_alike and _can_be_halved(layer) and _have_like_adapters(layer.matmuls)
    return all(map(takes, layer.matmuls)) and is_regular and not layer.result.requires_grad


def _have_like_adapters(matmuls: Sequence[Matmul]) -> bool:
    """Those that have any. One launch computes the first products of them all."""
    found = [matmul.adapter for matmul in matmuls if matmul.adapter]
    return len(found) <= MAX_LINEARS and len({(a.scale, a.up.dtype, hint(a.up.x.shape[-1])) for a in found}) <= 1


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
                joined = [layer for layer in group if _can_join(layer, group[0])][:MAX_LINEARS]
                while not _have_like_adapters([matmul for layer in joined for matmul in layer.matmuls]):
                    joined.pop()
                yield _match(joined, norm)
        if norm.args.residual and (branch := matmuls.behind(norm.args.x)) and takes(branch):
            branches[branch.anchor] = branch
    # Where a norm or a scale stands before the add, the linear is bare. Ours keeps the chain of dependent launches.
    bare = branches | {p.anchor: p for p in matmuls.by_result.values() if _gains_alone(p) and takes(p)}
    yield from (_match([LinearWithEpilogue(p, p.result)]) for p in bare.values())


def _gains_alone(matmul: Matmul) -> bool:
    """As an LM head with a scale before it does, such as T5's."""
    width, depth = hint(matmul.width), hint(matmul.x.shape[-1])
    is_large = width >= MIN_VOCABULARY or (matmul.rows == 1 and width * depth >= MIN_BARE_WEIGHTS)
    return is_large or bool(matmul.quantized or matmul.adapter)


def _can_join(layer: LinearWithEpilogue, lead: LinearWithEpilogue) -> bool:
    """Whether its weight lies as the first does and, like its bias, is there when the first result is needed."""
    first = layer.first
    read = first.weight, first.bias, *([first.quantized.scale, first.quantized.zero] if first.quantized else [])
    read += tuple(part.weight for part in first.adapter[:2] if isinstance(part, Matmul)) if first.adapter else ()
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
        merged_anchors=tuple(anchor for matmul in matmuls for anchor in matmul.anchors)[1:],
        input_aliases=tuple(matmul.x for matmul in matmuls[1:]),
        rounds_like_eager=all(layer.rounds_like_eager for layer in layers), **lead.selection,
    )  # fmt: skip
    if first.quantized:
        match = _with_quantized(match, {name: m.quantized for name, m in named.items() if m and m.quantized})
    if adapters := {name: m.adapter for name, m in named.items() if m and m.adapter}:
        match = _with_adapters(match, adapters)
    return _behind(norm, match, matmuls) if norm else match


def _with_quantized(match: Match, weights: dict[str, dequant.QuantizedWeight]) -> Match:
    scales = {SCALES[name]: weight.scale for name, weight in weights.items()}
    zeros = {ZEROS[name]: weight.zero for name, weight in weights.items()}
    return _with_option(match, dequant.NAME, scales | zeros, quantization=weights["weight0"].format)


def _with_adapters(match: Match, adapters: dict[str, Adapter]) -> Match:
    assert isinstance(match.config, GemvConfig)
    parts = {own: part for name, a in adapters.items() for own, part in zip(ADAPTERS[name], (a.down, a.up)) if part}
    transposed = *match.config.transposed, *(name for name, part in parts.items() if part.transposed)
    up, _, scale = next(iter(adapters.values()))
    weights = {name: part.weight for name, part in parts.items()}
    options = {"transposed": transposed, "adapter_scale": scale, "adapter_dtype": dtype_name(up.dtype)}
    return _with_option(match, adapter.NAME, weights, **options)


def _with_option(match: Match, name: str, args: dict[str, Any], **options: Any) -> Match:
    """One that the BLAS could not take over, so a dynamic row count must stay small."""
    assert isinstance(match.config, GemvConfig)
    is_few = math.prod(match.args.x.shape[:-1]) <= match.config.max_rows
    return dataclasses.replace(
        match, patterns=(*match.patterns, name), args=match.args._replace(**args),
        config=dataclasses.replace(match.config, **options), rounds_like_eager=False,
        conditions=() if statically_known_true(is_few) else (is_few,), loses_to_user_fusion=False,
    )  # fmt: skip


def _behind(norm: NormMatch, match: Match, matmuls: Sequence[Matmul]) -> Match:
    """The match with the norm as its prologue. The norm's result is stored only if something else reads it."""
    assert isinstance(match.config, GemvConfig) and isinstance(match.args, GemvArgs)
    reshapes = set().union(*(subgraph([norm.result], matmul.x) for matmul in matmuls))
    keep_normed = not all((match.interior | reshapes).issuperset(value.users) for value in (norm.result, *reshapes))
    own = norm.args
    return dataclasses.replace(match, input_aliases=()).including(  # those of its input are now inside it
        norm, patterns=(*norm.patterns, NAME, *match.patterns[1:]), anchor=norm.anchor,
        config=dataclasses.replace(match.config, norm=norm.config_with(order=None), keep_normed=keep_normed),
        args=match.args._replace(
            x=own.x, residual=own.residual, norm_weight=own.weight, norm_bias=own.bias, branch_weight=own.branch_weight,
            eps=own.eps,
        ),
        side_results=(*match.side_results, *([norm.result] if keep_normed else []), *norm.side_results),
        merged_anchors=(*norm.merged_anchors, match.anchor, *match.merged_anchors),
    )  # fmt: skip
