"""The kernel op of attention, for tensors in the standard layout."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.layout import alignment, cdiv
from vendorfuse.lowering.ops.attention import reference
from vendorfuse.lowering.ops.attention.config import AttentionArgs, AttentionConfig, HeadConfig
from vendorfuse.lowering.ops.attention.layouts import strides
from vendorfuse.lowering.runtime import pdl
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import AttentionPlan, AttentionShape, power_of_two
from vendorfuse.torch_compat.sizes import hint

_ASSERTING = ("debug", True), ("sanitize_overflow", False)  # as Inductor builds its own kernels


def _plan(args: AttentionArgs, config: AttentionConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.attention.decode import attention_join

    axes, (keys, values), out = config.axes, args.caches, args.out
    shape = AttentionShape(
        tokens=hint(out.shape[0]) * axes.tokens,
        heads=hint(out.shape[0]) * axes.heads,
        rows=axes.group * axes.tokens,
        slots=hint(keys.shape[2]),
        width=max(axes.width, axes.value_width),
        itemsize=max(keys.itemsize, values.itemsize, out.itemsize),
    )
    settings, uses_pdl = target.attention(shape), pdl.is_available(target, out.device)
    if settings.splits == 1:
        return [pdl.applied(_decode(args, config, settings, (None, None, None)), uses_pdl)]

    queries = math.prod(out.shape[:-1])
    parts = out.new_empty((queries, settings.splits, axes.value_width), dtype=torch.float32)
    partial = parts, parts.new_empty(parts.shape[:2]), parts.new_empty(parts.shape[:2])
    programs = queries * cdiv(axes.value_width, settings.join.block)
    join = launch_tiles(
        attention_join, programs, settings.join, *partial, out, programs, *strides(out, 3),
        HEADS=axes.heads * axes.group, TOKENS=axes.tokens, VALUE_WIDTH=axes.value_width, SPLITS=settings.splits,
        EMPTY_IS_ZERO=config.empty_is_zero,
    )  # fmt: skip
    return [pdl.applied(launch, uses_pdl) for launch in (_decode(args, config, settings, partial), join)]


def _decode(args: AttentionArgs, config: AttentionConfig, settings: AttentionPlan, partial: tuple[Any, ...]) -> Launch:
    from vendorfuse.kernels.attention.decode import attention_decode

    axes, masking, (keys, values), tile = config.axes, config.masking, args.caches, settings.tile
    programs = args.out.shape[0] * axes.heads * cdiv(axes.group * axes.tokens, tile.rows) * settings.splits
    is_filled = args.mask is not None and args.mask.dtype == torch.bool
    if args.key_cache is not None:
        tile = replace(tile, options=tile.options + _ASSERTING)
    return launch_tiles(
        attention_decode, programs, tile,
        args.q, keys, values, args.k, args.v, args.position, args.cos, args.sin, args.q_weight, args.k_weight,
        args.mask, args.bias, args.sinks, args.first, args.last, args.out, *partial, programs, keys.shape[2],
        *(stride for tensor in (args.q, keys, values, args.k, args.v) for stride in strides(tensor, 3)),
        *strides(args.position, 2), *strides(args.cos, 3), *strides(args.mask, 4), *strides(args.bias, 4),
        *strides(args.first, 1), *strides(args.out, 3),
        HEADS=axes.heads, GROUP=axes.group, TOKENS=axes.tokens, WIDTH=axes.width, VALUE_WIDTH=axes.value_width,
        SCALE=config.scale, CAP=config.cap, EMPTY_IS_ZERO=config.empty_is_zero,
        FILL=masking.fill_value if is_filled else None,
        INVERTED=masking.inverted, BIAS_LAST=masking.bias_last,
        MASK_BY_ROW=_differs_by_row(args.mask), BIAS_BY_ROW=_differs_by_row(args.bias),
        CONSECUTIVE=config.consecutive, WRAPS=config.wraps, INTERLEAVED=config.interleaved,
        PAIRED=args.cos is not None and hint(args.cos.shape[-1]) == max(config.q.half, config.k.half),
        **_head_constants("Q", config.q), **_head_constants("K", config.k),
        ALIGN=alignment(*strides(keys, 3), *strides(values, 3)), NEW_ROWS=power_of_two(axes.tokens),
        COLUMNS=max(power_of_two(axes.width), 16), VALUE_COLUMNS=max(power_of_two(axes.value_width), 16),
        SPLITS=settings.splits, PREFETCH=settings.prefetch,
    )  # fmt: skip


def _differs_by_row(term: Tensor | None) -> bool:
    return any(map(hint, strides(term, 3)[1:]))


def _head_constants(prefix: str, head: HeadConfig) -> dict[str, Any]:
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.norm.steps import POINTS

    constants = {"EPS": head.eps, "OFFSET": head.offset, "ROUNDS": pack_roundings(POINTS, head.roundings)}
    return {f"{prefix}_{name}": value for name, value in (constants | {"HALF": head.half}).items()}


DECODE = KernelOp(
    name="attention_kernel",
    args=AttentionArgs,
    allocate=lambda args, config: [],
    plan=_plan,
    reference=reference.attention,
    replayed=True,
)
