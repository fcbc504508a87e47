"""The row norm's two kernel ops, over the last dim."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import (
    Rows,
    alignment,
    as_rows_or_copy,
    cdiv,
    contiguous,
    padded,
    present,
    same_shape,
    with_dense_rows,
)
from vendorfuse.lowering.ops.norm import reference
from vendorfuse.lowering.ops.norm.config import (
    MODULATION_ARGS,
    NormArgs,
    NormBackwardArgs,
    NormBackwardConfig,
    NormConfig,
)
from vendorfuse.lowering.ops.norm.quant import QuantConfig
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, launch, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import BackwardPlan, Problem
from vendorfuse.torch_compat.sizes import Size, hint

_OUTPUTS = ("y", "y2", "sum", "quantized", "quant_scale", "scale", "mean", "root", "branch_scale")  # as in the kernel


def _allocate(name: str, x: Tensor, config: NormConfig) -> Tensor:
    """Contiguous. The quantized values are their bits, as int8."""
    if name == "quantized":
        return x.new_empty(x.shape, dtype=torch.int8)
    if name in ("y", "y2", "sum"):
        return x.new_empty(x.shape, dtype=named_dtype(config.side_dtypes.get(name, config.dtype), x.dtype))
    if name == "quant_scale" and (quant := config.quant):
        count = x.shape[-1] // quant.group if quant.group else 1
        shape = (count, *x.shape[:-1]) if quant.scales_by_column else (*x.shape[:-1], count)
        return x.new_empty(shape, dtype=named_dtype(quant.scale_dtype, torch.float32))
    dtype = named_dtype(config.scale_dtype if name == "scale" else None, torch.float32)
    return x.new_empty((*x.shape[:-1], config.groups), dtype=dtype)


def _forward_reference(args: NormArgs, config: NormConfig) -> list[Tensor]:
    found = reference.steps(args, config)
    if quant := config.quant:
        found["quantized"] = found["quantized"].view(torch.int8)
        if quant.scales_by_column:
            found["quant_scale"] = found["quant_scale"].movedim(-1, 0)
    return [found[name] for name in config.stored]


def forward_launch(
    args: NormArgs,
    config: NormConfig,
    outputs: Mapping[str, Tensor],
    target: Target,
    y_stride: int | None = None,
    sum_stride: int | None = None,
) -> Launch:
    """The rows of y and the quantized values lie `y_stride` apart, and the sum's `sum_stride`; None if they touch."""
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.norm.forward import rms_norm_forward
    from vendorfuse.kernels.norm.steps import POINTS

    other = args.residual if args.gate is None else args.gate
    modulating = [with_dense_rows(getattr(args, name)) for name in MODULATION_ARGS]
    rows, (x, other, *modulating), strides = _with_strides(target, args.x, other, *modulating)
    width = rows.width // config.groups
    quant, branch = config.quant, config.branch or NormConfig()
    traits = {"plain": config.is_plain, "strided": rows.is_strided, "quantises": bool(quant), "groups": config.groups}
    pieces = (hint(width),) if quant and quant.group else ()
    problem = Problem.sized(rows.count * config.groups, width, x, other, *modulating, pieces=pieces, **traits)
    tile, whole = target.norm_forward(problem), target.holds_whole(problem)
    statistics = [config.branch, config.centred, True, quant and quant.dynamic and not quant.group]
    passes = [bool(wanted) and not whole for wanted in statistics] + [True]
    columns = map(contiguous, (args.weight, args.bias, args.branch_weight, args.smooth))
    return launch_tiles(
        rms_norm_forward, cdiv(rows.count, tile.rows) * config.groups, tile,
        x, other, *columns, args.static_scale, *modulating, *map(outputs.get, _OUTPUTS),
        rows.count, width, args.eps, *strides, y_stride, sum_stride, writes=list(outputs.values()),
        WIDTH=problem.width if problem.fixed_width else 0, GROUPS=config.groups,
        ALIGN=min(rows.align, alignment(width, y_stride or 0, sum_stride or 0)),
        PASSES=sum(is_run << i for i, is_run in enumerate(passes)), EVICT=tile.evict, BROADCAST_WEIGHT=tile.spreads,
        REREAD_SUM=not whole and config.sum_dtype == config.exact_sum_dtype,
        OFFSET=config.offset, CENTRED=config.centred, DIVISOR=config.divisor, POWER=config.power,
        REFINES=config.refines_mean(named_dtype(config.dtype, x.dtype)),
        ROUNDS=pack_roundings(POINTS, config.roundings), GATE=config.gate, GATE_FIRST=config.gate_first,
        MOD_OFFSET=config.modulation.offset if config.modulation else 0.0,
        FACTOR=config.branch_factor, BRANCH_EPS=config.branch_eps if config.branch else None,
        BRANCH_OFFSET=branch.offset, BRANCH_ROUNDS=pack_roundings(POINTS, branch.roundings),
        BYTE_RUN=target.byte_run, PDL=False, **_quant_constants(quant or QuantConfig("int8", ()), target),
    )  # fmt: skip


