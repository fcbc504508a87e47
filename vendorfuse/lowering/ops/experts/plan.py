"""The kernel op of the experts: the router, the gate and up, the down projection, and each token's sum."""

import math

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.ops import quantization
from vendorfuse.lowering.ops.experts.config import ExpertsArgs, ExpertsConfig, reference
from vendorfuse.lowering.ops.gemv.plan import join_launch
from vendorfuse.lowering.runtime import pdl
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint


def _allocate(args: ExpertsArgs, config: ExpertsConfig) -> list[Tensor]:
    return [args.x.new_empty(args.x.shape, dtype=named_dtype(config.result_dtype, args.x.dtype))]


def _plan(args: ExpertsArgs, config: ExpertsConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.linear.experts import experts_route

    (y,), x, top_k = results, args.x, config.top_k(args)
    pairs, launches = args.tokens * top_k, []
    if router := config.router:
        chosen = x.new_empty(pairs, dtype=torch.int64), x.new_empty(pairs, dtype=torch.float32)
        launches.append(launch_tiles(
            experts_route, pairs, target.experts_router(args.choices), args.logits, *chosen, pairs,
            CHOICES=args.choices, TOP_K=top_k, RENORMALISED=router.renormalised, ROUNDING=router.rounding,
        ))  # fmt: skip
        args = args._replace(indices=chosen[0], routing=chosen[1])

    hidden = x.new_empty((pairs, config.shape(args, "down").depth), dtype=named_dtype(config.dtype, x.dtype))
    terms = x.new_empty((top_k, *y.shape), dtype=torch.float32)
    launches += [
        _product(args, config, "gate", x, hidden, target),
        _product(args, config, "down", hidden, terms, target),
        join_launch(terms, y, target, addend=args.addend),
    ]
    return [pdl.applied(launch, pdl.is_available(target, x.device)) for launch in launches]


def _product(args: ExpertsArgs, config: ExpertsConfig, name: str, x: Tensor, y: Tensor, target: Target) -> Launch:
    from vendorfuse.kernels.linear.experts import experts_decode

    shape, gating, found = config.shape(args, name), config.gating, config.quantization_of(name)
    settings, is_down = target.experts_product(shape, config.candidate or 0), name == "down"
    interleaved, up = gating.interleaved and not is_down, "gate" if args.up is None else "up"
    width, pairs = hint(y.shape[-1]), args.tokens * config.top_k(args)
    w_strides, up_strides = ([*map(hint, config.matrices(args, each).stride())] for each in (name, up))
    outer = 2 if shape.by_column else 1
    return launch_tiles(
        experts_decode, pairs * cdiv(width * (1 + interleaved), settings.tile.block), settings.tile,
        x, args.indices, args.routing, *args.linear(name),
        *(args.linear(up) if shape.gated else [None] * 4), y, pairs,
        EXPERTS=hint(args.gate.shape[0]), CHOICES=args.choices, TOP_K=config.top_k(args), WIDTH=width, N=shape.width,
        K=shape.depth, X_ROW=hint(x.stride(0)), W_STACK=w_strides[0], W_ROW=w_strides[outer], UP_STACK=up_strides[0],
        UP_ROW=up_strides[outer], BLOCKS=math.prod(found.blocks(shape.width, shape.depth)) if found else 0,
        GATE_HALF=gating.gate_half, INTERLEAVED=interleaved, ACTIVATION=None if is_down else gating.activation,
        GATE_LOW=gating.gate_limits[0], GATE_HIGH=gating.gate_limits[1], UP_LOW=gating.up_limits[0],
        UP_HIGH=gating.up_limits[1], UP_OFFSET=gating.up_offset, DEPTH_BLOCK=settings.depth, BY_COLUMN=shape.by_column,
        ZERO_MASKED=not target.honours_other and shape.depth % settings.depth != 0,
        **quantization.kernel_constants(found, shape.depth, settings, target),
    )  # fmt: skip


EXPERTS = KernelOp(
    name="experts_kernel", args=ExpertsArgs, allocate=_allocate, plan=_plan, reference=reference, replayed=True
)
