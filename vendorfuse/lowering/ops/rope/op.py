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
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import Size, guard_or_true, hint

MAX_HEADS = 2**31  # the kernels count them in 32 bits
LAUNCH_BYTES = 2**23  # what an H200 moves in the time of one more launch


def standard(args: RopeArgs, config: RopeConfig) -> RopeArgs:
    """With x permuted, and real tables that have one dim of columns."""
    x, cos, sin = args.x.permute(config.permutation) if config.permutation else args.x, args.cos, args.sin
    if cos is not None and config.matrices:
        (a, c), (b, d) = (column.unbind(-1) for column in torch.broadcast_tensors(cos, sin))
        cos, sin = torch.stack([a, d], -1).flatten(-2), torch.stack([-b, c], -1).flatten(-2)
    elif cos is not None and cos.is_complex():
        cos = torch.view_as_real(cos.resolve_conj()).flatten(-2)
    return RopeArgs(x, cos, sin, None if args.weight is None else args.weight.flatten(), args.eps)


def reference(args: RopeArgs, config: RopeConfig) -> list[Tensor]:
    return [layout.in_order(rotated(standard(args, config), config), config.order or range(args.x.dim()))]


def spread_over(shape: Sequence[Size], args: RopeArgs) -> RopeArgs:
    """With the tables spread over the leading dims of this shape."""
    tables = [layout.with_dense_rows(args.cos)] if args.sin is None else layout.with_equal_strides(args.cos, args.sin)
    cos, sin = layout.padded([table.expand(*shape[:-1], -1) for table in layout.present(tables)], 2)
    return args._replace(cos=cos, sin=sin)


def broadcast(args: RopeArgs, config: RopeConfig) -> RopeArgs:
    args = standard(args, config)
    return spread_over(args.x.shape, args)


def walking_in(order: Sequence[int], args: RopeArgs) -> tuple[RopeArgs, list[int]]:
    """The tensors with their dims in this order, but a head's last; and the order that this comes to."""
    order = [dim for dim in order if dim != len(order) - 1] + [len(order) - 1]
    x, cos, sin = (None if t is None else layout.permuted(t, order) for t in (args.x, args.cos, args.sin))
    return args._replace(x=x, cos=cos, sin=sin), order


def backward(args: RopeArgs, wanted: plan.RopeBackwardConfig, dy: Tensor, tag: CompileTag) -> list[Tensor | None]:
    """The gradients of x and of the weight."""
    if gradients.need_reference(dy):
        return rotated_gradients(args, wanted.rope, dy)
    args, order = walking_in(layout.dim_order(args.x), args)
    results = plan.BACKWARD(plan.BackwardArgs(layout.permuted(dy, order), *args), wanted, tag)
    return layout.padded([layout.unpermuted(results[0], order), *results[1:]], 2)


class _Function(torch.autograd.Function):
    """The forward walks in the order of its result, and the backward in that of x."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        args, (config, tag) = RopeArgs(*inputs[:-2]), inputs[-2:]
        ctx.save_for_backward(args.x if config.normed else None, args.cos, args.sin, args.weight)
        ctx.state = args.eps, config, tag, args.x.dtype, layout.dim_order(args.x)
        args, order = walking_in(config.order or layout.dim_order(args.x), args)
        return layout.unpermuted(plan.FORWARD(args, config, tag)[0], order)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        eps, config, tag, dtype, order = ctx.state
        args = RopeArgs._make([*ctx.saved_tensors, eps])
        if args.x is None:  # without a norm, only its layout matters
            x = torch.empty_permuted(dy.shape, order, dtype=dtype, device=dy.device)
            args = args._replace(x=x.requires_grad_(torch.is_grad_enabled()))
        wanted = plan.RopeBackwardConfig(config, RopeArgs(*ctx.needs_input_grad[:-2]).weight)
        dx, dweight = backward(args, wanted, dy, tag)
        return *RopeArgs(x=dx, weight=dweight, eps=None), None, None


def why_unsupported(args: RopeArgs, config: RopeConfig, target: Target) -> str | None:
    *leading, width = args.x.shape
    if guard_or_true(math.prod(leading) >= MAX_HEADS):
        return f"it may have {MAX_HEADS} heads or more"
    return target.why_too_many(math.prod(leading), held=width)


def why_tables_cost_more(args: RopeArgs, config: RopeConfig) -> str | None:
    """Those whose columns lie apart are copied first. That must cost less than the read of x that we save."""
    if not config.interleaved or args.sin is None or (hint(args.cos.stride(-1)) == 1 and not config.matrices):
        return None
    copied, saved = (hint(tensor.numel()) * tensor.itemsize for tensor in (args.cos, args.x))
    return "its tables would have to be copied, for too few heads" if 4 * copied + LAUNCH_BYTES > saved else None


def estimate(args: RopeArgs, config: RopeConfig, target: Target, trains: bool) -> float | str:
    if hint(args.x.stride(-1)) != 1:
        return "the normalised axis is not innermost in memory"
    return why_tables_cost_more(args, config) or 1.0


def splits(args: RopeArgs, config: RopeConfig) -> Iterator[Split]:
    rank = args.x.dim()
    for dim, source in enumerate((config.permutation or range(rank))[:-1]):
        in_table = dim - rank - config.matrices
        yield Split(RopeArgs(x=source, cos=in_table, sin=in_table), dim)


def self_check_samples(args: RopeArgs, config: RopeConfig, target: Target) -> list[Sample]:
    width = hint(args.x.shape[-1])
    tokens = few_rows(4 * width)
    specs = with_shapes(args._replace(cos=None, sin=None), {"x": (tokens, 4, width), "weight": (width,)})

    def table(given: Tensor | None) -> TensorSpec | None:
        if given is None:
            return None
        columns = 2 * config.half if given.is_complex() or config.matrices else hint(given.shape[-1])
        return TensorSpec((tokens, 1, columns), given.dtype.to_real(), trained=False)

    config = replace(config, order=None, permutation=None, matrices=False)
    return [Sample(config, specs._replace(cos=table(args.cos), sin=table(args.sin)))]


def example(rotated_share: float, rows: int, width: int, dtype: torch.dtype, interleaved: bool = False) -> Sample:
    heads, half = math.gcd(rows, 8), max(int(width * rotated_share) // 2, 1)
    table = TensorSpec((rows // heads, 1, 2 * half), torch.float32 if interleaved else dtype, trained=False)
    x, weight = TensorSpec((rows // heads, heads, width), dtype), TensorSpec((width,), dtype)
    return Sample(RopeConfig(half=half, interleaved=interleaved), RopeArgs(x, table, table, weight, eps=1e-6))


def _complex_example(rows: int, width: int, dtype: torch.dtype) -> Sample:
    full = example(0.5, rows, width, dtype, interleaved=True)
    return Sample(replace(full.config, normed=False), RopeArgs(full.args.x, full.args.cos))  # type: ignore[call-arg]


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
        estimate=estimate,
        splits=splits,
        self_check_samples=self_check_samples,
        examples=lambda target: [
            Example("rms_norm+rope", functools.partial(example, 1.0), 128, MAX_HEAD_WIDTH),
            Example("rms_norm+rope (partial)", functools.partial(example, 0.5), 128, MAX_HEAD_WIDTH),
            Example(
                "rms_norm+rope (interleaved)", functools.partial(example, 1.0, interleaved=True), 128, MAX_HEAD_WIDTH
            ),
            Example("rope (complex, partial)", _complex_example, 128, MAX_HEAD_WIDTH),
        ],
    )
)
