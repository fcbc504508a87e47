"""`torch.ops.vendorfuse.rms_norm`: broadcasting, layout and autograd around the kernels."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import layout
from vendorfuse.lowering.availability import backward_needs_definition, kernels_apply
from vendorfuse.lowering.fused_op import composite_op
from vendorfuse.lowering.rms_norm import definition
from vendorfuse.lowering.rms_norm.definition import RMSNorm


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None,
        eps: float, variant: RMSNorm, build: str, training: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        results = torch.ops.vendorfuse.rms_norm_forward(x, residual, weight, eps, training, variant.encode(), build)
        if training:
            scale = results.pop()
            ctx.save_for_backward(x if residual is None else results[1], weight, scale)
            ctx.set_materialize_grads(False)
            ctx.settings = eps, variant, build, x.dtype, None if residual is None else residual.dtype
        y, *stored_sum = results
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(*stored_sum)
        return y, *(y.detach() for _ in range(variant.readers - 1)), *stored_sum

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        h, weight, scale = ctx.saved_tensors
        eps, variant, build, x_dtype, residual_dtype = ctx.settings
        needs_dx, needs_dresidual, needs_dw = ctx.needs_input_grad[:3]
        dys = [grad for grad in grads[: variant.readers] if grad is not None]
        dsum = None if residual_dtype is None else grads[-1]

        if not dys:
            dx, dresidual, dw = dsum, dsum, None
        elif backward_needs_definition(*grads):
            dh, dw = definition.backward(h, weight, sum(dys[1:], dys[0]), eps, variant.offset)
            dx = dresidual = dh if dsum is None else dh + dsum
        else:
            dx_dtype = residual_dtype if needs_dresidual and not needs_dx else x_dtype
            other_dtype = residual_dtype if needs_dresidual and residual_dtype != dx_dtype else None
            results = torch.ops.vendorfuse.rms_norm_backward(
                h, weight, scale, dys, dsum, eps, variant.offset, dx_dtype, other_dtype, needs_dw, build
            )
            dw = results.pop() if needs_dw else None
            dx, dresidual = results[0], results[-1]
        wanted = [grad if needed else None for grad, needed in zip((dx, dresidual, dw), ctx.needs_input_grad)]
        return *wanted, None, None, None, None


def _over_last_dim(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, variant: RMSNorm, build: str
) -> list[Tensor]:
    if not kernels_apply(build, x, residual, weight):
        y, *stored_sum = definition.forward(x, residual, weight, eps, variant)
        return [y] * variant.readers + stored_sum
    count = variant.readers + (variant.sum_dtype is not None)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, residual, weight))
    if training and residual is not None and variant.sum_dtype is None:
        # The backward reads the sum, which takes half the memory of its two terms.
        variant = dataclasses.replace(variant, sum_dtype=variant.exact_sum_dtype)
    return list(_Kernels.apply(x, residual, weight, eps, variant, build, training))[:count]


@composite_op("rms_norm", "Tensor x, Tensor? residual, Tensor? weight, float eps")
def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, encoded: str, build: str
) -> list[Tensor]:
    """y, once for each reader, then the sum if the variant stores it."""
    variant = RMSNorm.decode(encoded)
    if residual is not None and x.shape != residual.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    if weight is not None:
        weight = weight.flatten()
    leading = x.dim() - variant.dims
    order = variant.order or layout.dim_order(x)
    rows_order = [d for d in order if d < leading] + list(range(leading, x.dim()))

    def to_rows(tensor: Tensor) -> Tensor:
        return layout.permuted(tensor, rows_order).flatten(leading)

    def from_rows(tensor: Tensor) -> Tensor:
        tensor = tensor if variant.dims == 1 else tensor.unflatten(-1, x.shape[leading:])
        tensor = layout.unpermuted(tensor, rows_order)
        return tensor if list(order) == rows_order else layout.in_order(tensor, order)

    rows_of_residual = None if residual is None else to_rows(residual)
    return list(map(from_rows, _over_last_dim(to_rows(x), rows_of_residual, weight, eps, variant, build)))
