"""The patterns as a model would write them."""

import torch


def rms_norm(x, w, eps=1e-6):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_rms_norm(x, residual, w):
    total = x + residual
    return rms_norm(total, w), total


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)