def _quant_constants(quant: QuantConfig, target: Target) -> dict[str, Any]:
    from vendorfuse.kernels.norm.quantize import pack_steps

    return {
        "FORMAT": quant.dtype, "NATIVE": quant.dtype in target.converts_to,
        "SMOOTH_DIVIDES": quant.smooth_divides, "DYNAMIC": quant.dynamic, "AMAX_GROUP": quant.group,
        "SCALE_STEPS": pack_steps(quant.scale_steps), "SCALES_BY_COLUMN": quant.scales_by_column,
        "FACTOR_STEPS": pack_steps(quant.factor_steps), "DIVIDES": quant.divides,
        "VALUE_STEPS": pack_steps(quant.value_steps + quant.overflow_steps),
    }  # fmt: skip


def _with_strides(target: Target, x: Tensor, *others: Tensor | None) -> tuple[Rows, list[Any], list[Size | None]]:
    """Their rows, the kernels' pointers, and the arguments from `inner_rows` on. Only the first two have a step."""
    given = [x, *present(others)]
    spread = [t if same_shape(t.shape, x.shape) else t.expand(x.shape) for t in given]
    rows = as_rows_or_copy(*spread)
    if rows.is_strided and not target.norms_strided_rows:
        rows = as_rows_or_copy(*(tensor.contiguous() for tensor in rows.tensors))
    # Inductor might store an expanded tensor in full.
    pointers = (own if read is view else read for own, view, read in zip(given, spread, rows.tensors))
    found = zip(pointers, rows.strides)
    placed = [(None, (None, None, None)) if tensor is None else next(found) for tensor in (x, *others)]
    strides = [stride for place, (_, own) in enumerate(placed) for stride in (own if place < 2 else own[:2])]
    return rows, [tensor for tensor, _ in placed], [rows.inner, *strides]


def _allocate_gradients(args: NormBackwardArgs, config: NormBackwardConfig) -> list[Tensor]:
    shapes = {"weight": args.x.shape[-1:], "bias": args.x.shape[-1:]}
    return [args.x.new_empty(shapes.get(name, args.x.shape), dtype=getattr(torch, to)) for name, to in config.gradients]


def _backward_reference(args: NormBackwardArgs, config: NormBackwardConfig) -> list[Tensor | None]:
    found = reference.backward(args._replace(x=args.x.float()), config.norm)
    return [found[name] for name, _ in config.gradients]


