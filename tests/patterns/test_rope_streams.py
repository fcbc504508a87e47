"""The rotary embedding of interleaved pairs, and two streams of tokens that are normalised and joined."""

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, check, rand, without_recompiling
from tests.support.formulas import gemma_norm, rms_norm, rotate
from tests.support.observe import (
    check_fused,
    fusing,
    launches,
    lowered,
    recorded,
    sample,
    share_of_other_bits,
    without_inductor,
)
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets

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


def halves(x, table):
    return rotate(x, *table[:, None].to(x.dtype).unbind(-1))


ROTATIONS = [diffusers, half_tables, gpt_j, gpt_fast, matrices, as_complex]


def single(turn):
    return lambda x, w, table: turn(F.rms_norm(x, w.shape, w, 1e-6), table)


def double(turn):
    def fn(text, image, w, w2, table):
        image = F.rms_norm(image, w2.shape, w2, 1e-6)
        return turn(torch.cat([F.rms_norm(text, w.shape, w, 1e-6), image], 1), table)

    return fn


def sd3(text, image, w, w2, table=None):
    return torch.cat([rms_norm(image.transpose(1, 2), w2), rms_norm(text.transpose(1, 2), w)], 2)


def one_stream(batch=2, tokens=5, width=32, dtype=BF16):
    return rand(batch, tokens, HEADS, width, dtype=dtype), rand(width, dtype=dtype), rand(tokens, width, 2)


def two_streams(batch=2, text=3, image=7, width=32, dtype=BF16):
    streams = (rand(batch, tokens, HEADS, width, dtype=dtype) for tokens in (text, image))
    return *streams, rand(width, dtype=dtype), rand(width, dtype=dtype), rand(text + image, width, 2)


@pytest.mark.parametrize(("turn", "dtype"), sample(ROTATIONS, [BF16, F32, F16], every=3))
def test_after_a_norm(turn, dtype):
    check_fused(single(turn), "rms_norm+rope", *one_stream(dtype=dtype), grad=(0, 1))


@pytest.mark.parametrize(("turn", "dtype"), sample([halves, *ROTATIONS], [BF16, F32, F16], every=4))
def test_after_two_streams(turn, dtype):
    check_fused(double(turn), CAT_ROPE, *two_streams(dtype=dtype), grad=(0, 1, 2, 3))


@pytest.mark.parametrize(("merges", "order"), [(True, [0, 2, 1, 3]), (False, [0, 1, 2, 3])])
def test_queries_lie_so_that_merging_the_heads_needs_no_copy(merges, order):
    def fn(text, image, w, w2, keys):
        y = torch.nn.functional.scaled_dot_product_attention(sd3(text, image, w, w2), keys, keys)
        return y.transpose(1, 2).reshape(2, 80, -1) if merges else y

    args = *two_streams(image=77)[:4], rand(2, HEADS, 9, 32, dtype=BF16)
    check_fused(fn, CAT, *args, grad=(0, 1))
    assert list(vendorfuse.explain(fn, "sm90")(*args).sites[0].variant["rope"]["order"]) == order


@pytest.mark.parametrize("where", ["in the graph", "after it", "nowhere"])
def test_merged_heads_that_are_updated_in_place_stay_a_copy(where):
    """Attention's backward reads its result."""

    def merged(text, image, w, w2, keys):
        y = F.scaled_dot_product_attention(sd3(text, image, w, w2), keys, keys)
        y = y.transpose(1, 2).reshape(2, 12, -1)[:, 1:]
        return y if where == "after it" else (y.mul_(2) if where == "in the graph" else y) + 1

    args = *two_streams(text=3, image=9)[:4], rand(2, HEADS, 9, 32, dtype=BF16)
    with fusing(CAT, backward=True) as report:
        without_inductor(merged)(*(t.requires_grad_() for t in args)).mul_(2).sum().backward()
    assert (list(report.sites[0].variant["rope"]["order"]) == [0, 2, 1, 3]) == (where == "nowhere")


@pytest.mark.parametrize(("width", "dtype"), sample([64, 5], [BF16, F32], every=2))
def test_two_streams_without_a_rotation(width, dtype):
    check_fused(sd3, CAT, *two_streams(width=width, dtype=dtype), grad=(0, 1, 2, 3))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_complex_numbers_without_a_norm(dtype):
    x, _, table = one_stream(dtype=dtype)
    check_fused(as_complex, "rope", x, table, grad=(0,))


@pytest.mark.parametrize(("turn",), sample(ROTATIONS, every=3))
def test_rounds_where_the_graph_rounds(turn):
    assert share_of_other_bits(double(turn), *two_streams()) < 0.01


