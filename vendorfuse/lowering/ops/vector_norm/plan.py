"""Allocate a vector norm's results and launch its kernels, over the trailing dims. Needs Triton."""

import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.rounding import pack_roundings
from vendorfuse.kernels.vector_norm import POINTS, vector_norm_backward, vector_norm_forward
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.hosting import kernel_op, launch_tiles, target_for
from vendorfuse.lowering.layout import cdiv, dim_order, unpermuted
from vendorfuse.lowering.targets.plans import Tile
from vendorfuse.lowering.vector_norm import fallback
from vendorfuse.lowering.vector_norm.axes import Axes, as_matrix
from vendorfuse.lowering.vector_norm.definition import VectorNorm
from vendorfuse.torch_compat import Size


def _order(p: float) -> dict[str, Any]:
    """Inductor writes constants into source code, where `inf` is no literal."""
    return {"P": 1.0, "EXTREME": 1 if p > 0 else -1} if math.isinf(p) else {"P": p, "EXTREME": 0}


def _described(x: Tensor, kept: int) -> tuple[Tensor, Axes]:
    """Copies only if it must."""
    axes = Axes.of(x, kept=kept)
    return (x, axes) if axes else _described(as_matrix(x, kept), kept=1)


@kernel_op("vector_norm_forward", fallback.forward)
def forward(x: Tensor, training: bool, encoded: str, build: str) -> list[Tensor]:
    """The norm and, if training, its fp32 total and for an infinite order the count of ties. Contiguous."""
    variant = VectorNorm.decode(encoded)
    kept = x.dim() - len(variant.dims)
    y = x.new_empty(x.shape[:kept], dtype=named_dtype(variant.dtype, x.dtype))
    x, axes = _described(x, kept)
    plan = target_for(build, x).reduction(axes.problem(x), axes.by_columns)
    counts_ties = training and math.isinf(variant.p)

    def statistics(*shape: Size, wanted: bool) -> list[Any]:
        return [x.new_empty(shape, dtype=torch.float32) if flag else None for flag in (wanted, counts_ties)]

    def reduce(source: Tensor, others: list[Any], axes: Axes, tile: Tile, unroll: int, splits: int) -> None:
        launch_tiles(
            vector_norm_forward, cdiv(axes.rows.count, tile.rows) * splits, tile,
            source, *others, axes.rows.count, axes.cols.count, splits, *axes.rows.addressing, *axes.cols.addressing,
            ROUNDS=pack_roundings(POINTS, variant.roundings), OF_TOTALS=source is not x, UNROLL=unroll,
            EVICT=tile.evict, writes=others[1:], **_order(variant.p), **axes.aligns,
        )  # fmt: skip

    results = [y, *statistics(*y.shape, wanted=training)]
    if plan.splits == 1:
        reduce(x, [None, *results], axes, plan.tile, plan.unroll, 1)
    else:
        totals, ties = statistics(plan.splits, axes.rows.count, wanted=True)
        reduce(x, [None, None, totals, ties], axes, plan.tile, plan.unroll, plan.splits)
        reduce(totals, [ties, *results], _described(totals.t(), kept=1)[1], plan.finish, 1, 1)
    return [result for result in results if result is not None]


@kernel_op("vector_norm_backward", fallback.backward)
def backward(x: Tensor, dy: Tensor, statistics: list[Tensor], encoded: str, build: str) -> Tensor:
    """The gradient of x: dense, and in x's dim order unless x needs a copy."""
    variant = VectorNorm.decode(encoded)
    order = dim_order(x)
    dense = x.new_empty([x.shape[dim] for dim in order])
    dx = unpermuted(dense, order)
    axes = Axes.of(x, dx, kept=dy.dim())
    if axes is None:
        return backward(as_matrix(x, dy.dim()), dy.flatten(), statistics, encoded, build).view(x.shape)

    tile = target_for(build, x).reduction_backward(axes.problem(x), axes.by_columns)
    launch_tiles(
        vector_norm_backward, cdiv(axes.rows.count, tile.rows) * cdiv(axes.cols.count, tile.block), tile,
        x, dy.contiguous(), *[*statistics, None][:2], dense,
        axes.rows.count, axes.cols.count, *axes.rows.addressing, *axes.cols.addressing, writes=[dense],
        BY_HAND=variant.by_hand, BY_COLUMNS=axes.by_columns, EVICT=tile.evict, **_order(variant.p), **axes.aligns,
    )  # fmt: skip
    return dx
