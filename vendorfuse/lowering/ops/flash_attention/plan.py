"""The kernel ops of attention for many queries, for tensors in the standard layout."""

import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import alignment, cdiv, dim_order, is_aligned, padded
from vendorfuse.lowering.ops.attention.layouts import strides
from vendorfuse.lowering.ops.flash_attention import reference
from vendorfuse.lowering.ops.flash_attention.config import BackwardArgs, FlashArgs, FlashConfig, padded_length
from vendorfuse.lowering.runtime import availability
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, Tiled, launch
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.flash import FlashShape
from vendorfuse.lowering.targets.plans import Tile, power_of_two
from vendorfuse.torch_compat.sizes import Size, hint

TOKENS_OUTER, HEADS_OUTER = (0, 2, 1, 3), (0, 1, 2, 3)


def _empty(shape: tuple[Size, ...], tokens_outer: bool, dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.empty_permuted(shape, TOKENS_OUTER if tokens_outer else HEADS_OUTER, dtype=dtype, device=like.device)


def _allocate_forward(args: FlashArgs, config: FlashConfig) -> list[Tensor]:
    """The result and, if it saves, `rest` and `lse`."""
    shape = *args.q.shape[:3], args.values.shape[3]
    out = _empty(shape, config.tokens_outer, args.q.dtype, args.q)
    if not config.saves:
        return [out]
    rest = _empty(shape, config.tokens_outer, torch.bfloat16, args.q)  # it would underflow in float16
    return [out, rest, args.q.new_empty(shape[:3], dtype=torch.float32)]


def _allocate_backward(args: BackwardArgs, config: FlashConfig) -> list[Tensor]:
    """The gradients of q, the keys and the values; each row's sum of out * dout; and perhaps that of the scores."""

    def gradient(of: Tensor, parts: int, dtype: torch.dtype) -> Tensor:
        shape = of.shape[0], of.shape[1] * parts, *of.shape[2:]
        return _empty(shape, dim_order(of) != HEADS_OUTER or hint(of.shape[1]) == 1, dtype, of)

    dtype = torch.float32 if config.wide_gradients else args.q.dtype
    results = [gradient(args.q, 1, args.q.dtype), *(gradient(of, config.parts, dtype) for of in args[1:3])]
    results.append(torch.empty_like(args.lse))
    if config.scores_gradient:
        shape = *args.q.shape[:3], padded_length(args.keys.shape[2])
        results.append(args.q.new_empty(shape, dtype=torch.float32))
    return results


def shape_of(args: FlashArgs | BackwardArgs, config: FlashConfig) -> FlashShape:
    return FlashShape(
        heads=hint(args.q.shape[0]) * hint(args.q.shape[1]),
        group=config.axes.group,
        slots=hint(args.keys.shape[2]),
        width=max(config.axes.width, config.axes.value_width),
        itemsize=named_dtype(config.dtype, args.q.dtype).itemsize,
        has_terms=args.bias is not None or (args.mask is not None and not config.mask_is_runs),
    )


def backward_parts(target: Target, shape: FlashShape) -> int:
    """How many programs share the query heads of a group, so that few heads of keys still fill the card."""
    programs = shape.heads // shape.group * cdiv(shape.slots, target.flash_backward(shape)[1].rows)
    divisors = (count for count in range(1, shape.group + 1) if shape.group % count == 0)
    return next((count for count in divisors if count * programs >= 3 * target.cores), shape.group)


def _plan_forward(args: FlashArgs, config: FlashConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.attention.forward import attention_forward

    tile = target.flash_forward(shape_of(args, config))
    programs = math.prod(args.q.shape[:2]) * cdiv(args.q.shape[2], tile.rows)
    own = [*_tiled(target, tile, args.keys, args.values), args.sinks, *padded(results, 3)]
    constants = {"EMPTY_IS_ZERO": not config.is_written_out}
    return [_launch(attention_forward, programs, tile, args, config, own, results[:1], constants)]


def _plan_backward(args: BackwardArgs, config: FlashConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.attention.backward import attention_backward, attention_backward_keys

    dq, dkeys, dvalues, delta, *dscores = results
    constants: dict[str, Any] = {
        "REPLACES": _fill(args, config) is not None and config.is_written_out and not config.masking.added
    }
    # Where a bias is trained, SDPA may compute in float32 throughout.
    constants["IN_TWO_PARTS"] = config.scores_gradient and not config.is_written_out and dq.itemsize == 2
    tile, of_keys = target.flash_backward(shape_of(args, config))
    programs = math.prod(args.q.shape[:2]) * cdiv(args.q.shape[2], tile.rows)
    own = [*_tiled(target, tile, args.keys, args.values), args.out, args.rest, args.lse, args.dout, delta, dq]
    own += padded(dscores, 1)
    first = _launch(attention_backward, programs, tile, args, config, own, [args.out, args.dout, dq], constants)

    programs = math.prod(dkeys.shape[:2]) * cdiv(args.keys.shape[2], of_keys.rows)
    own = [*_tiled(target, of_keys, args.q, args.dout), args.key_runs, args.lse, args.dout, delta, dkeys, dvalues]
    strided, constants = [args.dout, dkeys, dvalues], constants | {"PARTS": config.parts}
    return [first, _launch(attention_backward_keys, programs, of_keys, args, config, own, strided, constants)]


def _tiled(target: Target, tile: Tile, *tensors: Tensor) -> list[Any]:
    """For the tensors that a kernel loads in its loop. At a width of 128, TMA saves an H100's forward 13%."""

    def is_addressable(tensor: Tensor) -> bool:
        steps = (
            hint(step) * tensor.itemsize for size, step in zip(tensor.shape[:3], tensor.stride()) if hint(size) > 1
        )
        return is_aligned(tensor) and all(0 < step < 2**40 and step % 16 == 0 for step in steps)

    has_tma = target.has_tma and availability.runs_on_own_hardware(target, tensors[0].device)
    if not (has_tma and all(tensor.itemsize == 2 and is_addressable(tensor) for tensor in tensors)):
        return [None] * len(tensors)
    return [Tiled(t, (1, 1, tile.block, max(power_of_two(hint(t.shape[3])), 16)), in_gluon=False) for t in tensors]


def _launch(
    kernel: Any, programs: Size, tile: Tile, args: FlashArgs | BackwardArgs, config: FlashConfig,
    own: list[Any], strided: list[Any], constants: dict[str, Any],
) -> Launch:  # fmt: skip
    """`own` are this kernel's tensors, and `strided` those of them whose strides it takes."""
    axes, masking, slots = config.axes, config.masking, args.keys.shape[2]
    of_inputs, of_own = ([s for tensor in tensors for s in strides(tensor, 3)] for tensors in (args[:3], strided))
    of_terms = [*strides(args.mask, 3), *strides(args.bias, 3)]
    if max(hint(tensor.stride(2)) for tensor in (*args[:3], *strided)) * max(tile.rows, tile.block) >= 2**31:
        raise ValueError("its tokens lie too far apart in memory for offsets of 32 bits")
    batches, heads = (1, 1) if args.runs is None else args.runs.shape[:2]
    of_summary = 0 if hint(batches) == 1 else heads, 0 if hint(heads) == 1 else 1
    is_scale_free = config.cap is None and args.bias is None and 2**-20 <= config.scale <= 2**20
    return launch(
        kernel, (programs,), tile, *args[:5], args.runs, args.live, args.shifts, *own,
        args.q.shape[2], slots, *of_inputs, *of_terms, *of_summary, *of_own,
        HEADS=axes.heads, GROUP=axes.group, WIDTH=axes.width, VALUE_WIDTH=axes.value_width,
        SCALE=config.scale, CAP=config.cap, UNIT=config.scale if is_scale_free else 1.0, FILL=_fill(args, config),
        INVERTED=masking.inverted, BIAS_LAST=masking.bias_last, ADDED=masking.added,
        ALIGN=alignment(*of_inputs, *of_own), STAGES=dict(tile.options)["num_stages"], **constants,
    )  # fmt: skip


def _fill(args: FlashArgs | BackwardArgs, config: FlashConfig) -> float | None:
    """None unless the mask is boolean."""
    if args.live is None and (args.mask is None or args.mask.dtype != torch.bool):
        return None
    return config.masking.fill_value


FORWARD = KernelOp(
    name="flash_attention_forward",
    args=FlashArgs,
    allocate=_allocate_forward,
    plan=_plan_forward,
    reference=reference.forward,
    replayed=True,
)
BACKWARD = KernelOp(
    name="flash_attention_backward",
    args=BackwardArgs,
    allocate=_allocate_backward,
    plan=_plan_backward,
    reference=reference.backward,
    replayed=True,
)
