"""A per-head RMSNorm with the rotary embedding after it."""

import pytest
import torch

import vendorfuse
from tests.support.compare import BF16, F16, F32, check, rand, without_recompiling
from tests.support.formulas import gemma_norm, rms_norm, rotate, unit
from tests.support.observe import check_fused, fusing, launches, lowered, sample, share_of_other_bits, without_inductor

HEADS = 3


def heads(x, w):
    return x.view(*x.shape[:2], -1, w.shape[0])


def qwen(x, w, cos, sin):
    return rotate(rms_norm(heads(x, w), w).transpose(1, 2), cos.unsqueeze(1), sin.unsqueeze(1))


def gemma(x, w, cos, sin):
    return rotate(gemma_norm(heads(x, w).transpose(1, 2), w), cos.unsqueeze(1), sin.unsqueeze(1))


def partial(x, w, cos, sin):
    q, turning = gemma_norm(heads(x, w), w).transpose(1, 2), w.shape[0] // 4 * 2
    rotated = rotate(q[..., :turning], cos[:, None, :, :turning], sin[:, None, :, :turning])
    return torch.cat([rotated, q[..., turning:]], dim=-1)


def half_tables(x, w, cos, sin):
    first, second = rms_norm(heads(x, w), w).float().chunk(2, dim=-1)
    cos, sin = cos[0, :, None].float().chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


def sliced_from_qkv(x, w, cos, sin):
    return rotate(unit(heads(x, w)[:, :, 1:]).to(x.dtype).permute(2, 0, 1, 3), cos[0], sin[0])


def fp32_tables(x, w, cos, sin):
    return rotate(rms_norm(heads(x, w), w), cos[:, :, None].float(), sin[:, :, None].float())


def flat_in_between(x, w, cos, sin):
    first, second = heads(rms_norm(heads(x, w), w).view(x.shape), w).chunk(2, dim=-1)
    cos, sin = cos[:, torch.arange(x.shape[1], device=x.device)].chunk(2, dim=-1)
    halves = first * cos[:, :, None] - second * sin[:, :, None], second * cos[:, :, None] + first * sin[:, :, None]
    return torch.cat(halves, -1)


SPELLINGS = [qwen, gemma, partial, half_tables, sliced_from_qkv, fp32_tables, flat_in_between]


def arguments(batch=2, tokens=20, width=64, dtype=BF16, table_batch=1):
    tables = (rand(table_batch, tokens, width, dtype=dtype) for _ in range(2))
    return rand(batch, tokens, HEADS * width, dtype=dtype), rand(width, dtype=dtype), *tables


@pytest.mark.parametrize(("fn", "dtype"), sample(SPELLINGS, [BF16, F32, F16], every=3))
def test_found_and_right(fn, dtype):
    check_fused(fn, "rms_norm+rope", *arguments(dtype=dtype), grad=(0, 1))


def test_a_copy_inside_a_reshaped_norm():
    def fn(x, w, cos, sin):
        return rotate(unit(x[0, :, :64][None]).clone() * w, cos, sin)

    check_fused(fn, "rms_norm+rope", *arguments(dtype=F32), grad=(0, 1))


@pytest.mark.parametrize("fn", SPELLINGS)
def test_rounds_where_the_graph_rounds(fn):
    assert share_of_other_bits(fn, *arguments()) < 0.01


@pytest.mark.parametrize(("width", "fn"), sample([4, 80, 256, 1024], [gemma, partial], every=3))
def test_widths_and_a_table_for_each_sequence(width, fn):
    check_fused(fn, "rms_norm+rope", *arguments(3, 7, width, F32, table_batch=3), grad=(0, 1))


def test_a_single_head():
    x, *rest = arguments()
    check_fused(qwen, "rms_norm+rope", x[..., :64].clone(), *rest, grad=(0, 1))


@pytest.mark.parametrize("fn", [qwen, partial])
def test_through_inductor(fn):
    check_fused(fn, "rms_norm+rope", *arguments(), grad=(0, 1), inductor=True)


