"""The kernel ops of a vector norm, over the trailing dims."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Activation, Float
from vendorfuse.lowering.config import named_dtype, rounded
from vendorfuse.lowering.layout import cdiv, dim_order, padded, permuted
from vendorfuse.lowering.ops.vector_norm.axes import Axes, copied_to_matrix
from vendorfuse.lowering.ops.vector_norm.config import VectorNormArgs, VectorNormConfig, norm, norm_gradient
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Tile


class BackwardArgs(NamedTuple):
    x: Activation
    dy: Float
    total: Float
    ties: Float = None


def _order(p: float) -> dict[str, Any]:
    """Inductor writes constants into source code, where `inf` is no literal."""
    return {"P": 1.0, "EXTREME": 1 if p > 0 else -1} if math.isinf(p) else {"P": p, "EXTREME": 0}


def _described(x: Tensor, kept: int) -> tuple[Tensor, Axes]:
    """Copies only if it must."""
    axes = Axes.of(x, kept=kept)
    return (x, axes) if axes else _described(copied_to_matrix(x, kept), kept=1)


def _allocate(args: VectorNormArgs, config: VectorNormConfig) -> list[Tensor]:
    dtypes = [named_dtype(config.dtype, args.x.dtype)]
    if config.save_statistics:
        dtypes += [torch.float32] * (2 if math.isinf(config.p) else 1)
    return [args.x.new_empty(args.x.shape[: -len(config.dims)], dtype=dtype) for dtype in dtypes]


def _forward_reference(args: VectorNormArgs, config: VectorNormConfig) -> list[Tensor]:
    y, magnitude = norm(args.x, config), args.x.float().abs()
    if not config.save_statistics:
        return [y]
    if math.isinf(config.p):
        total = (magnitude.amax if config.p > 0 else magnitude.amin)(config.dims, True)
        return [y, total.squeeze(config.dims), (magnitude == total).sum(config.dims)]
    terms = rounded(config.roundings, "term", magnitude**config.p)
    return [y, rounded(config.roundings, "sum", terms.sum(config.dims))]


def _forward_plan(args: VectorNormArgs, config: VectorNormConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.vector_norm import POINTS, vector_norm_forward

    x, axes = _described(args.x, kept=results[0].dim())
    settings, outputs = target.reduction(axes.problem(x), axes.by_columns), padded(results, 3)

    def reduction(source: Tensor, others: list[Any], axes: Axes, tile: Tile, unroll: int, splits: int) -> Launch:
        return launch_tiles(
            vector_norm_forward, cdiv(axes.rows.count, tile.rows) * splits, tile,
            source, *others, axes.rows.count, axes.cols.count, splits, *axes.rows.addressing, *axes.cols.addressing,
            ROUNDS=pack_roundings(POINTS, config.roundings), OF_TOTALS=source is not x, UNROLL=unroll,
            EVICT=tile.evict, writes=others[1:], **_order(config.p), **axes.aligns,
        )  # fmt: skip

    if settings.splits == 1:
        return [reduction(x, [None, *outputs], axes, settings.tile, settings.unroll, splits=1)]
    totals = x.new_empty((settings.splits, axes.rows.count), dtype=torch.float32)
    ties = None if outputs[2] is None else torch.empty_like(totals)
    return [
        reduction(x, [None, None, totals, ties], axes, settings.tile, settings.unroll, settings.splits),
        reduction(totals, [ties, *outputs], _described(totals.t(), kept=1)[1], settings.finish, unroll=1, splits=1),
    ]


def _backward_plan(args: BackwardArgs, config: VectorNormConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.vector_norm import vector_norm_backward

    axes = Axes.with_gradient(args.x, kept=args.dy.dim())
    assert axes
    tile = target.reduction_backward(axes.problem(args.x), axes.by_columns)
    return [
        launch_tiles(
            vector_norm_backward, cdiv(axes.rows.count, tile.rows) * cdiv(axes.cols.count, tile.block), tile,
            args.x, args.dy.contiguous(), args.total, args.ties, *results,
            axes.rows.count, axes.cols.count, *axes.rows.addressing, *axes.cols.addressing, writes=results,
            BY_HAND=config.by_hand, BY_COLUMNS=axes.by_columns, EVICT=tile.evict, **_order(config.p), **axes.aligns,
        )
    ]  # fmt: skip


FORWARD = KernelOp(
    name="vector_norm_forward",
    args=VectorNormArgs,
    allocate=_allocate,
    plan=_forward_plan,
    reference=_forward_reference,
)
# Its result is the gradient of x, permuted into x's dim order.
BACKWARD = KernelOp(
    name="vector_norm_backward",
    args=BackwardArgs,
    allocate=lambda args, config: [args.x.new_empty([args.x.shape[dim] for dim in dim_order(args.x)])],
    plan=_backward_plan,
    reference=lambda args, config: [permuted(norm_gradient(args.x, config, args.dy), dim_order(args.x))],
)
