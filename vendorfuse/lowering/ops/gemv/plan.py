"""Allocate the results of a few rows' linears and launch their kernel. Needs Triton.

The op sees the real row count, so it takes the large-batch path for more rows with no guard.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED, launch_options
from vendorfuse.kernels.decode import linear_decode
from vendorfuse.kernels.norm_steps import POINTS
from vendorfuse.kernels.rounding import pack_roundings
from vendorfuse.lowering import launches
from vendorfuse.lowering.decode import definition
from vendorfuse.lowering.decode.definition import MOST_LINEARS, MOST_ROWS, SCHEMA, Arguments, Decode
from vendorfuse.lowering.direct import Call, Steps, TorchCall, direct_op
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.hosting import target_for
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.linear import launch as linear
from vendorfuse.lowering.linear.op import without_autocast
from vendorfuse.lowering.linear.variant import Epilogue, Operands
from vendorfuse.lowering.rms_norm import RMSNorm
from vendorfuse.lowering.rms_norm.launch import forward_into
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Product, ProductPlan, power_of_two
from vendorfuse.torch_compat import hint

MOST_INTERPRETED_TILES = 32

_PDL = {"launch_pdl": True}


def _parsed(inputs: tuple[Any, ...]) -> tuple[Arguments, Decode]:
    return Arguments(*inputs[:-2]), Decode.decode(inputs[-2])


def _allocate(*inputs: Any) -> list[Tensor]:
    args, variant = _parsed(inputs)
    x, norm = args.x, variant.norm or RMSNorm()
    results = [
        x.new_empty((x.shape[0], w.shape[0]), dtype=named_dtype(variant.dtype, x.dtype)) for w, _ in args.linears
    ]
    kept = [norm.dtype] * variant.keeps_normed + [norm.sum_dtype] * bool(norm.sum_dtype)
    return results + [x.new_empty(x.shape, dtype=named_dtype(dtype, x.dtype)) for dtype in kept]


def _plan(results: list[Tensor], *inputs: Any) -> Steps:
    args, variant = _parsed(inputs)
    target, product = target_for(inputs[-1], args.x), variant.product(args)
    count, norm = len(args.linears), variant.norm
    if product.rows <= MOST_ROWS and (norm is None or target.repeats_norm(product)):
        return [_fused(target, args, variant, results)]

    steps: list[Call | TorchCall] = []
    chains = _chains(target, product, args.x.device)
    if norm:
        dtype = named_dtype(norm.dtype, args.x.dtype)
        y = results[count] if variant.keeps_normed else args.x.new_empty(args.x.shape, dtype=dtype)
        outputs = {"y": y} | ({"sum": results[-1]} if norm.sum_dtype else {})
        call = forward_into(outputs, args.of_norm, norm, target, start=Call.of_tiles)
        steps = [
            replace(call, options=call.options | _PDL, constants=call.constants | {"PDL": True}) if chains else call
        ]
        # The norm has waited for all before it by the time that the linears start.
        args = args._replace(x=y, residual=None, norm_weight=None, norm_bias=None, branch_weight=None, after=y)
        variant = replace(variant, norm=None, keeps_normed=False)
    if product.rows <= MOST_ROWS:
        return [*steps, _fused(target, args, variant, results[:count])]
    return [*steps, *_large_batch(target, args, variant, results[:count])]


def _chains(target: Target, product: Product, device: torch.device) -> bool:
    """Whether the launches are dependent ones."""
    if product.rows > MOST_ROWS or not target.chains_launches or not linear.is_at_home(target, device):
        return False
    return launches.is_recording() or _PDL.keys() <= launch_options()


def _fused(target: Target, args: Arguments, variant: Decode, results: list[Tensor]) -> Call:
    product, dtype = variant.product(args), results[0].dtype
    plan = target.few_rows(product)
    if INTERPRETED and not launches.is_recording():
        plan = _coarse(plan, product.width, product.depth)
    chains = _chains(target, product, args.x.device)
    tile = replace(plan.tile, options=(*plan.tile.options, *_PDL.items())) if chains else plan.tile
    weights = [weight for weight, _ in args.linears]
    widths = [hint(weight.shape[0]) for weight in weights]
    absent = MOST_LINEARS - len(weights)
    norm = variant.norm or RMSNorm()
    branch = norm.branch or RMSNorm()
    kept = results[len(weights) :]
    rounds_result = (("result", norm.dtype),) if norm.dtype in ("float16", "bfloat16") else ()
    return Call.of_tiles(
        linear_decode, sum(cdiv(width, tile.block) for width in widths), tile,
        *args[:-2], *results[: len(weights)], *[None] * absent,
        kept[0] if variant.keeps_normed else None, kept[-1] if norm.sum_dtype else None, args.x.shape[0], args.eps,
        *(0 if t is None else t.stride(0) for t in (args.x, args.residual, *weights, *[None] * absent, args.up)),
        *widths, *[0] * absent,
        LINEARS=len(weights), K=product.depth, PASSES=variant.passes(dtype), CENTRED=norm.centred, OFFSET=norm.offset,
        ROUNDS=pack_roundings(POINTS, norm.roundings + rounds_result), FACTOR=norm.branch_factor,
        BRANCH_EPS=norm.branch_eps if norm.branch else None, BRANCH_OFFSET=branch.offset,
        BRANCH_ROUNDS=pack_roundings(POINTS, branch.roundings), ACTIVATION=variant.activation,
        TF32=variant.tf32 and target.has_tf32 and dtype == torch.float32, PDL=chains, PREFETCH=args.after is not None,
        DEPTH_BLOCK=plan.depth, SPLITS=plan.splits, WARY=not target.proven and product.depth % plan.depth != 0,
        SPREADS=tile.spreads,
    )  # fmt: skip


def _large_batch(target: Target, args: Arguments, variant: Decode, results: list[Tensor]) -> Steps:
    (weight, bias), *others = args.linears
    operands = Operands(args.x, weight, args.up, bias, args.up_bias, args.addend)
    is_of_one_dtype = all(t.dtype == results[0].dtype for t in operands if t is not None)
    first = linear.steps if variant.activation and is_of_one_dtype else linear.by_blas
    steps = [*first(target, operands, Epilogue(variant.activation, tf32=variant.tf32, by_size=True), results[:1])]
    for (weight, bias), result in zip(others, results[1:]):
        steps += linear.by_blas(target, Operands(args.x, weight, bias=bias), Epilogue(), [result])
    return steps


def _coarse(plan: ProductPlan, width: int, depth: int) -> ProductPlan:
    """The interpreter takes milliseconds for each step of a program, and a real model would have millions."""
    if width <= MOST_INTERPRETED_TILES * plan.tile.block:
        return plan
    step = min(max(power_of_two(depth), 16), 1024)
    return ProductPlan(replace(plan.tile, block=min(power_of_two(width // 2), 1024)), step)


def _fallback(*inputs: Any) -> list[Tensor]:
    with without_autocast(inputs[0].device):
        return definition.forward(*_parsed(inputs), inputs[-1])


direct_op("decode_kernel", SCHEMA, _allocate, _plan, _fallback)
