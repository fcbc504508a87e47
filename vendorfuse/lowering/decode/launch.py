"""Allocate the results of a few rows' linears and launch their kernel. Needs Triton.

The op sees the real row count, so it takes the large-batch path for more rows with no guard.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED, launch_options
from vendorfuse.kernels.decode import linear_decode
from vendorfuse.kernels.norm_steps import POINTS
from vendorfuse.kernels.rounding import pack_roundings
from vendorfuse.lowering import launches, targets
from vendorfuse.lowering.decode import definition
from vendorfuse.lowering.decode.definition import MOST_LINEARS, MOST_ROWS, SCHEMA, Arguments, Decode
from vendorfuse.lowering.direct import Call, direct_op
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.hosting import options_of, target_for
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.linear.op import without_autocast
from vendorfuse.lowering.rms_norm import RMSNorm
from vendorfuse.lowering.targets.plans import Product, ProductPlan, power_of_two
from vendorfuse.torch_compat import hint

MOST_INTERPRETED_TILES = 32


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


def _plan(results: list[Tensor], *inputs: Any) -> Call | None:
    args, variant = _parsed(inputs)
    rows, depth = map(hint, args.x.shape)
    if not 0 < rows <= MOST_ROWS:
        return None
    target, dtype = target_for(inputs[-1], args.x), results[0].dtype
    weights = [weight for weight, _ in args.linears]
    widths = [hint(weight.shape[0]) for weight in weights]
    plan = target.few_rows(Product(rows, sum(widths), depth, weights[0].itemsize, args.up is not None))
    options = options_of(plan.tile)
    if not launches.is_recording():
        if INTERPRETED:
            plan = _coarse(plan, sum(widths), depth)
        if INTERPRETED or targets.detect(args.x.device).name != target.name or "launch_pdl" not in launch_options():
            options.pop("launch_pdl", None)
    tile = plan.tile
    tiles = sum(cdiv(width, tile.block) for width in widths)

    absent = MOST_LINEARS - len(weights)
    norm = variant.norm or RMSNorm()
    branch = norm.branch or RMSNorm()
    kept = results[len(weights) :]
    arguments = (
        *args[:-2], *results[: len(weights)], *[None] * absent,
        kept[0] if variant.keeps_normed else None, kept[-1] if norm.sum_dtype else None, args.x.shape[0], args.eps,
        *(0 if t is None else t.stride(0) for t in (args.x, args.residual, *weights, *[None] * absent, args.up)),
        *widths, *[0] * absent,
    )  # fmt: skip
    rounds_result = (("result", norm.dtype),) if norm.dtype in ("float16", "bfloat16") else ()
    # Far from zero, an fp32 result shows the last bits of the mean.
    refines = norm.centred and dtype == torch.float32 and "centre" not in dict(norm.roundings)
    passes = norm.branch, norm.centred, refines, variant.norm
    constants = {
        "LINEARS": len(weights), "K": depth, "PASSES": sum(bool(wanted) << i for i, wanted in enumerate(passes)),
        "CENTRED": norm.centred, "OFFSET": norm.offset,
        "ROUNDS": pack_roundings(POINTS, norm.roundings + rounds_result), "FACTOR": norm.branch_factor,
        "BRANCH_EPS": norm.branch_eps if norm.branch else None, "BRANCH_OFFSET": branch.offset,
        "BRANCH_ROUNDS": pack_roundings(POINTS, branch.roundings), "ACTIVATION": variant.activation,
        "TF32": variant.tf32 and target.has_tf32 and dtype == torch.float32,
        "PDL": "launch_pdl" in options, "PREFETCH": args.after is not None,
        "ROWS": tile.rows, "BLOCK": tile.block, "DEPTH_BLOCK": plan.depth,
        "LOOPS": tiles > (tile.programs or tiles),
    }  # fmt: skip
    return Call(linear_decode, min(tiles, tile.programs or tiles), options, arguments, constants)


def _coarse(plan: ProductPlan, width: int, depth: int) -> ProductPlan:
    """The interpreter takes milliseconds for each step of a program, and a real model would have millions."""
    if width <= MOST_INTERPRETED_TILES * plan.tile.block:
        return plan
    step = min(max(power_of_two(depth), 16), 1024)
    return ProductPlan(dataclasses.replace(plan.tile, block=min(power_of_two(width // 2), 1024)), step)


def _large_batch(*inputs: Any) -> list[Tensor]:
    with without_autocast(inputs[0].device):
        return definition.forward(*_parsed(inputs), inputs[-1])


direct_op("decode_kernel", SCHEMA, _allocate, _plan, _large_batch)
