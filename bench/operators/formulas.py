"""The benchmarked operators, as models write them."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6
FP8 = torch.float8_e4m3fn


def _unit(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * _unit(x).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.layer_norm(total, weight.shape, weight, bias, EPS), total


def scale_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Granite's."""
    return add_rms_norm(x * 0.22, residual, weight)


def norm_add_norm(x: Tensor, residual: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Gemma's."""
    total = residual + (_unit(x) * (1 + first.float())).type_as(x)
    return (_unit(total) * (1 + second.float())).type_as(x), total


def rms_norm_gate(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """Qwen3-Next's."""
    return (rms_norm(x, weight) * F.silu(gate.float())).to(x.dtype)


def gate_group_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """Mamba2's, in eight groups."""
    gated = x.float() * F.silu(gate.float())
    return weight * _unit(gated.unflatten(-1, (8, -1))).flatten(-2).to(x.dtype)


def normalize(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def _to_fp8(y: Tensor) -> tuple[Tensor, Tensor]:
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (y / scale).clamp(-448, 448).to(FP8), scale


def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    y, total = add_rms_norm(x, residual, weight)
    return *_to_fp8(y.float()), total


def add_rms_norm_fp8_groups(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    y, total = add_rms_norm(x, residual, weight)
    return *_to_fp8(y.float().unflatten(-1, (-1, 128))), total


def add_rms_norm_fp8_static(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    y, total = add_rms_norm(x, residual, weight)
    return (y.float() / 0.05).clamp(-448, 448).to(FP8), total


def add_rms_norm_smooth_int8(x: Tensor, residual: Tensor, weight: Tensor, smooth: Tensor) -> tuple[Tensor, ...]:
    y, total = add_rms_norm(x, residual, weight)
    smoothed = y.float() * smooth
    scale = smoothed.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (smoothed / scale).round().clamp(-128, 127).to(torch.int8), scale, total


def rms_norm_rope(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Qwen3's, for q of [batch, tokens, heads, width] and tables of [tokens, width]."""
    q = rms_norm(q, weight).transpose(1, 2)
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), dim=-1) * sin


def rms_norm_rope_from_angles(q: Tensor, weight: Tensor, angles: Tensor) -> Tensor:
    """The same with the tables made in the graph, as they are in transformers' models."""
    both = torch.cat((angles, angles), dim=-1).float()
    return rms_norm_rope(q, weight, both.cos().to(q.dtype), both.sin().to(q.dtype))