def test_other_lengths_do_not_recompile():
    def fn(x, w, cos, sin):
        return rotate(rms_norm(x, w).transpose(1, 2), cos.unsqueeze(1), sin.unsqueeze(1))

    def in_heads(*sizes):
        x, w, *tables = arguments(*sizes, dtype=F32)
        return heads(x, w), w, *tables

    compiled = without_inductor(fn, dynamic=True)
    with fusing("rms_norm+rope", backward=True):
        check(fn, *in_heads(2, 20, 64), grad=(0, 1), compiled=compiled)
        check(fn, *in_heads(5, 9, 64), grad=(0, 1), compiled=without_recompiling(compiled))
        check(fn, *in_heads(2, 20, 32), grad=(0, 1), compiled=compiled)


def test_it_pays_even_before_a_copy(unforced):
    report = vendorfuse.explain(lambda *args: gemma(*args).repeat_interleave(2, 1), "sm90")(*arguments())
    assert lowered(report) == ["rms_norm+rope"]


def turned(by):
    def fn(x, w, cos, sin):
        n = rms_norm(heads(x, w), w)
        return n * cos[:, :, None] + torch.cat(by(n[..., :32], n[..., 32:]), -1) * sin[:, :, None]

    return fn


def norm_read_twice(x, w, cos, sin):
    n = rms_norm(heads(x, w), w)
    return rotate(n, cos[:, :, None], sin[:, :, None]), n


@pytest.mark.parametrize(
    ("fn", "grad"),
    [
        (turned(lambda a, b: (b, -a)), False),
        (turned(lambda a, b: (-a, b)), False),
        (turned(lambda a, b: (b, a)), False),
        (turned(lambda a, b: (-b.flip(-1), a)), False),
        (norm_read_twice, False),
        (qwen, True),  # the tables need gradients
    ],
)
def test_only_the_norm_is_fused(fn, grad):
    with fusing("rms_norm"):
        check(fn, *arguments(dtype=F32), grad=grad, compiled=without_inductor(fn))


@pytest.mark.parametrize(("fn", "tokens", "dtype"), sample([qwen, gemma, partial], [1, 5], [BF16, F32], every=5))
def test_q_and_k_of_a_few_tokens_share_a_launch(fn, tokens, dtype):
    def both(q, q_weight, cos, sin, k, k_weight):
        return fn(q, q_weight, cos, sin), fn(k, k_weight, cos, sin)

    args = *arguments(2, tokens, dtype=dtype), rand(2, tokens, 64, dtype=dtype), rand(64, dtype=dtype)
    with launches() as ran, fusing("rms_norm+rope+rms_norm+rope"):
        check(both, *args, compiled=without_inductor(both))
    assert ran == {"rope_pair": 1}


def test_they_do_not_if_q_is_used_before_k_is_there():
    def both(q, weight, cos, sin):
        return qwen(q, weight, cos, sin).mul_(0.25), qwen(q.flip(0), weight, cos, sin)

    with fusing("rms_norm+rope"):
        check(both, *arguments(2, 1), compiled=without_inductor(both))


@pytest.mark.parametrize("frozen", ["first half", "second half", "q", "k"])
def test_views_of_a_table_in_two_grad_modes_stay_apart(frozen):
    def fn(x, w, table, sin):
        def view(name):
            with torch.set_grad_enabled(name != frozen):
                return table.float()[None]

        def turned(x, first, second):
            a, b = rms_norm(x, w).chunk(2, -1)
            return torch.cat((a * view(first) - b * sin, b * view(second) + a * sin), -1)

        return turned(x, "first half", "second half"), turned(x + 1, "q", "q"), turned(x + 2, "k", "k")

    args = rand(1, 2, 4, 64), rand(64), rand(2, 1, 32, dtype=BF16), rand(2, 1, 32)
    with launches() as ran:
        check(fn, *args, grad=(2,), compiled=without_inductor(fn))
    assert ran
