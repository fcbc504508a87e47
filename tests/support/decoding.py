"""The steps of decode attention, in the spellings that models use."""

import torch
import torch.nn.functional as F

from tests.support.compare import BF16, DEVICE, INF, rand

sdpa = F.scaled_dot_product_attention


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def slots(cache):
    return torch.arange(cache.shape[-2], device=DEVICE)


def visible(cache, position):
    """Of [tokens, slots]."""
    return slots(cache) <= position[:, None]


def step(batch=2, heads=4, kv_heads=2, tokens=1, capacity=48, width=32, dtype=BF16):
    """q, k and v as a linear leaves them, and the two caches."""
    new = [rand(batch, tokens, count, width, dtype=dtype).transpose(1, 2) for count in (heads, kv_heads, kv_heads)]
    return *new, *(rand(batch, kv_heads, capacity, width, dtype=dtype) for _ in range(2))


def repeated(cache, q):
    batch, heads, length, width = cache.shape
    group = q.shape[1] // heads
    return cache[:, :, None].expand(batch, heads, group, length, width).reshape(batch, heads * group, length, width)


def write(k, v, keys, values, position):
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position, v)


def attend(q, keys, values, mask=None):
    return sdpa(q, repeated(keys, q), repeated(values, q), attn_mask=mask)


def decode(q, k, v, keys, values, position):
    write(k, v, keys, values, position)
    return attend(q, keys, values, visible(keys, position))


def scores_of(q, keys):
    return q @ repeated(keys, q).mT * q.shape[-1] ** -0.5


def filled(q, keys, values, mask, fill=-INF):
    return scores_of(q, keys).masked_fill(~mask, fill).softmax(-1) @ repeated(values, q)


# Rotations. Each takes heads of [batch, heads, tokens, width], and tables of [batch, 1, tokens, pairs].


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rotate_half(x, cos, sin):
    """With tables of the head's width."""
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def rotate_every_two(x, cos, sin):
    """Likewise."""
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def pairs_in_float32(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def partial(x, cos, sin):
    width = 2 * cos.shape[-1]
    return torch.cat([halves(x[..., :width], cos, sin), x[..., width:]], -1)


def as_complex(x, table):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * table).flatten(3).type_as(x)
