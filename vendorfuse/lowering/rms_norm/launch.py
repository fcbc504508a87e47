"""Allocate RMSNorm's results, which are contiguous, and launch its kernels. Needs Triton."""

import torch
from torch import Tensor

from vendorfuse.kernels.rms_norm_backward import rms_norm_backward, rms_norm_dots, sum_rows
from vendorfuse.kernels.rms_norm_forward import POINTS, rms_norm_forward
from vendorfuse.kernels.rounding import pack_roundings
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.hosting import kernel_op, launch, target_for
from vendorfuse.lowering.layout import as_rows_or_copy, cdiv
from vendorfuse.lowering.rms_norm.definition import MAX_READERS, RMSNorm
from vendorfuse.lowering.targets.base import Problem, Target


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@kernel_op("rms_norm_forward")
def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, training: bool, encoded: str, build: str
) -> list[Tensor]:
    """y, then the sum if the variant stores it, then each row's scale if training."""
    variant = RMSNorm.decode(encoded)
    rows = as_rows_or_copy(x) if residual is None else as_rows_or_copy(x, residual)
    problem = Problem.of(rows, x, residual)
    target = target_for(build, x)
    tile = target.norm_forward(problem)
    y = x.new_empty(x.shape, dtype=named_dtype(variant.dtype, x.dtype))
    total = None if variant.sum_dtype is None else x.new_empty(x.shape, dtype=getattr(torch, variant.sum_dtype))
    scale = x.new_empty(x.shape[:-1], dtype=torch.float32) if training else None
    launch(
        rms_norm_forward, (cdiv(rows.count, tile.rows),), tile.warps,
        rows.tensors[0], None if residual is None else rows.tensors[1], _contiguous(weight), y, total, scale,
        rows.count, rows.width, eps, rows.inner, *rows.strides[0], *rows.strides[-1],
        OFFSET=variant.offset, WEIGHT_FIRST=variant.weight_first,
        ROUNDS=pack_roundings((POINTS.index(point), dtype) for point, dtype in variant.roundings),
        ALIGN=rows.align, ROWS=tile.rows, BLOCK=tile.block, WHOLE=target.holds_whole(problem), EVICT=tile.evict,
        REREAD_SUM=variant.sum_dtype == variant.exact_sum_dtype,
    )  # fmt: skip
    return [result for result in (y, total, scale) if result is not None]


@kernel_op("rms_norm_backward")
def backward(
    h: Tensor, weight: Tensor | None, scale: Tensor, dys: list[Tensor], dsum: Tensor | None,
    eps: float, offset: float, dx_dtype: torch.dtype, other_dtype: torch.dtype | None, needs_dw: bool, build: str,
) -> list[Tensor]:  # fmt: skip
    """dh as `dx_dtype`, then as `other_dtype` if that is given, then dw if it is needed."""
    rows = as_rows_or_copy(h)
    target = target_for(build, h)
    problem = Problem.of(rows, h, *dys, dsum)
    plan = target.norm_backward(problem)
    tile, dw_tile = plan.tile, plan.dw if needs_dw else None
    terms = (_contiguous(weight), scale, *map(_contiguous, [*dys, None, None][:MAX_READERS]))
    strides = (rows.inner, *rows.strides[0])

    dots = None
    if plan.dots:
        dots = torch.empty_like(scale)
        launch(
            rms_norm_dots, (cdiv(rows.count, plan.dots.rows),), plan.dots.warps,
            rows.tensors[0], *terms, dots, rows.count, rows.width, *strides,
            OFFSET=offset, ALIGN=rows.align, ROWS=plan.dots.rows, BLOCK=plan.dots.block,
        )  # fmt: skip

    # A count that followed dynamic rows would size the shares of dw, and torch would guard on it.
    programs = min(cdiv(problem.rows, tile.rows), plan.programs) if problem.fixed_rows else plan.programs
    dx = h.new_empty(h.shape, dtype=dx_dtype)
    other = None if other_dtype is None else h.new_empty(h.shape, dtype=other_dtype)
    dw = None
    if weight is not None and needs_dw:
        dw = weight.new_empty(weight.shape) if dw_tile else scale.new_empty((programs, rows.width))
    grid = (programs + (cdiv(rows.width, dw_tile.block) if dw_tile else 0), cdiv(rows.width, tile.block))
    launch(
        rms_norm_backward, grid, tile.warps,
        rows.tensors[0], *terms, _contiguous(dsum), dots, dx, other, dw, rows.count, rows.width, eps, *strides,
        OFFSET=offset, ALIGN=rows.align, ROWS=tile.rows, BLOCK=tile.block, STAGES=plan.stages,
        DW_ROWS=dw_tile.rows if dw_tile else 0, DW_BLOCK=dw_tile.block if dw_tile else 0,
    )  # fmt: skip
    if weight is not None and dw is not None and not dw_tile:
        dw = _sum_shares(dw, weight.dtype, target)
    return [result for result in (dx, other, dw) if result is not None]


def _sum_shares(shares: Tensor, dtype: torch.dtype, target: Target) -> Tensor:
    rows = as_rows_or_copy(shares)
    tile = target.column_sums(Problem.of(rows, shares))
    total = shares.new_empty((rows.width,), dtype=dtype)
    launch(
        sum_rows, (cdiv(rows.width, tile.block),), tile.warps, shares, total, rows.count, rows.width,
        ALIGN=rows.align, ROWS=tile.rows, BLOCK=tile.block,
    )  # fmt: skip
    return total
