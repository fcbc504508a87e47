"""The kernel op of a few rows' linears. It sees the real row count, so it turns to a GEMM for more with no guard."""

from dataclasses import replace

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import cdiv, padded, present
from vendorfuse.lowering.ops.gemv.config import MAX_LINEARS, MAX_ROWS, GemvArgs, GemvConfig, reference
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.linear.plan import blas_plan, gemm_plan
from vendorfuse.lowering.ops.norm.config import NormConfig
from vendorfuse.lowering.ops.norm.plan import forward_launch
from vendorfuse.lowering.runtime import availability, pdl, recording
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, power_of_two
from vendorfuse.torch_compat.sizes import hint

MAX_INTERPRETED_TILES = 32


def _allocate(args: GemvArgs, config: GemvConfig) -> list[Tensor]:
    x, norm, dtype = args.x, config.norm or NormConfig(), named_dtype(config.dtype, args.x.dtype)
    results = [x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype) for weight, _ in args.linears]
    kept = (config.keep_normed, norm.dtype), (norm.sum_dtype, norm.sum_dtype)
    return results + [x.new_empty(x.shape, dtype=named_dtype(name, x.dtype)) for is_kept, name in kept if is_kept]


def _plan(args: GemvArgs, config: GemvConfig, results: list[Tensor], target: Target) -> Plan:
    shape, count, norm = config.shape(args), len(args.linears), config.norm
    uses_pdl = shape.rows <= MAX_ROWS and pdl.is_available(target, args.x.device)
    first: list[Launch] = []
    if norm and not (shape.rows <= MAX_ROWS and target.repeats_norm(shape)):
        dtype = named_dtype(norm.dtype, args.x.dtype)
        y = results[count] if config.keep_normed else args.x.new_empty(args.x.shape, dtype=dtype)
        outputs = {"y": y} | ({"sum": results[-1]} if norm.sum_dtype else {})
        first = [pdl.applied(forward_launch(args.of_norm, norm, outputs, target), uses_pdl)]
        # The norm has waited for all before it by the time that the linears start.
        args = args._replace(x=y, residual=None, norm_weight=None, norm_bias=None, branch_weight=None, pdl_dependency=y)
        config, results = replace(config, norm=None, keep_normed=False), results[:count]
    if shape.rows <= MAX_ROWS:
        return [*first, pdl.applied(_gemv_launch(args, config, results, target), uses_pdl)]
    return [*first, *_large_batch(args, config, results, target)]


def _gemv_launch(args: GemvArgs, config: GemvConfig, results: list[Tensor], target: Target) -> Launch:
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.linear.gemv import linear_decode
    from vendorfuse.kernels.norm.steps import POINTS

    shape, dtype, count = config.shape(args), results[0].dtype, len(args.linears)
    settings = target.few_rows(shape)
    if availability.interpreting() and not recording.is_active():
        settings = _coarse(settings, shape)
    weights = args.weight0, args.weight1, args.weight2
    widths = [0 if weight is None else hint(weight.shape[0]) for weight in weights]
    norm = config.norm or NormConfig()
    branch = norm.branch or NormConfig()
    rounds_result = (("result", norm.dtype),) if norm.dtype in ("float16", "bfloat16") else ()
    return launch_tiles(
        linear_decode, sum(cdiv(width, settings.tile.block) for width in widths), settings.tile,
        *args[:-2], *padded(results[:count], MAX_LINEARS),
        results[count] if config.keep_normed else None, results[-1] if norm.sum_dtype else None, args.x.shape[0],
        args.eps, *(0 if t is None else t.stride(0) for t in (args.x, args.residual, *weights, args.up)), *widths,
        LINEARS=count, K=shape.depth, PASSES=config.passes(dtype), CENTRED=norm.centred, OFFSET=norm.offset,
        ROUNDS=pack_roundings(POINTS, norm.roundings + rounds_result), FACTOR=norm.branch_factor,
        BRANCH_EPS=norm.branch_eps if norm.branch else None, BRANCH_OFFSET=branch.offset,
        BRANCH_ROUNDS=pack_roundings(POINTS, branch.roundings), ACTIVATION=config.activation,
        TF32=config.tf32 and target.has_tf32 and dtype == torch.float32, PREFETCH=args.pdl_dependency is not None,
        DEPTH_BLOCK=settings.depth, SPLITS=settings.splits, BROADCAST_WEIGHT=settings.tile.spreads,
        ZERO_MASKED=not target.proven and shape.depth % settings.depth != 0,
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
    return GemmPlan(replace(settings.tile, block=min(power_of_two(shape.width // 2), 1024)), step)


GEMV = KernelOp(name="gemv_kernel", args=GemvArgs, allocate=_allocate, plan=_plan, reference=reference, replayed=True)