@pytest.mark.parametrize(("turn", "repeats"), sample([diffusers, gpt_j, matrices, as_complex], [2, 4], every=4))
def test_heads_that_share_a_load_of_their_tables(turn, repeats, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "sm90")
    monkeypatch.setattr(type(targets.named("sm90")), "rope_repeats", lambda *_: repeats + 1)
    check_fused(single(turn), "rms_norm+rope", *one_stream(width=40))
    check_fused(double(turn), CAT_ROPE, *two_streams(text=1))


@pytest.mark.parametrize("name", ["rms_norm+rope (interleaved)", CAT_ROPE])
def test_many_tokens_load_their_tables_once_for_eight_heads(name):
    example = next(example for example in fused_ops.examples(targets.named("sm90")) if example.name == name)
    forward, *_ = recorded("sm90", example.sample(4608 * 24, 128, BF16))
    assert forward.constants["REPEATS"] == 8


def transposed_after_the_cat(text, image, w, w2, table):
    joined = torch.cat([rms_norm(text.transpose(1, 2), w), rms_norm(image.transpose(1, 2), w2)], -2)
    return diffusers(joined.transpose(1, 2), table)


def along_the_heads(text, image, w, w2, table):
    return diffusers(torch.cat([rms_norm(image[:, :, :3], w), rms_norm(image[:, :, 2:], w2)], 2), table[3:])


def updated_in_place(text, image, w, w2, table):
    text = text * 2
    normed = rms_norm(text, w)
    text.add_(1)
    return diffusers(torch.cat([normed, rms_norm(image, w2)], 1), table).mul_(3), text


def under_autocast(text, image, w, w2, table):
    with torch.autocast(DEVICE, BF16):
        return diffusers(torch.cat([rms_norm(text, w.float()), rms_norm(image, w2.float())], 1), table)


@pytest.mark.parametrize("fn", [transposed_after_the_cat, along_the_heads, updated_in_place, under_autocast])
def test_other_ways_to_join(fn):
    check_fused(fn, CAT_ROPE, *two_streams(), grad=(1, 2, 3))


def test_a_stream_without_a_gradient():
    check_fused(double(diffusers), CAT_ROPE, *two_streams(), grad=(1,))


@pytest.mark.slow
@pytest.mark.parametrize("turn", [as_complex, diffusers, matrices])
def test_through_inductor(turn):
    check_fused(double(turn), CAT_ROPE, *two_streams(), inductor=True)


@pytest.mark.parametrize(
    ("fn", "patterns"), [(sd3, CAT), pytest.param(double(diffusers), CAT_ROPE, marks=pytest.mark.slow)]
)
def test_other_lengths_do_not_recompile(fn, patterns):
    compiled, grad = without_inductor(fn, dynamic=True), (0, 1, 2, 3)
    with fusing(patterns, backward=True):
        check(fn, *two_streams(5, 3, 7), grad=grad, compiled=compiled)
        check(fn, *two_streams(3, 9, 5), grad=grad, compiled=without_recompiling(compiled))
        check(fn, *two_streams(5, 3, 7, width=16), grad=grad, compiled=compiled)


def test_complex_q_and_k_of_a_few_tokens_share_a_launch():
    def both(q, k, turns):
        pairs = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (q, k))
        return [torch.view_as_real(x * turns).flatten(3).type_as(q) for x in pairs]

    q, k = rand(2, 1, 4, 32, dtype=BF16), rand(2, 1, 2, 32, dtype=BF16)
    turns = torch.view_as_complex(rand(2, 1, 1, 16, 2))
    with launches() as ran, fusing("rope+rope"):
        torch.testing.assert_close(without_inductor(both)(q, k, turns), both(q, k, turns))
    assert ran == {"rope_pair": 1}


def test_a_gradient_of_a_gradient():
    def penalty(fn, x, table):
        (slope,) = torch.autograd.grad(fn(x, table).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x, _, table = one_stream(dtype=F32)
    with fusing("rope"):
        got = penalty(without_inductor(as_complex), x.requires_grad_(), table)
    torch.testing.assert_close(got, penalty(as_complex, x, table), rtol=1e-4, atol=1e-2)


def backwards(x, table):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * table[:, None, :, 0] + torch.stack([b, -a], -1).flatten(-2) * table[:, None, :, 1]


def parted_pairs(x, table):
    a, b, (cos, sin) = x[..., ::2], x[..., 1::2], table[:, None, ::2].unbind(-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def one_column_twice(x, table):
    pairs, table = x.unflatten(-1, (-1, 1, 2)), table.unflatten(1, (-1, 2))[:, None]
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 0]).flatten(-2)


