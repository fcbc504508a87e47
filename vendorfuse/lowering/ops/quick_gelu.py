"""`torch.ops.vendorfuse.quick_gelu`: layout and autograd around the kernel."""

from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.availability import kernels_apply
from vendorfuse.lowering.fused_op import composite_op, named_dtype
from vendorfuse.lowering.quick_gelu import definition
from vendorfuse.lowering.quick_gelu.definition import QuickGELU


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, build: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.build = build
        return torch.ops.vendorfuse.quick_gelu_kernel(x, None, dtype, build)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if gradients.need_definition(dy):
            return *gradients.by_definition(lambda x: [definition.forward(x, dy.dtype)], [x], [dy]), None, None
        return torch.ops.vendorfuse.quick_gelu_kernel(x, dy, x.dtype, ctx.build), None, None


@composite_op("quick_gelu", "Tensor x")
def quick_gelu(x: Tensor, encoded: str, build: str) -> list[Tensor]:
    variant = QuickGELU.decode(encoded)
    dtype = named_dtype(variant.dtype, x.dtype)
    order = variant.order or layout.dim_order(x)
    if not kernels_apply(variant, build, x):
        return [layout.in_order(definition.forward(x, dtype), order)]
    return [layout.unpermuted(_Kernel.apply(layout.permuted(x, order), dtype, build), order)]


def write_into(x: Tensor, out: Tensor, build: str) -> bool:
    """Eagerly and outside autograd, write the result straight into `out`, if the kernel can."""
    if not kernels_apply(QuickGELU(), build, x, out):
        return False
    shares_memory = x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
    if shares_memory and (x.data_ptr(), x.stride()) != (out.data_ptr(), out.stride()):
        return False  # one program might overwrite what another has yet to read
    order = layout.dim_order(out)
    x, out = layout.permuted(x, order), layout.permuted(out, order)
    if layout.as_rows(x, out, elementwise=True) is None:
        return False
    torch.ops.vendorfuse.quick_gelu_into(x, out, build)
    return True