def _backward_plan(args: NormBackwardArgs, config: NormBackwardConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.norm.backward import rms_norm_backward, rms_norm_dots

    norm, found = config.norm, {name: result for (name, _), result in zip(config.gradients, results)}
    rows, (h, gate), strides = _with_strides(target, args.x, args.gate)
    groups, width, dys = norm.groups, rows.width // norm.groups, (args.dy, args.dy2, args.dy3)
    traits = {"plain": not (norm.centred or norm.gate or norm.has_root), "strided": rows.is_strided}
    problem = Problem.sized(
        rows.count * groups, width, h, gate, *dys, args.dsum, groups=groups, gated=gate is not None, **traits
    )
    settings = target.norm_backward(problem)
    terms = h, gate, contiguous(args.weight), args.scale, args.mean, *map(contiguous, dys)
    sizes = rows.count, width, *strides
    constants = {
        "GROUPS": groups, "ALIGN": min(rows.align, alignment(width)),
        "OFFSET": norm.offset, "GATE": norm.gate, "GATE_FIRST": norm.gate_first,
    }  # fmt: skip

    launches = []
    row_sums: list[Tensor | None] = [None, None]
    if tile := settings.dots:
        row_sums = [None if like is None else torch.empty_like(args.scale) for like in (args.scale, args.mean)]
        tiles = cdiv(rows.count, tile.rows) * groups
        launches.append(
            launch_tiles(rms_norm_dots, tiles, tile, *terms, *row_sums, *sizes, writes=row_sums, **constants)
        )

    grads, totals = [found.get(name) for name in ("x", "residual", "gate")], [found.get("weight"), found.get("bias")]
    dw_tile = settings.dw if present(totals) and gate is None and groups == 1 else None
    programs = summing_programs(settings, problem, groups)
    partial_sums = (
        totals if dw_tile else [t if t is None else args.scale.new_empty((programs, rows.width)) for t in totals]
    )
    blocks = cdiv(width, settings.tile.block) if settings.dots else 1
    grid = programs + (cdiv(width, dw_tile.block) if dw_tile else 0), blocks * groups
    main = launch(
        rms_norm_backward, grid, settings.tile,
        *terms, contiguous(args.bias), args.root, contiguous(args.dsum), *row_sums, *grads, *partial_sums,
        *sizes, args.eps, writes=grads + partial_sums,
        WIDTH=problem.width if problem.fixed_width else 0, STAGES=settings.stages,
        DW_ROWS=dw_tile.rows if dw_tile else 0, DW_BLOCK=dw_tile.block if dw_tile else 0, DIVISOR=norm.divisor,
        POWER=norm.power, SUBGRADIENT=norm.subgradient, FACTOR=norm.branch_factor, **constants,
    )  # fmt: skip
    return [*launches, main, *([] if dw_tile else sum_partial_sums(present(partial_sums), present(totals), target))]


def summing_programs(settings: BackwardPlan, problem: Problem, groups: int = 1) -> Size:
    """For each group. A count that followed dynamic rows would size the partial sums, and torch would guard on it."""
    programs = max(settings.programs // groups, 1)
    return min(cdiv(problem.rows // groups, settings.tile.rows), programs) if problem.fixed_rows else programs


def sum_partial_sums(partial_sums: Sequence[Tensor], totals: Sequence[Tensor], target: Target) -> Plan:
    """The gradients of up to two parameters, from each program's part of them."""
    from vendorfuse.kernels.norm.backward import sum_rows

    if not totals:
        return []
    rows = as_rows_or_copy(partial_sums[0])
    tile = target.column_sums(Problem.of(rows, *partial_sums))
    pointers = padded([tensor for pair in zip(partial_sums, totals) for tensor in pair], 4)
    tiles = cdiv(rows.width, tile.block)
    return [launch_tiles(sum_rows, tiles, tile, *pointers, rows.count, rows.width, writes=totals, ALIGN=rows.align)]


FORWARD = KernelOp(
    name="rms_norm_forward",
    args=NormArgs,
    allocate=lambda args, config: [_allocate(name, args.x, config) for name in config.stored],
    plan=lambda args, config, results, target: [
        forward_launch(args, config, dict(zip(config.stored, results)), target)
    ],
    reference=_forward_reference,
)
BACKWARD = KernelOp(
    name="rms_norm_backward",
    args=NormBackwardArgs,
    allocate=_allocate_gradients,
    plan=_backward_plan,
    reference=_backward_reference,
)
