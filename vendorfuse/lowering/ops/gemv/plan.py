"""The kernel op of a few rows' linears. It sees the real row count, so it turns to a GEMM for more with no guard."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import cdiv, padded, present
from vendorfuse.lowering.ops.gemv.config import (
    ADAPTERS,
    MAX_LINEARS,
    MAX_ROWS,
    GemvArgs,
    GemvConfig,
    reference,
    row_class,
)
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.linear.plan import blas_plan, gemm_plan
from vendorfuse.lowering.ops.norm.config import NormConfig
from vendorfuse.lowering.ops.norm.plan import forward_launch
from vendorfuse.lowering.ops.quantization import kernel_constants
from vendorfuse.lowering.runtime import availability, pdl, recording
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, Problem, power_of_two
from vendorfuse.torch_compat.sizes import hint

MAX_INTERPRETED_TILES = 32
_OF_NORM = "residual", "norm_weight", "norm_bias", "branch_weight"


def _allocate(args: GemvArgs, config: GemvConfig) -> list[Tensor]:
    x, norm, dtype = args.x, config.norm or NormConfig(), named_dtype(config.dtype, args.x.dtype)
    results = [x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype) for weight, _ in args.linears]
    kept = (config.keep_normed, norm.dtype), (norm.sum_dtype, norm.sum_dtype)
    return results + [x.new_empty(x.shape, dtype=named_dtype(name, x.dtype)) for is_kept, name in kept if is_kept]


def _settings(shape: GemmShape, config: GemvConfig, target: Target) -> GemmPlan | None:
    """None where the BLAS is to run."""
    if config.candidate is None:
        return target.decode_candidates(shape)[0] if shape.rows <= config.max_rows else None
    if row_class(shape.rows) == config.max_rows:
        found = target.decode_candidates(replace(shape, rows=config.max_rows))
        return found[min(config.candidate, len(found) - 1)]  # a saved graph may meet a card with fewer
    wins = config.needs_kernel or target.decodes_by_rule(shape)
    return target.decode_candidates(shape)[0] if shape.rows <= MAX_ROWS and wins else None


def _plan(args: GemvArgs, config: GemvConfig, results: list[Tensor], target: Target) -> Plan:
    settings = _settings(config.shape(args), config, target)
    if not args.rank and not (config.norm and (settings is None or settings.norm_apart)):
        return _linears(args, config, results, settings, target)

    of_norm = _norm_results(args, config, results)
    if args.rank:
        first, args = _adapters_first(args, config, of_norm, target)
    else:
        assert config.norm
        norm = forward_launch(args.of_norm, config.norm, dict(zip(("y", "sum"), of_norm)), target)
        first = [pdl.applied(norm, settings is not None and pdl.is_available(target, args.x.device))]
    # That launch has waited for all before it by the time that the linears start.
    x = of_norm[0] if config.norm else args.x
    args = args._replace(**dict.fromkeys(_OF_NORM), x=x, pdl_dependency=x)
    config = replace(config, norm=None, keep_normed=False)
    return [*first, *_linears(args, config, results[: len(args.linears)], settings, target)]


def _norm_results(args: GemvArgs, config: GemvConfig, results: list[Tensor]) -> list[Tensor]:
    """Where a launch ahead of the linears leaves the norm's result, and the sum if that is kept."""
    if not config.norm:
        return []
    dtype = named_dtype(config.norm.dtype, args.x.dtype)
    normed = results[len(args.linears)] if config.keep_normed else args.x.new_empty(args.x.shape, dtype=dtype)
    return [normed, results[-1]] if config.norm.sum_dtype else [normed]


def _adapters_first(args: GemvArgs, config: GemvConfig, of_norm: list[Tensor], target: Target) -> tuple[Plan, GemvArgs]:
    """The norm with each adapter's first product. Then the args, with those products in place of their weights."""
    names = [a for a, _ in ADAPTERS.values() if getattr(args, a) is not None]
    weights = {f"weight{i}": getattr(args, name) for i, name in enumerate(names)}
    own = GemvArgs(**{name: getattr(args, name) for name in ("x", *_OF_NORM, "pdl_dependency", "eps")}, **weights)
    own_config = GemvConfig(config.adapter_dtype, config.norm, bool(of_norm), tf32=config.tf32, max_rows=MAX_ROWS)
    products = _allocate(own, own_config)[: len(names)]
    return _plan(own, own_config, [*products, *of_norm], target), args._replace(**dict(zip(names, products)))


def _linears(
    args: GemvArgs, config: GemvConfig, results: list[Tensor], settings: GemmPlan | None, target: Target
) -> Plan:
    if settings is None:
        assert not config.needs_kernel, "a guard limits its rows"
        return _large_batch(args, config, results, target)
    uses_pdl = pdl.is_available(target, args.x.device)
    if not (uses_pdl and args.pdl_dependency is not None):
        args, settings = args._replace(pdl_dependency=None), replace(settings, prefetch=0)
    if settings.parts > 1 and args.x.dtype == results[0].dtype and not args.rank:  # the parts multiply in x's dtype
        launches = _in_parts(args, config, results[0], settings, target)
    else:
        launches = [_gemv_launch(args, config, results, replace(settings, parts=1), target)]
    return [pdl.applied(launch, uses_pdl) for launch in launches]


