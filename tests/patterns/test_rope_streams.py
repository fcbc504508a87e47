"""The rotary embedding of interleaved pairs, and two streams of tokens that are normalised and joined."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, F16, F32, rand
from tests.support.formulas import rms_norm
from tests.support.observe import check_fused, sample

HEADS = 4
CAT, CAT_ROPE = "rms_norm+rms_norm+cat", "rms_norm+rms_norm+cat+rope"


# Each turns [batch, tokens, heads, width] with a table of [tokens, width, 2].


def diffusers(x, table):
    cos, sin = table.movedim(-1, 0).contiguous()[:, None, :, None]
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], -1).flatten(3).float() * sin).to(x.dtype)


def half_tables(x, table):
    cos, sin = (table[:, None, ::2, part].contiguous() for part in (0, 1))
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x.dtype)


def gpt_j(x, table):
    turning = x.shape[-1] // 4 * 2
    cos, sin = (table[None, :, None, : turning // 2, part].to(x.dtype).repeat_interleave(2, 3) for part in (0, 1))
    start = x[:, :, :, :turning]
    swapped = torch.stack((-start[:, :, :, 1::2], start[:, :, :, ::2]), dim=-1).flatten(-2)
    return torch.cat([start * cos + swapped * sin, x[:, :, :, turning:]], dim=-1)


def gpt_fast(x, table):
    pairs, table = x.float().reshape(*x.shape[:-1], -1, 2), table[None, :, None, ::2]
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def matrices(x, table):
    x, table = x.transpose(1, 2), table.unflatten(1, (-1, 2))
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).reshape(*x.shape).type_as(x)


def as_complex(x, table):
    turns = torch.view_as_complex(table[:, None, ::2].float().contiguous())
    return (
        torch.view_as_real(torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) * turns).flatten(3).type_as(x)
    )


ROTATIONS = [diffusers, half_tables, gpt_j, gpt_fast, matrices, as_complex]


def single(rotate):
    return lambda x, w, table: rotate(F.rms_norm(x, w.shape, w, 1e-6), table)


def double(rotate):
    def fn(text, image, w, w2, table):
        image = F.rms_norm(image, w2.shape, w2, 1e-6)
        return rotate(torch.cat([F.rms_norm(text, w.shape, w, 1e-6), image], 1), table)

    return fn


def sd3(text, image, w, w2, table=None):
    return torch.cat([rms_norm(image.transpose(1, 2), w2), rms_norm(text.transpose(1, 2), w)], 2)


def one_stream(batch=2, tokens=5, width=32, dtype=BF16):
    return rand(batch, tokens, HEADS, width, dtype=dtype), rand(width, dtype=dtype), rand(tokens, width, 2)


def two_streams(batch=2, text=3, image=7, width=32, dtype=BF16):
    streams = (rand(batch, tokens, HEADS, width, dtype=dtype) for tokens in (text, image))
    return *streams, rand(width, dtype=dtype), rand(width, dtype=dtype), rand(text + image, width, 2)


@pytest.mark.parametrize(("rotate", "dtype"), sample(ROTATIONS, [BF16, F32, F16], every=3))
def test_after_a_norm(rotate, dtype):
    check_fused(single(rotate), "rms_norm+rope", *one_stream(dtype=dtype), grad=(0, 1))


@pytest.mark.parametrize(("rotate", "dtype"), sample(ROTATIONS, [BF16, F32, F16], every=3))
def test_after_two_streams(rotate, dtype):
    check_fused(double(rotate), CAT_ROPE, *two_streams(dtype=dtype), grad=(0, 1, 2, 3))


@pytest.mark.parametrize(("width", "dtype"), sample([64, 5], [BF16, F32], every=2))
def test_two_streams_without_a_rotation(width, dtype):
    check_fused(sd3, CAT, *two_streams(width=width, dtype=dtype), grad=(0, 1, 2, 3))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_complex_numbers_without_a_norm(dtype):
    x, _, table = one_stream(dtype=dtype)
    check_fused(as_complex, "rope", x, table, grad=(0,))
