"""The rope op on two streams of tokens, each with its own norm, which it writes into their concatenation."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import layout
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.rope import op as rope
from vendorfuse.lowering.ops.rope import plan
from vendorfuse.lowering.ops.rope.config import (
    MAX_HEAD_WIDTH,
    RopeCatArgs,
    RopeCatConfig,
    cat_shape,
    cut_apart,
    rotated_cat,
)
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.samples import Example, Sample
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint


def _broadcast(args: RopeCatArgs, config: RopeCatConfig) -> RopeCatArgs:
    first, second = args.streams
    first, second = rope.standard(first, config.rope), rope.standard(second._replace(cos=None, sin=None), config.rope)
    shape = cat_shape(RopeCatArgs.of(first, second), config.dim)
    return RopeCatArgs.of(rope.spread_over(shape, first), second)


def _reference(args: RopeCatArgs, config: RopeCatConfig) -> list[Tensor]:
    return [layout.in_order(rotated_cat(_broadcast(args, config), config), config.rope.order or range(args.x.dim()))]


class _Function(torch.autograd.Function):
    """The backward is that of the rope op, once for each stream."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        args, (config, tag) = RopeCatArgs(*inputs[:-2]), inputs[-2:]
        ctx.save_for_backward(*args[:-1])
        ctx.state = args.eps, config, tag
        (first, order), (second, _) = (
            rope.walking_in(config.rope.order or range(args.x.dim()), s) for s in args.streams
        )
        (y,) = plan.CAT(RopeCatArgs.of(first, second), replace(config, dim=order.index(config.dim)), tag)
        return layout.unpermuted(y, order)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        eps, config, tag = ctx.state
        streams = cut_apart(RopeCatArgs._make([*ctx.saved_tensors, eps]), config.dim)
        parts = dy.split([stream.x.shape[config.dim] for stream in streams], config.dim)
        (dx, dweight), (dx2, dweight2) = (
            rope.backward(stream, plan.RopeBackwardConfig(config.rope, needs.weight), part, tag)
            if needs.x or needs.weight
            else (None, None)
            for stream, needs, part in zip(streams, RopeCatArgs(*ctx.needs_input_grad[:-2]).streams, parts)
        )
        return *RopeCatArgs(dx, dx2, weight=dweight, weight2=dweight2, eps=None), None, None


def _why_unsupported(args: RopeCatArgs, config: RopeCatConfig, target: Target) -> str | None:
    if not target.masks_safely:
        return f"its tiles would pass the end of a stream, which {target.name} does not allow"
    if args.x.dim() > 4:
        return "it has more than 4 dims"
    if hint(args.x2.numel()) == 0:
        return "it is empty"
    return next(filter(None, (rope.why_unsupported(stream, config.rope, target) for stream in args.streams)), None)


def _estimate(args: RopeCatArgs, config: RopeCatConfig, target: Target, trains: bool) -> float | str:
    return rope.estimate(max(args.streams, key=lambda stream: hint(stream.x.numel())), config.rope, target, trains)


def _splits(args: RopeCatArgs, config: RopeCatConfig) -> Iterator[Split]:
    for cut, dim in rope.splits(args.streams[0], config.rope):
        if dim != config.dim:
            yield Split(RopeCatArgs.of(cut, cut), dim)


def _joined(first: Any, second: Any) -> Sample:
    """Two samples of the rope op, along their tokens."""
    tokens = first.args.x.shape[0] + second.args.x.shape[0]
    cos, sin = (
        table and table._replace(shape=(tokens, *table.shape[1:])) for table in (first.args.cos, first.args.sin)
    )
    return Sample(RopeCatConfig(first.config, 0), RopeCatArgs.of(first.args._replace(cos=cos, sin=sin), second.args))


def _self_check_samples(args: RopeCatArgs, config: RopeCatConfig, target: Target) -> list[Sample]:
    return [_joined(*(rope.self_check_samples(stream, config.rope, target)[0] for stream in args.streams))]


def _example(rotates: bool, rows: int, width: int, dtype: torch.dtype) -> Sample:
    image = rope.example(1.0, rows, width, dtype, interleaved=rotates)
    if not rotates:
        image = Sample(image.config, image.args._replace(cos=None, sin=None))
    text = image.args.x._replace(shape=(3, *image.args.x.shape[1:]))
    return _joined(Sample(image.config, image.args._replace(x=text)), image)


def _examples(target: Target) -> Iterator[Example]:
    if target.masks_safely:
        yield Example("rms_norm+rms_norm+cat", functools.partial(_example, False), 64, MAX_HEAD_WIDTH)
        yield Example("rms_norm+rms_norm+cat+rope", functools.partial(_example, True), 128, MAX_HEAD_WIDTH)


ROPE_CAT = register(
    FusedOp(
        name="concatenated_rope",
        kernel="rope_cat",
        args=RopeCatArgs,
        config=RopeCatConfig,
        reference=_reference,
        implementation=lambda args, config, tag: [_Function.apply(*_broadcast(args, config), config, tag)],
        kernel_ops=(plan.CAT, plan.BACKWARD),
        has_backward=True,
        why_unsupported=_why_unsupported,
        estimate=_estimate,
        splits=_splits,
        self_check_samples=_self_check_samples,
        examples=_examples,
    )
)
