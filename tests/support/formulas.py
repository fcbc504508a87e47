"""The patterns as a model would write them."""

import torch


def rms_norm(x, w, eps=1e-6):
    return w * unit(x, eps).to(x.dtype)


def add_rms_norm(x, residual, w):
    total = x + residual
    return rms_norm(total, w), total


def unit(x, eps=1e-6):
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)


def gemma_norm(x, w, eps=1e-6):
    return (unit(x, eps) * (1.0 + w.float())).type_as(x)


def rotate(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def norm_and_quick_gelu(x, residual, w):
    y, total = add_rms_norm(x, residual, w)
    return quick_gelu(y), total