def conjugated(x, table):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj()
    return torch.view_as_real(pairs * torch.view_as_complex(table[:, None, ::2].contiguous())).flatten(-2)


@pytest.mark.parametrize("turn", [backwards, parted_pairs, one_column_twice, conjugated])
def test_other_functions_of_the_pairs_are_not_taken(turn):
    with fusing(CAT):
        check(double(turn), *two_streams(dtype=F32), compiled=without_inductor(double(turn)))


def test_a_table_with_a_gradient_is_not_taken():
    with fusing(CAT):
        check(double(as_complex), *two_streams(dtype=F32), grad=True, compiled=without_inductor(double(as_complex)))


UNLIKE = {
    "eps": lambda a, b, w: torch.cat([F.rms_norm(a, w.shape, w, 1e-6), F.rms_norm(b, w.shape, w, 0.5)], 1),
    "offset": lambda a, b, w: torch.cat([rms_norm(a, w), gemma_norm(b, w)], 1),
    "one norm": lambda a, b, w: torch.cat([a, rms_norm(b, w)], 1),
    "three parts": lambda a, b, w: torch.cat([rms_norm(a, w), rms_norm(b, w), a], 1),
    "the same twice": lambda a, b, w: torch.cat([rms_norm(a, w)] * 2, 1),
    "columns": lambda a, b, w: torch.cat([rms_norm(a, w), rms_norm(b[:, :3], w)], -1),
    "another reader": lambda a, b, w: (torch.cat([n := rms_norm(a, w), rms_norm(b, w)], 1), n),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_only_the_norms_are_fused(name):
    with fusing("rms_norm"):
        check(UNLIKE[name], *two_streams()[:3], compiled=without_inductor(UNLIKE[name]))


def of_flux(*tokens):
    streams = (torch.empty(1, count, 24, 128, dtype=BF16, device="meta") for count in tokens)
    weights = (torch.empty(128, dtype=BF16, device="meta") for _ in tokens)
    return *streams, *weights, torch.empty(sum(tokens), 128, 2, device="meta")


@pytest.mark.parametrize(
    ("fn", "tokens", "patterns"),
    [
        (double(diffusers), (512, 4096), [CAT_ROPE]),
        (sd3, (333, 4096), [CAT]),
        (single(matrices), (4608,), ["rms_norm+rope"]),
        (lambda x, w, table: as_complex(x, table), (4608,), ["rope"]),
        (lambda x, w, table: diffusers(x, table), (4608,), []),
    ],
)
def test_where_it_pays(fn, tokens, patterns, unforced):
    assert lowered(vendorfuse.explain(fn, "sm90")(*of_flux(*tokens))) == patterns


@pytest.mark.parametrize(
    ("fn", "tokens", "reason"),
    [
        (single(gpt_fast), (64,), "its tables would have to be copied"),
        (lambda *args: sd3(*args) * 2, (333, 4096), "the `mul` after it"),
    ],
)
def test_where_it_does_not(fn, tokens, reason, unforced):
    (site,) = vendorfuse.explain(fn, "sm90")(*of_flux(*tokens)).sites
    assert reason in site.reason


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sd3.5", "flux"])
def test_the_attention_of_diffusers(model):
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    sd = pytest.importorskip("diffusers.models.attention_processor")
    sizes = {"query_dim": 64, "heads": 2, "dim_head": 32, "added_kv_proj_dim": 64, "out_dim": 64}
    args, options = (rand(1, 6, 64), rand(1, 3, 64)), {}
    if model == "flux":
        layer = flux.FluxAttention(**sizes)
        options = {"image_rotary_emb": (rand(9, 32), rand(9, 32))}
    else:
        processor = sd.JointAttnProcessor2_0()
        layer = sd.Attention(**sizes, qk_norm="rms_norm", context_pre_only=False, processor=processor)
    for parameter in layer.to(DEVICE).parameters():
        torch.nn.init.normal_(parameter, std=1 if parameter.dim() == 1 else 0.125)

    def results(call):
        outputs = call(*args, **options)
        return outputs, torch.autograd.grad(sum(output.square().mean() for output in outputs), [*layer.parameters()])

    with launches() as ran:
        got = results(without_inductor(layer))
    assert (ran["rope_cat"], ran["rope_backward"]) == (2, 4)
    torch.testing.assert_close(got, results(layer), rtol=1e-4, atol=1e-4)
