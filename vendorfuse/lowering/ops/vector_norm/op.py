"""`torch.ops.vendorfuse.vector_norm`: layout and autograd around the kernels."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.availability import DTYPES, kernels_apply
from vendorfuse.lowering.fused_op import composite_op, dtype_name
from vendorfuse.lowering.vector_norm import definition
from vendorfuse.lowering.vector_norm.axes import reduced_last
from vendorfuse.lowering.vector_norm.definition import VectorNorm
from vendorfuse.torch_compat import is_dtensor, known


class _Kernels(torch.autograd.Function):
    """Over the trailing dims."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, variant: VectorNorm, build: str, training: bool) -> Tensor:
        y, *statistics = torch.ops.vendorfuse.vector_norm_forward(x, training, variant.encode(), build)
        if training:
            ctx.save_for_backward(x, *statistics)
        ctx.settings = variant, build
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        variant, build = ctx.settings
        if variant.p == 0:
            return None, None, None, None
        x, *statistics = ctx.saved_tensors
        if gradients.need_definition(dy):
            return *gradients.by_definition(lambda x: [definition.forward(x, variant)], [x], [dy]), None, None, None
        return torch.ops.vendorfuse.vector_norm_backward(x, dy, statistics, variant.encode(), build), None, None, None


def _norm(x: Tensor, variant: VectorNorm, build: str) -> Tensor:
    # For a lone element torch takes no power, so that nothing overflows.
    if all(known(x.shape[dim] == 1) for dim in variant.dims) or not kernels_apply(variant, build, x):
        return definition.forward(x, variant)
    order, kept = reduced_last(x, variant.dims), x.dim() - len(variant.dims)
    trailing = dataclasses.replace(variant, dims=tuple(range(kept, x.dim())), keepdim=False)
    training = torch.is_grad_enabled() and x.requires_grad and variant.p != 0
    y = _Kernels.apply(layout.permuted(x, order), trailing, build, training)
    y = layout.unpermuted(y, order[:kept]).contiguous()
    return y.view([1 if dim in variant.dims else size for dim, size in enumerate(x.shape)]) if variant.keepdim else y


@composite_op("vector_norm", "Tensor x")
def vector_norm(x: Tensor, encoded: str, build: str) -> list[Tensor]:
    return [_norm(x, VectorNorm.decode(encoded), build)]


@composite_op("linalg_vector_norm", "Tensor x, float p, int[] dims, bool keepdim, ScalarType? dtype")
def linalg_vector_norm(
    x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: torch.dtype | None, _: str, build: str
) -> list[Tensor]:
    """With torch's arguments, for Dynamo cannot trace a variant's encoding. Torch takes the rare and the wrong."""
    dims = [dim + x.dim() if -x.dim() <= dim < 0 else dim for dim in dims or range(x.dim())]
    are_valid = len(set(dims).intersection(range(x.dim()))) == len(dims)
    if not (are_valid and x.dtype in DTYPES and dtype in (None, x.dtype, torch.float32)) or math.isnan(p):
        return [torch.linalg.vector_norm(x, p, dims, keepdim, dtype=dtype)]
    if dtype is None and x.device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32  # as torch's
    variant = VectorNorm(dtype_name(dtype or x.dtype), p=p, dims=tuple(dims), keepdim=keepdim)
    if is_dtensor(x):
        return torch.ops.vendorfuse.vector_norm(x, variant.encode(), build)
    return [_norm(x, variant, build)]
