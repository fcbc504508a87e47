"""The record of the norm with the rotary embedding, and the layout and autograd around its kernels."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.rope import plan
from vendorfuse.lowering.ops.rope.config import MAX_HEAD_WIDTH, RopeArgs, RopeConfig, rotated, rotated_gradients
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.samples import Example, Sample, TensorSpec, few_rows, with_shapes
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import guard_or_true, hint

MAX_HEADS = 2**31  # the kernels count them in 32 bits


def _permuted(args: RopeArgs, config: RopeConfig) -> RopeArgs:
    x = args.x.permute(config.permutation) if config.permutation else args.x
    return args._replace(x=x, weight=None if args.weight is None else args.weight.flatten())


def reference(args: RopeArgs, config: RopeConfig) -> list[Tensor]:
    return [layout.in_order(rotated(_permuted(args, config), config), config.order or range(args.x.dim()))]


def broadcast(args: RopeArgs, config: RopeConfig) -> RopeArgs:
    """With x permuted, and the tables spread over its leading dims."""
    args = _permuted(args, config)
    cos, sin = (table.expand(*args.x.shape[:-1], -1) for table in layout.with_equal_strides(args.cos, args.sin))
    return args._replace(cos=cos, sin=sin)


def walking_in(order: Sequence[int], args: RopeArgs) -> tuple[RopeArgs, list[int]]:
    """The tensors with their dims in this order, but a head's last; and the order that this comes to."""
    order = [dim for dim in order if dim != len(order) - 1] + [len(order) - 1]
    x, cos, sin = (layout.permuted(tensor, order) for tensor in (args.x, args.cos, args.sin))
    return args._replace(x=x, cos=cos, sin=sin), order


class _Function(torch.autograd.Function):
    """The forward walks in the order of its result, and the backward in that of x."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        args, (config, tag) = RopeArgs(*inputs[:-2]), inputs[-2:]
        ctx.save_for_backward(args.x, args.cos, args.sin, args.weight)
        ctx.state = args.eps, config, tag
        args, order = walking_in(config.order or layout.dim_order(args.x), args)
        return layout.unpermuted(plan.FORWARD(args, config, tag)[0], order)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        eps, config, tag = ctx.state
        args = RopeArgs._make([*ctx.saved_tensors, eps])
        if gradients.need_reference(dy):
            dx, dweight = rotated_gradients(args, config, dy)
        else:
            args, order = walking_in(layout.dim_order(args.x), args)
            wanted = plan.RopeBackwardConfig(config, RopeArgs(*ctx.needs_input_grad[:-2]).weight)
            results = plan.BACKWARD(plan.BackwardArgs(layout.permuted(dy, order), *args), wanted, tag)
            dx, dweight = layout.padded([layout.unpermuted(results[0], order), *results[1:]], 2)
        return *RopeArgs(x=dx, cos=None, sin=None, weight=dweight, eps=None), None, None


def why_unsupported(args: RopeArgs, config: RopeConfig, target: Target) -> str | None:
    *leading, width = args.x.shape
    if guard_or_true(math.prod(leading) >= MAX_HEADS):
        return f"it may have {MAX_HEADS} heads or more"
    return target.why_too_many(math.prod(leading), held=width)


def _estimate(args: RopeArgs, config: RopeConfig, target: Target, trains: bool) -> float | str:
    return 1.0 if hint(args.x.stride(-1)) == 1 else "the normalised axis is not innermost in memory"


def _splits(args: RopeArgs, config: RopeConfig) -> Iterator[Split]:
    rank = args.x.dim()
    for dim, source in enumerate((config.permutation or range(rank))[:-1]):
        yield Split(RopeArgs(x=source, cos=dim - rank, sin=dim - rank), dim)


def self_check_samples(args: RopeArgs, config: RopeConfig, target: Target) -> list[Sample]:
    width = hint(args.x.shape[-1])
    tokens = few_rows(4 * width)
    table = tokens, 1, hint(args.cos.shape[-1])
    specs = with_shapes(args, {"x": (tokens, 4, width), "cos": table, "sin": table, "weight": (width,)})
    specs = specs._replace(cos=specs.cos._replace(trained=False), sin=specs.sin._replace(trained=False))
    return [Sample(replace(config, order=None, permutation=None), specs)]


def example(rotated_share: float, rows: int, width: int, dtype: torch.dtype) -> Sample:
    heads, half = math.gcd(rows, 8), max(int(width * rotated_share) // 2, 1)
    table = TensorSpec((rows // heads, 1, 2 * half), dtype, trained=False)
    x, weight = TensorSpec((rows // heads, heads, width), dtype), TensorSpec((width,), dtype)
    return Sample(RopeConfig(half=half), RopeArgs(x, table, table, weight, eps=1e-6))


ROPE = register(
    FusedOp(
        name="rope",
        kernel="rope_forward",
        args=RopeArgs,
        config=RopeConfig,
        reference=reference,
        implementation=lambda args, config, tag: [_Function.apply(*broadcast(args, config), config, tag)],
        kernel_ops=(plan.FORWARD, plan.BACKWARD),
        has_backward=True,
        why_unsupported=why_unsupported,
        estimate=_estimate,
        splits=_splits,
        self_check_samples=self_check_samples,
        examples=lambda target: [
            Example("rms_norm+rope", functools.partial(example, 1.0), 128, MAX_HEAD_WIDTH),
            Example("rms_norm+rope (partial)", functools.partial(example, 0.5), 128, MAX_HEAD_WIDTH),
        ],
    )
)