def _in_parts(args: GemvArgs, config: GemvConfig, y: Tensor, settings: GemmPlan, target: Target) -> list[Launch]:
    sums = y.new_empty((settings.parts, *y.shape), dtype=torch.float32)
    bare = args._replace(bias0=None, addend=None), replace(config, activation=None)
    weights = kernel_constants(config.quantization, hint(args.x.shape[1]), settings, target)
    join = join_launch(
        sums, y, target, args.scale0, args.bias0, args.addend,
        ACTIVATION=config.activation, FORMAT=weights["FORMAT"], BLOCK_ROWS=weights["BLOCK_ROWS"],
    )  # fmt: skip
    return [_gemv_launch(*bare, [sums], settings, target), join]


def join_launch(
    parts: Tensor, y: Tensor, target: Target, scale: Tensor | None = None, bias: Tensor | None = None,
    addend: Tensor | None = None, **epilogue: Any,
) -> Launch:  # fmt: skip
    """Sums float32 parts, which are stacked in their first dim, into y."""
    from vendorfuse.kernels.linear.gemv import linear_join

    count = hint(parts.shape[0])
    tile = target.pointwise(Problem(1, hint(y.numel()), True, True, loads=4 * count))
    constants = {"PARTS": count, "ACTIVATION": None, "FORMAT": 0, "BLOCK_ROWS": 0} | epilogue
    tiles = cdiv(y.numel(), tile.rows * tile.block)
    return launch_tiles(linear_join, tiles, tile, parts, scale, bias, addend, y, *y.shape, **constants)


def _gemv_launch(
    args: GemvArgs, config: GemvConfig, results: list[Tensor], settings: GemmPlan, target: Target
) -> Launch:
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.linear.gemv import linear_decode
    from vendorfuse.kernels.norm.steps import POINTS

    shape, dtype, count = config.shape(args), named_dtype(config.dtype, args.x.dtype), len(args.linears)
    if availability.interpreting() and not recording.is_active():
        settings = _coarse(settings, shape)
    weights = args.weight0, args.weight1, args.weight2
    widths = [0 if weight is None else hint(weight.shape[0]) for weight in weights]
    strides = [0 if t is None else t.stride(0) for t in (args.x, args.residual)]
    strides += [0 if t is None else t.stride(int(shape.by_column)) for t in (*weights, args.up)]
    steps = [*map(hint, strides), *(widths if shape.by_column else ())]
    depth = shape.depth // settings.parts
    norm = config.norm or NormConfig()
    branch = norm.branch or NormConfig()
    rounds_result = (("result", norm.dtype),) if norm.dtype in ("float16", "bfloat16") else ()
    return launch_tiles(
        linear_decode, sum(cdiv(width, settings.tile.block) for width in widths) * settings.parts, settings.tile,
        *args[:-2], *padded(results[:count], MAX_LINEARS),
        results[count] if config.keep_normed else None, results[-1] if norm.sum_dtype else None, args.x.shape[0],
        args.eps, *strides, *widths,
        LINEARS=count, K=depth, PASSES=config.passes(dtype), CENTRED=norm.centred, OFFSET=norm.offset,
        ROUNDS=pack_roundings(POINTS, norm.roundings + rounds_result), FACTOR=norm.branch_factor,
        BRANCH_EPS=norm.branch_eps if norm.branch else None, BRANCH_OFFSET=branch.offset,
        BRANCH_ROUNDS=pack_roundings(POINTS, branch.roundings), ACTIVATION=config.activation,
        TF32=config.tf32 and target.has_tf32 and dtype == torch.float32, PREFETCH=args.pdl_dependency is not None,
        DEPTH_BLOCK=settings.depth, SPLITS=settings.splits, BROADCAST_WEIGHT=settings.tile.spreads,
        ZERO_MASKED=not target.honours_other and depth % settings.depth != 0, BY_COLUMN=shape.by_column,
        ALIGN=8 if math.gcd(16, *steps) == 8 else 0, AHEAD=settings.prefetch, PARTS=settings.parts,
        RANK=args.rank, RANK_BLOCK=max(power_of_two(args.rank), 16), ADAPTER_SCALE=config.adapter_scale,
        **kernel_constants(config.quantization, shape.depth, settings, target),
    )  # fmt: skip


def _large_batch(args: GemvArgs, config: GemvConfig, results: list[Tensor], target: Target) -> Plan:
    (weight, bias), *others = args.linears
    first = GemmArgs(args.x, weight, args.up, bias, args.up_bias, args.addend)
    is_of_one_dtype = all(t.dtype == results[0].dtype for t in present(first))
    planner = gemm_plan if config.activation and is_of_one_dtype else blas_plan
    plan = [*planner(first, GemmConfig(config.activation, tf32=config.tf32, blas_if_slower=True), results[:1], target)]
    for (weight, bias), result in zip(others, results[1:]):
        plan += blas_plan(GemmArgs(args.x, weight, bias=bias), GemmConfig(), [result], target)
    return plan


def _coarse(settings: GemmPlan, shape: GemmShape) -> GemmPlan:
    """The interpreter takes milliseconds for each step of a program, and a real model would have millions."""
    if shape.width <= MAX_INTERPRETED_TILES * settings.tile.block:
        return settings
    step = min(max(power_of_two(shape.depth), 16), 1024)
    tile = replace(settings.tile, block=min(power_of_two(shape.width // 2), 1024))
    return replace(settings, tile=tile, depth=step, splits=1)


GEMV = KernelOp(name="gemv_kernel", args=GemvArgs, allocate=_allocate, plan=_plan, reference=reference, replayed=True)
