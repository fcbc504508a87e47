"""What `launch` gives, from the definition."""

import math

from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.fused_op import rounded
from vendorfuse.lowering.vector_norm import definition
from vendorfuse.lowering.vector_norm.axes import Axes
from vendorfuse.lowering.vector_norm.definition import VectorNorm


def forward(x: Tensor, training: bool, encoded: str, build: str) -> list[Tensor]:
    variant = VectorNorm.decode(encoded)
    results = [definition.forward(x, variant)]
    if training and math.isinf(variant.p):
        magnitude = x.float().abs()
        total = (magnitude.amax if variant.p > 0 else magnitude.amin)(variant.dims, True)
        results += [total.squeeze(variant.dims), (magnitude == total).sum(variant.dims).float()]
    elif training:
        terms = rounded(variant.roundings, "term", x.float().abs() ** variant.p)
        results += [rounded(variant.roundings, "sum", terms.sum(variant.dims))]
    return list(map(gradients.dense, results))


def backward(x: Tensor, dy: Tensor, statistics: list[Tensor], encoded: str, build: str) -> Tensor:
    with gradients.inside_op():
        (found,) = gradients.by_definition(lambda x: [definition.forward(x, VectorNorm.decode(encoded))], [x], [dy])
    dx = layout.in_order(gradients.dense(found), layout.dim_order(x))
    return dx if Axes.of(x, dx, kept=dy.dim()) else dx.contiguous()
