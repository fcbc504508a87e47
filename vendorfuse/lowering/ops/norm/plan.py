"""Allocate a row norm's results and launch its kernels. Needs Triton."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.norm_steps import POINTS
from vendorfuse.kernels.quantise import pack_steps
from vendorfuse.kernels.rms_norm_backward import rms_norm_backward, rms_norm_dots, sum_rows
from vendorfuse.kernels.rms_norm_forward import PASS_NAMES, rms_norm_forward
from vendorfuse.kernels.rounding import pack_roundings
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.hosting import kernel_op, launch, launch_tiles, target_for
from vendorfuse.lowering.layout import Rows, alignment, as_rows_or_copy, cdiv, contiguous
from vendorfuse.lowering.rms_norm import fallback
from vendorfuse.lowering.rms_norm.quant import Quant
from vendorfuse.lowering.rms_norm.variant import MAX_READERS, Arguments, RMSNorm
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import BackwardPlan, Problem
from vendorfuse.torch_compat import Size, hint

_OUTPUTS = ("y", "sum", "codes", "code_scale", "scale", "mean", "root", "branch_scale")  # in the kernel's order


@kernel_op("rms_norm_forward", fallback.forward)
def forward(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    branch_weight: Tensor | None, smooth: Tensor | None, static_scale: Tensor | None, eps: float,
    keeps_statistics: bool, encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    """What `variant.stored` names, contiguous. The codes are their bits, as int8."""
    variant = RMSNorm.decode(encoded)
    outputs = {name: _allocate(name, x, variant) for name in variant.stored(keeps_statistics)}
    args = Arguments(x, residual, gate, weight, bias, branch_weight, smooth, static_scale, eps)
    forward_into(outputs, args, variant, target_for(build, x))
    return list(outputs.values())


def _allocate(name: str, x: Tensor, variant: RMSNorm) -> Tensor:
    if name == "codes":
        return x.new_empty(x.shape, dtype=torch.int8)
    if name in ("y", "sum"):
        return x.new_empty(x.shape, dtype=named_dtype(variant.dtype if name == "y" else variant.sum_dtype, x.dtype))
    if name == "code_scale" and (quant := variant.quant):
        count = x.shape[-1] // quant.group if quant.group else 1
        shape = (count, *x.shape[:-1]) if quant.scales_by_column else (*x.shape[:-1], count)
        return x.new_empty(shape, dtype=named_dtype(quant.scale_dtype, torch.float32))
    dtype = named_dtype(variant.scale_dtype if name == "scale" else None, torch.float32)
    return x.new_empty((*x.shape[:-1], variant.groups), dtype=dtype)


def forward_into(
    outputs: Mapping[str, Tensor], args: Arguments, variant: RMSNorm, target: Target,
    y_stride: int | None = None, sum_stride: int | None = None, start: Callable[..., Any] = launch_tiles,
) -> Any:  # fmt: skip
    """The rows of y and the codes lie `y_stride` apart, and those of the sum `sum_stride`; None if they touch."""
    other = args.residual if args.gate is None else args.gate
    rows, x, other, strides = _with_strides(args.x, other, target)
    width = rows.width // variant.groups
    traits = {"plain": variant.is_plain, "strided": rows.is_strided, "quantises": bool(variant.quant)}
    quant, branch = variant.quant, variant.branch or RMSNorm()
    pieces = (hint(width),) if quant and quant.group else ()
    problem = Problem.sized(
        rows.count * variant.groups, width, x, other, groups=variant.groups, pieces=pieces, **traits
    )
    tile = target.norm_forward(problem)

    whole = target.holds_whole(problem)
    statistics = [variant.branch, variant.centred, True, quant and quant.dynamic and not quant.group]
    passes = [bool(wanted) and not whole for wanted in statistics] + [True]
    columns = map(contiguous, (args.weight, args.bias, args.branch_weight, args.smooth))
    return start(
        rms_norm_forward, cdiv(rows.count, tile.rows) * variant.groups, tile,
        x, other, *columns, args.static_scale, *map(outputs.get, _OUTPUTS),
        rows.count, width, args.eps, *strides, y_stride, sum_stride, writes=list(outputs.values()),
        WIDTH=problem.width if problem.fixed_width else 0, GROUPS=variant.groups,
        ALIGN=min(rows.align, alignment(width, y_stride or 0, sum_stride or 0)),
        PASSES=sum(passes[i] << i for i in range(len(PASS_NAMES))), EVICT=tile.evict, SPREADS=tile.spreads,
        REREAD_SUM=not whole and variant.sum_dtype == variant.exact_sum_dtype,
        OFFSET=variant.offset, CENTRED=variant.centred, DIVISOR=variant.divisor, POWER=variant.power,
        REFINES=variant.refines_mean(named_dtype(variant.dtype, x.dtype)),
        ROUNDS=pack_roundings(POINTS, variant.roundings), GATE=variant.gate, GATE_FIRST=variant.gate_first,
        FACTOR=variant.branch_factor, BRANCH_EPS=variant.branch_eps if variant.branch else None,
        BRANCH_OFFSET=branch.offset, BRANCH_ROUNDS=pack_roundings(POINTS, branch.roundings),
        BYTE_RUN=target.byte_run, PDL=False, **_quant_constants(quant or Quant("int8", ()), target),
    )  # fmt: skip


def _quant_constants(quant: Quant, target: Target) -> dict[str, Any]:
    return {
        "FORMAT": quant.dtype, "NATIVE": quant.dtype in target.converts_to,
        "SMOOTH_DIVIDES": quant.smooth_divides, "PEAKS": quant.dynamic, "PEAK_GROUP": quant.group,
        "SCALE_STEPS": pack_steps(quant.scale_steps), "SCALES_BY_COLUMN": quant.scales_by_column,
        "FACTOR_STEPS": pack_steps(quant.factor_steps), "DIVIDES": quant.divides,
        "CODE_STEPS": pack_steps(quant.code_steps + quant.overflow_steps),
    }  # fmt: skip


def _with_strides(
    x: Tensor, other: Tensor | None, target: Target
) -> tuple[Rows, Tensor, Tensor | None, tuple[Size | None, ...]]:
    """The two as rows, and the kernels' arguments from `inner_rows` to the other's step."""
    rows = as_rows_or_copy(*_present([x, other]))
    if rows.is_strided and not target.norms_strided_rows:
        rows = as_rows_or_copy(*(tensor.contiguous() for tensor in rows.tensors))
    if other is None:
        return rows, rows.tensors[0], None, (rows.inner, *rows.strides[0], None, None, None)
    return rows, rows.tensors[0], rows.tensors[1], (rows.inner, *rows.strides[0], *rows.strides[1])


@kernel_op("rms_norm_backward", fallback.backward)
def backward(
    h: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    scale: Tensor, mean: Tensor | None, root: Tensor | None, dys: list[Tensor], dsum: Tensor | None, eps: float,
    dx_dtype: torch.dtype, dresidual_dtype: torch.dtype | None, needs_dgate: bool, needs_dw: bool, needs_db: bool,
    encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    """dx; then, of these, the ones that are asked for: the gradients of the residual, gate, weight and bias."""
    variant, target = RMSNorm.decode(encoded), target_for(build, h)
    rows, h, gate, strides = _with_strides(h, gate, target)
    groups, width = variant.groups, rows.width // variant.groups
    plain = not (variant.centred or variant.gate or variant.has_root)
    traits = {"plain": plain, "strided": rows.is_strided, "gated": gate is not None}
    problem = Problem.sized(rows.count * groups, width, h, gate, *dys, dsum, groups=groups, **traits)
    plan = target.norm_backward(problem)
    tile = plan.tile
    terms = (gate, contiguous(weight), scale, mean, *map(contiguous, [*dys, None, None][:MAX_READERS]))
    sizes = (rows.count, width, *strides)
    constants = {
        "GROUPS": groups, "ALIGN": min(rows.align, alignment(width)),
        "OFFSET": variant.offset, "GATE": variant.gate, "GATE_FIRST": variant.gate_first,
    }  # fmt: skip

    dots = sums = None
    if plan.dots:
        dots, sums = torch.empty_like(scale), None if mean is None else torch.empty_like(scale)
        tiles = cdiv(rows.count, plan.dots.rows) * groups
        launch_tiles(rms_norm_dots, tiles, plan.dots, h, *terms, dots, sums, *sizes, writes=[dots, sums], **constants)

    dtypes = dx_dtype, dresidual_dtype, gate.dtype if gate is not None and needs_dgate else None
    grads = [None if dtype is None else h.new_empty(h.shape, dtype=dtype) for dtype in dtypes]
    parameters = [weight if needs_dw else None, bias if needs_db else None]
    dw_tile = plan.dw if (needs_dw or needs_db) and gate is None and groups == 1 else None
    programs = sharing_programs(plan, problem, groups)
    shares = [
        None if like is None else like.new_empty(like.shape) if dw_tile else scale.new_empty((programs, rows.width))
        for like in parameters
    ]
    blocks = cdiv(width, tile.block) if plan.dots else 1
    launch(
        rms_norm_backward, (programs + (cdiv(width, dw_tile.block) if dw_tile else 0), blocks * groups), tile,
        h, *terms, contiguous(bias), root, contiguous(dsum), dots, sums, *grads, *shares, *sizes, eps,
        writes=grads + shares, WIDTH=problem.width if problem.fixed_width else 0, STAGES=plan.stages,
        DW_ROWS=dw_tile.rows if dw_tile else 0, DW_BLOCK=dw_tile.block if dw_tile else 0, DIVISOR=variant.divisor,
        POWER=variant.power, SUBGRADIENT=variant.subgradient, FACTOR=variant.branch_factor, **constants,
    )  # fmt: skip
    return _present(grads) + (_present(shares) if dw_tile else sum_shares(shares, parameters, target))


def sharing_programs(plan: BackwardPlan, problem: Problem, groups: int = 1) -> Size:
    """For each group. A count that followed dynamic rows would size the shares, and torch would guard on it."""
    programs = max(plan.programs // groups, 1)
    return min(cdiv(problem.rows // groups, plan.tile.rows), programs) if problem.fixed_rows else programs


def sum_shares(shares: Sequence[Tensor | None], parameters: Sequence[Tensor | None], target: Target) -> list[Tensor]:
    """The gradients of up to two parameters, from the programs' shares of them."""
    totals = [like.new_empty(like.shape) for like in _present(parameters)]
    if totals:
        rows = as_rows_or_copy(_present(shares)[0])
        tile = target.column_sums(Problem.of(rows, *shares))
        pointers = [tensor for pair in zip(_present(shares), totals) for tensor in pair]
        launch_tiles(
            sum_rows, cdiv(rows.width, tile.block), tile, *[*pointers, None, None][:4], rows.count, rows.width,
            writes=totals, ALIGN=rows.align,
        )  # fmt: skip
    return totals


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
