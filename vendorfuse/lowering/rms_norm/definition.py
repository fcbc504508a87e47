"""(Add and) RMSNorm in plain PyTorch: its meaning, its fallback and its test oracle."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vendorfuse.lowering.fused_op import Variant, named_dtype
from vendorfuse.lowering.layout import as_rows, dim_order, permuted
from vendorfuse.lowering.targets.base import Problem, Target
from vendorfuse.torch_compat import hint

MAX_READERS = 3


@dataclass(frozen=True)
class RMSNorm(Variant):
    """y = h * rsqrt(mean(h * h) + eps) * (weight + offset), where h = x + residual, in fp32."""

    op = "rms_norm"
    kernel = "rms_norm_forward"

    dims: int = 1  # how many trailing dims the mean is over
    offset: float = 0.0
    weight_first: bool = False  # (h * gain) * scale, which rounds differently
    roundings: tuple[tuple[str, str], ...] = ()  # (point, dtype); `forward` names the points
    sum_dtype: str | None = None  # h is the last result, if this is set
    readers: int = 1  # y is returned this many times, so that the backward kernel adds up their gradients

    @property
    def exact_sum_dtype(self) -> str:
        """The narrowest dtype that holds h."""
        return dict(self.roundings).get("sum", "float32")

    def why_slow(self, target: Target, tensors: Sequence[Tensor]) -> str | None:
        x = max(tensors, key=lambda tensor: (tensor.dim(), hint(tensor.numel())))
        order = self.order or dim_order(x)
        if list(order[-self.dims :]) != list(range(len(order) - self.dims, len(order))):
            return "the normalised axis is not innermost in memory"
        rows = as_rows(permuted(x, order).flatten(-self.dims)) if len(order) == x.dim() else None
        if rows is None:
            return "its rows need a copy: two strides do not describe them"
        problem = Problem.of(rows, x)
        if problem.width > target.widest_row and problem.rows < target.cores:
            return "a few long rows leave most of the device idle, and Inductor splits them"
        return None


def forward(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, variant: RMSNorm) -> list[Tensor]:
    """[y] or [y, h], over the last dim."""

    def at(point: str, value: Tensor) -> Tensor:
        for dtype in sorted((dtype for where, dtype in variant.roundings if where == point), reverse=True):
            value = value.to(getattr(torch, dtype)).to(value.dtype)
        return value

    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.to(wide) if residual is None else at("sum", x.to(wide) + residual.to(wide))
    h = at("input", total)
    variance = at("variance", at("mean", at("square", h * h).mean(-1, keepdim=True)) + eps)
    rounds_root = any(point == "root" for point, _ in variant.roundings)
    scale = at("scale", 1 / at("root", variance.sqrt()) if rounds_root else variance.rsqrt())
    if weight is None:
        y = h * scale
    else:
        gain = at("weight", weight.to(wide))
        gain = at("gain", gain + variant.offset) if variant.offset else gain
        y = at("partial", h * gain) * scale if variant.weight_first else at("partial", h * scale) * gain
    y = at("product", y).to(named_dtype(variant.dtype, x.dtype))
    return [y] if variant.sum_dtype is None else [y, total.to(getattr(torch, variant.sum_dtype))]


def backward(h: Tensor, weight: Tensor | None, dy: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The gradients of h and of the weight, in fp32. Autograd can differentiate them again."""
    h, dy = h.float(), dy.float()
    scale = (h.square().mean(-1, keepdim=True) + eps).rsqrt()
    n = h * scale
    g = dy if weight is None else dy * (weight.float() + offset)
    return (g - n * (g * n).mean(-1, keepdim=True)) * scale, (dy * n).reshape(-1, h.shape[-1]).sum(0)
