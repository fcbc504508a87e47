"""`torch.ops.vendorfuse.rope`: layout and autograd around the kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.availability import kernels_apply
from vendorfuse.lowering.fused_op import composite_op
from vendorfuse.lowering.rope import definition
from vendorfuse.lowering.rope.definition import Rope

MAX_HEADS = 2**31  # the kernels count them in 32 bits


def heads_last(order: Sequence[int]) -> list[int]:
    return [dim for dim in order if dim != len(order) - 1] + [len(order) - 1]


class _Kernels(torch.autograd.Function):
    """The forward walks in the order of its result, and the backward in that of x."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, variant: Rope, build: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight, cos, sin)
        ctx.settings = eps, variant, build
        order = heads_last(variant.order or layout.dim_order(x))
        x, cos, sin = (layout.permuted(tensor, order) for tensor in (x, cos, sin))
        y = torch.ops.vendorfuse.rope_forward(x, weight, cos, sin, eps, variant.encode(), build)
        return layout.unpermuted(y, order)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        eps, variant, build = ctx.settings
        if gradients.need_definition(dy):
            dx, dw = gradients.by_definition(
                lambda x, weight: [definition.forward(x, weight, cos, sin, eps, variant)], [x, weight], [dy]
            )
        else:
            order = heads_last(layout.dim_order(x))
            x, cos, sin, dy = (layout.permuted(tensor, order) for tensor in (x, cos, sin, dy))
            needs_dw = ctx.needs_input_grad[1]
            results = torch.ops.vendorfuse.rope_backward(
                x, weight, cos, sin, dy, eps, needs_dw, variant.encode(), build
            )
            dx, dw = layout.unpermuted(results[0], order), results[1] if needs_dw else None
        return dx, dw, None, None, None, None, None


@composite_op("rope", "Tensor x, Tensor? weight, Tensor cos, Tensor sin, float eps")
def rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, encoded: str, build: str
) -> list[Tensor]:
    """The tables get no gradient."""
    variant = Rope.decode(encoded)
    x = x.permute(variant.permutation) if variant.permutation else x
    weight = None if weight is None else weight.flatten()
    if not kernels_apply(variant, build, x, weight, cos, sin) or math.prod(x.shape[:-1]) >= MAX_HEADS:
        return [layout.in_order(definition.forward(x, weight, cos, sin, eps, variant), variant.order or range(x.dim()))]
    cos, sin = (table.expand(*x.shape[:-1], -1) for table in layout.with_equal_strides(cos, sin))
    return [_Kernels.apply(x, weight, cos, sin, eps, variant, build)]
