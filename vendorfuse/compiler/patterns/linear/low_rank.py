"""Adapted layers of many rows, or in training, as matches of the `low_rank` op."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vendorfuse.compiler.patterns.linear.adapter import NAME
from vendorfuse.compiler.patterns.linear.epilogue import LinearWithEpilogue
from vendorfuse.compiler.patterns.linear.matmul import Matmul
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.low_rank.config import MAX_LINEARS, AdaptedLinear, LowRankArgs, LowRankConfig, by_name
from vendorfuse.torch_compat.inductor import allows_tf32


def matches(layers: Sequence[LinearWithEpilogue], matmuls: Sequence[Matmul]) -> Iterator[Match]:
    """Each alone, with its epilogue, and with the others that read its input."""
    siblings: dict[Any, list[Matmul]] = defaultdict(list)
    for matmul in matmuls:
        if matmul.adapter:
            yield _match(LinearWithEpilogue(matmul, matmul.result))
            if matmul.adapter.down:
                siblings[_kind(matmul)].append(matmul)
    for first, *others in (group[:MAX_LINEARS] for group in siblings.values() if len(group) > 1):
        yield _match(LinearWithEpilogue(first, first.result), others)
    for layer in layers:
        if all(m.adapter for m in layer.matmuls) and len(set(map(_kind, layer.matmuls))) == 1:
            yield _match(layer)


def _kind(matmul: Matmul) -> tuple[Any, ...]:
    """What the linears of one op share."""
    assert matmul.adapter
    return matmul.x, matmul.dtype, matmul.adapter.up.dtype, matmul.adapter.scale, matmul.result.requires_grad


def _match(layer: LinearWithEpilogue, beside: Sequence[Matmul] = ()) -> Match:
    first, matmuls = layer.first, [*layer.matmuls, *beside]
    linears, transposed = [], []
    for i, matmul in enumerate(matmuls):
        assert matmul.adapter
        up, down, scale = matmul.adapter
        linears.append(
            AdaptedLinear(matmul.weight, matmul.bias, down and down.weight, None if down else up.x, up.weight)
        )
        transposed += [f"{name}{i}" for name, m in (("weight", matmul), ("a", down), ("b", up)) if m and m.transposed]
    config = LowRankConfig(
        dtype_name(first.dtype), dtype_name(up.dtype), scale, layer.activation, tuple(transposed),
        tf32=first.dtype == torch.float32 and allows_tf32(),
    )  # fmt: skip
    up_x = first.x if layer.up and first.x.requires_grad and first.x.dtype != first.dtype else None
    anchor, *merged = (anchor for matmul in matmuls for anchor in matmul.anchors)
    return Match(
        (*layer.patterns, NAME), config, LowRankArgs(first.x, **by_name(linears), residual=layer.residual, up_x=up_x),
        anchor, layer.result, side_results=tuple(matmul.result for matmul in beside), merged_anchors=tuple(merged),
        rounds_like_eager=False, **layer.selection,
    )  # fmt: skip
