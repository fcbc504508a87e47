"""Spellings of a linear with a quantized weight. Each is (what makes its tensors, what multiplies by them)."""

import torch
import torch.nn.functional as F

from tests.support.compare import DEVICE, F32, FP8, rand

GROUP = 16


def integers(*shape, dtype=torch.int8, low=None, high=None):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min if low is None else low, high or limits.max + 1, shape).to(DEVICE, dtype)


def scales(*shape, dtype, largest=128):
    """Such that sums of a hundred products stay near one."""
    return (rand(*shape, dtype=F32).abs() + 0.5).div(8 * largest).to(dtype)


def by_row(n, k, dtype):
    return integers(n, k), scales(n, 1, dtype=dtype)


def by_column(n, k, dtype):
    return integers(k, n), scales(n, dtype=dtype)


def by_tensor(n, k, dtype):
    return integers(n, k), scales(dtype=dtype)


def with_zeros(n, k, dtype):
    zeros = integers(n, k // GROUP, dtype=torch.uint8, low=100, high=156)
    return integers(n, k, dtype=torch.uint8), scales(n, k // GROUP, dtype=dtype), zeros


def fp8(flavour):
    return lambda n, k, dtype: (rand(n, k, scale=30).to(flavour), scales(n, 1, dtype=F32))


def fp8_blocks(n, k, dtype):
    return rand(n, k, scale=30).to(FP8), scales(n // 4, k // GROUP, dtype=F32)


def nibbles(stored):
    def make(n, k, dtype):
        zeros = rand(n, k // GROUP, dtype=dtype) + 8
        codes = integers(n, k // 2 // stored.itemsize, dtype=stored)
        return codes, scales(n, k // GROUP, dtype=dtype, largest=8), zeros

    return make


def nibbles_with_scales_by_column(n, k, dtype):
    q, s, z = nibbles(torch.uint8)(n, k, dtype)
    return q, s.t().contiguous(), (z / 64).t().contiguous()


def grouped(w):
    return w.reshape(w.shape[0], -1, GROUP)


def low_first(q):
    return torch.stack([q & 15, q >> 4], -1).flatten(1)


def scale_after(x, q, s):
    return F.linear(x, q.to(x.dtype)) * s.flatten()


def scale_after_in_float32(x, q, s):
    return (F.linear(x, q.to(x.dtype)).float() * s.view(-1).float()).to(x.dtype)


def scale_before(x, q, s):
    return F.linear(x, (q.float() * s).to(x.dtype))


def promoted(x, q, s):
    return x @ (s * q).T


def constant_scale(x, q, s):
    return F.linear(x, q.to(x.dtype) * 0.001)


def transposed(x, q, s):
    return x @ (q.to(x.dtype) * s)


def transposed_scale_after(x, q, s):
    return s * (x @ q.to(x.dtype))


def zero_points(x, q, s, z):
    return F.linear(x, ((grouped(q).int() - z[..., None].int()) * s[..., None]).flatten(1))


def repeated_scales(x, q, s, z):
    return F.linear(x, (q.to(x.dtype) - z.repeat_interleave(GROUP, 1)) * s.repeat_interleave(GROUP, 1))


def rows_of_groups(x, q, s, z):
    return F.linear(x, ((q.view(-1, GROUP).to(x.dtype) - 128) * s.view(-1, 1)).view(q.shape))


def blocks(x, q, s):
    w = q.float().view(s.shape[0], 4, -1, GROUP) * s[:, None, :, None]
    return F.linear(x, w.view(q.shape).to(x.dtype))


def int4(x, q, s, z):
    return F.linear(x, (grouped(low_first(q).to(x.dtype) - 8) * s[..., None]).flatten(1))


def int4_high_first(x, q, s, z):
    w = torch.cat([(q // 16).unsqueeze(-1), (q % 16).unsqueeze(-1)], -1).to(x.dtype)
    return F.linear(x, ((grouped(w) - z.unsqueeze(-1)) * s.unsqueeze(-1)).flatten(1))


def int4_signed(x, q, s, z):
    w = torch.stack([(q << 4) >> 4, q >> 4], dim=2)
    return F.linear(x, (grouped(w) * s[..., None]).flatten(1))


def int4_in_words(x, q, s, z):
    w = (q.unsqueeze(-1) >> torch.arange(0, 32, 4, device=q.device, dtype=torch.int32)) & 0xF
    return F.linear(x, ((grouped(w) - z[..., None]) * s[..., None]).flatten(1))


def int4_with_minimum(x, q, s, z):
    w = grouped(low_first(q).to(torch.int8) - 8) * s.t()[..., None] + z.t()[..., None]
    return F.linear(x, w.flatten(1))


SPELLINGS = {
    "scale_after": (by_row, scale_after),
    "scale_after_in_float32": (by_row, scale_after_in_float32),
    "scale_before": (by_row, scale_before),
    "promoted": (by_row, promoted),
    "one_scale_before": (by_tensor, scale_before),
    "one_scale_after": (by_tensor, scale_after),
    "constant_scale": (by_row, constant_scale),
    "transposed": (by_column, transposed),
    "transposed_scale_after": (by_column, transposed_scale_after),
    "zero_points": (with_zeros, zero_points),
    "repeated_scales": (with_zeros, repeated_scales),
    "rows_of_groups": (with_zeros, rows_of_groups),
    "e4m3": (fp8(FP8), scale_before),
    "e4m3fnuz": (fp8(torch.float8_e4m3fnuz), scale_before),
    "e5m2": (fp8(torch.float8_e5m2), scale_after_in_float32),
    "blocks": (fp8_blocks, blocks),
    "int4": (nibbles(torch.uint8), int4),
    "int4_high_first": (nibbles(torch.uint8), int4_high_first),
    "int4_signed": (nibbles(torch.int8), int4_signed),
    "int4_in_words": (nibbles(torch.int32), int4_in_words),
    "int4_with_minimum": (nibbles_with_scales_by_column, int4_with_minimum),
}
