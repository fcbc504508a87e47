"""The benchmarked linears, at shapes of M x N x K. Their ceiling is the bare GEMMs of the vendor's BLAS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from bench.operators import formulas


@dataclass(frozen=True)
class Linears:
    fn: Callable[..., Any]
    bare: Callable[..., Any]
    shapes: str
    arguments: str  # the letters of each one's dims
    backward: bool = False


def linear_quick_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return formulas.quick_gelu(F.linear(x, weight, bias))


def clip_mlp(x: Tensor, weight: Tensor, bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    return F.linear(linear_quick_gelu(x, weight, bias), down, down_bias)


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def linear_add_rms_norm(x: Tensor, first: Tensor, weight: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The residual is the graph's own, as in a model: an argument's memory could not be used again."""
    residual = F.linear(x, first)
    return formulas.add_rms_norm(F.linear(x, weight), residual, gain)


def two_linears(x: Tensor, first: Tensor, second: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return F.linear(x, first), F.linear(x, second)


_CLIP = "16448x4096x1024,12800x3072x768"
_ANY_ROWS = ",".join(f"{rows}x4096x1024" for rows in (17, 128, 512, 2048, 65536))

LINEARS = {
    "linear_quick_gelu": Linears(linear_quick_gelu, F.linear, f"{_CLIP},4096x5120x1280,8192x16384x2048", "mk nk n"),
    "linear_quick_gelu_by_rows": Linears(linear_quick_gelu, F.linear, _ANY_ROWS, "mk nk n"),
    "clip_mlp": Linears(
        clip_mlp, lambda x, w, b, down, down_bias: F.linear(F.linear(x, w, b), down, down_bias), _CLIP,
        "mk nk n kn k", backward=True,
    ),
    "swiglu": Linears(swiglu, two_linears, "8192x8192x2048,8192x14336x4096,8192x3072x1024,8192x6912x1152", "mk nk nk"),
    "linear_add_rms_norm": Linears(linear_add_rms_norm, two_linears, "8192x2048x2048,8192x2048x8192", "mk nk nk n"),
}  # fmt: skip
