"""Attention of many queries under a mask that depends on data, a bias, a cap or sinks."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, INF, build, check, needs_gpu, rand, without_recompiling
from tests.support.decoding import attend, filled, ints, repeated, scores_of, sdpa
from tests.support.models import MODELS, inputs
from tests.support.observe import check_fused, fusing, launches, rest_in_eager, sample, without_inductor
from vendorfuse.lowering.ops.flash_attention import summary

LENGTH, WIDTH = (333, 64) if DEVICE == "cuda" else (44, 32)
LOWEST = torch.finfo(BF16).min

pytestmark = pytest.mark.usefixtures("small_tiles")


def heads(dtype=BF16, tokens=LENGTH, slots=LENGTH, batch=2, counts=(2, 1), widths=(WIDTH, WIDTH)):
    sizes = (tokens, counts[0], widths[0]), (slots, counts[1], widths[0]), (slots, counts[1], widths[1])
    return [rand(batch, *size, dtype=dtype).transpose(1, 2) for size in sizes]


def grid(x):
    """The numbers of the queries and the keys, for a tensor with a column for each."""
    at = torch.arange(x.shape[-1], device=x.device)
    return at[None, None, :, None], at[None, None, None, :]


def causal(x):
    query, key = grid(x)
    return key <= query


def padded(x):
    return causal(x) & x.bool()[:, None, None]


def packed(x):
    documents, (query, key) = (x == 0).cumsum(-1), grid(x)
    sequence = torch.arange(len(x), device=x.device)[:, None, None, None]
    return (key <= query) & (documents[sequence, query] == documents[sequence, key])


def window(x):
    query, key = grid(x)
    return padded(x) & (query - key < 25)


def both_ways(x):
    query, key = grid(x)
    return ((query - key).abs() <= 20) & x.bool()[:, None, None]


def with_prefix(x):
    return causal(x) | (grid(x)[1] < x.sum(-1)[:, None, None, None] // 2)


def hidden_elsewhere(x):
    later = torch.ones(x.shape[-1], x.shape[-1], device=x.device).triu(1).bool()
    return ~(later | (x == 0)[:, None, None])


def scattered_documents(x):
    return causal(x) & (x[:, None, :, None] == x[:, None, None, :])


def two_runs(x):
    return window(x) | (grid(x)[1] < 2)


def unsorted_positions(x):
    return x.cumsum(-1).flip(-1)[:, None, None] % 7 <= grid(x)[0] % 7


def summed_along_the_batch(x):
    count = (x == 0).cumsum(0)
    return count[:, None, :, None] == count[:, None, None, :]


def looked_up_from_the_end(x):
    sequence, (query, key) = torch.arange(len(x), device=x.device)[:, None, None, None], grid(x)
    return x.bool().cumsum(-1)[sequence, key - 9] <= query


RUNS = [padded, packed, window, both_ways, with_prefix, hidden_elsewhere, lambda x: x.bool()[:, None, None]]
NO_RUNS = [scattered_documents, two_runs, unsorted_positions, summed_along_the_batch, looked_up_from_the_end]
MASKS = {mask.__name__.replace("<lambda>", "keys_alone"): mask for mask in RUNS + NO_RUNS}


def tokens(kind="mixed", length=LENGTH):
    """A tokenizer's attention_mask."""
    x = torch.ones(2, length, dtype=torch.int64, device=DEVICE)
    if kind in ("left", "mixed"):
        x[0, : length // 2 - 3] = 0
    if kind in ("right", "mixed"):
        x[1, -length // 2 :] = 0
    if kind == "holes":
        x[0, 3::11] = x[1] = 0
    return x


def variant(report):
    (site,) = report.sites
    return site.variant


@pytest.mark.parametrize(("name", "data"), sample(MASKS, ("mixed", "holes", "ones"), every=3))
def test_a_mask_that_depends_on_data(name, data):
    def fn(q, k, v, x):
        return attend(q, k, v, MASKS[name](x))

    with fusing("attention", backward=True) as report:
        check(fn, *heads(), tokens(data), grad=True, compiled=without_inductor(fn))
    assert variant(report).get("mask_is_runs", False) == (MASKS[name] in RUNS)


@pytest.mark.parametrize(
    ("length", "tokens_first", "dynamic"),
    [(LENGTH, False, False), (LENGTH, True, False), (LENGTH, False, True), (1, False, False), (3, True, True)],
)
def test_heads_that_are_joined_to_the_batch_except_for_the_mask(length, tokens_first, dynamic):
    def fn(q, k, v, x):
        scores = torch.bmm(q, k.mT).view(len(x), -1, q.shape[1], k.shape[1])
        scores = scores.masked_fill(x[:, None, None] == 0, LOWEST).flatten(0, 1)
        y = torch.bmm(scores.softmax(-1), v)
        return y.transpose(0, 1).contiguous() if tokens_first else y

    q, k, v = (each.flatten(0, 1) for each in heads(tokens=length, counts=(3, 3)))
    compiled, trains = torch.compile(fn, backend=rest_in_eager, dynamic=dynamic), length == LENGTH
    with fusing("attention", backward=trains):
        check(fn, q / 4, k, v, tokens(), grad=trains, compiled=compiled)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_taken_for_runs_only_if_they_give_it_back(name):
    """Whatever the data. So each of the others is right to be read."""
    args, fn = heads(), lambda q, k, v, x: attend(q, k, v, MASKS[name](x))
    config = summary.FlashConfig("bfloat16", None, 1.0, mask_is_runs=True)

    def follows_from_runs(x):
        mask = MASKS[name](x).expand(2, 1, LENGTH, LENGTH)
        found = summary.summarised(summary.FlashArgs(*args, mask), config)
        first, last, _ = found.runs[..., None].unbind(2)
        return torch.equal(mask, (grid(x)[1] >= first) & (grid(x)[1] < last) & found.live[:, :, None])

    is_proved = variant(vendorfuse.explain(fn, "sm90")(*args, tokens())).get("mask_is_runs", False)
    assert is_proved == all(follows_from_runs(torch.randint(2, (2, LENGTH), device=DEVICE)) for _ in range(5))


def test_empty_tiles_are_not_read():
    def fn(q, k, v, x):
        return attend(q, k, v, padded(x))

    (q, k, v), x = heads(tokens=300, slots=300), tokens("ones", 300)
    x[:, 20:] = 0
    want = fn(q, k, v, x)
    k[:, :, 128:] = v[:, :, 128:] = torch.nan
    with fusing("attention"):
        torch.testing.assert_close(without_inductor(fn)(q, k, v, x), want, atol=0.02, rtol=0.02)


def additive(mask, dtype, fill=None):
    return torch.where(
        mask, torch.tensor(0.0, dtype=dtype, device=DEVICE), fill or torch.finfo(BF16 if dtype != F16 else F16).min
    )


def as_in_transformers(q, k, v, mask):
    weights = F.softmax(scores_of(q, k) + additive(mask, q.dtype), -1, dtype=F32).to(q.dtype)
    return (F.dropout(weights, 0.1, training=False) @ repeated(v, q)).transpose(1, 2).contiguous()


def with_einsum(q, k, v, mask):
    scores = torch.einsum("bhgtd,bhsd->bhgts", q.unflatten(1, (k.shape[1], -1)) * 0.125, k)
    return torch.einsum("bhgts,bhsd->bhgtd", scores.masked_fill(~mask[:, :, None], LOWEST).softmax(-1), v)


def capped(q, k, v, mask):
    return ((scores_of(q, k) / 2).tanh() * 2 + additive(mask, q.dtype)).softmax(-1) @ repeated(v, q)


SPELLINGS = {
    "transformers": as_in_transformers,
    "filled with -inf": filled,
    "filled with the lowest": functools.partial(filled, fill=LOWEST),
    "filled mildly": functools.partial(filled, fill=-3.0),
    "-inf is added": lambda q, k, v, mask: (
        (scores_of(q, k) + additive(mask, q.dtype, -INF)).softmax(-1) @ repeated(v, q)
    ),
    "einsum": with_einsum,
    "capped": capped,
    "sdpa with floats": lambda q, k, v, mask: attend(q, k, v, additive(mask, q.dtype, -INF)),
    "sdpa with a product": lambda q, k, v, mask: attend(q, k, v, mask.to(q.dtype).log()),
}


@pytest.mark.parametrize(("name", "data"), sample(SPELLINGS, ("mixed", "right"), every=2))
def test_a_spelling_keeps_its_rows_with_no_key(name, data):
    """Left padding has such rows: zeros under SDPA, NaN under -inf, and the mean of the values under a finite fill."""
    check_fused(lambda q, k, v, x: SPELLINGS[name](q, k, v, padded(x)), "attention", *heads(), tokens(data), grad=True)


@pytest.mark.parametrize(("dtype", "grad"), [(F16, True), (F32, False)], ids=str)
def test_other_dtypes(dtype, grad):
    """Float32 is taken only if it is forced."""
    check_fused(lambda q, k, v, x: capped(q, k, v, padded(x)), "attention", *heads(dtype), tokens("right"), grad=grad)


SHAPES = {
    "a cached prefix": {"tokens": LENGTH // 3},
    "more queries than keys": {"slots": LENGTH // 3},
    "a few tokens in training": {"tokens": 3},
    "widths of 80 and 48": {"widths": (80, 48), "counts": (3, 1)},
    "a width of 256": {"widths": (256, 256), "batch": 1, "counts": (1, 1)},
    "many heads": {"batch": 3, "counts": (12, 6), "tokens": 20, "slots": 20},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name):
    def fn(q, k, v, offset):
        query, key = (torch.arange(t.shape[2], device=DEVICE) for t in (q, k))
        return sdpa(q, k, v, key <= query[:, None] + offset, enable_gqa=True)

    check_fused(fn, "attention", *heads(**SHAPES[name]), ints(17), grad=True)


@pytest.mark.parametrize("shape", [(2, 1, LENGTH, LENGTH), (2, LENGTH, LENGTH), (LENGTH, 1)], ids=str)
def test_any_mask_at_all(shape):
    mask = torch.rand(shape).to(DEVICE) < 0.3
    check_fused(lambda q, k, v, mask: filled(q, k, v, mask, LOWEST), "attention", *heads(), mask, grad=True)


SHARED = {
    "by the sequences": lambda q, k, v, x: attend(q, k[:1], v[:1], padded(x)),
    "keys by the heads": lambda q, k, v, x: sdpa(q, k[:, :1], v, padded(x)),
    "values by the heads": lambda q, k, v, x: sdpa(q, k, v[:, :1].expand_as(v), padded(x)),
}


@pytest.mark.parametrize("name", SHARED)
def test_keys_and_values_that_are_shared(name):
    """TMA, which cannot repeat them, is for 16 bits only."""
    dtype, grad = (BF16, False) if DEVICE == "cuda" else (F32, True)
    check_fused(SHARED[name], "attention", *heads(dtype, 20, 20, counts=(2, 2)), tokens("right", 20), grad=grad)


def test_a_mask_that_is_one_number():
    check_fused(
        lambda q, k, v, mask: sdpa(q[0], k[0], v[0], mask), "attention", *heads(tokens=20), rand(1, dtype=BF16)[0]
    )


def as_t5(q, k, v, table, x):
    heads_inner = table.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    return attend(q, k, v, torch.where(padded(x), heads_inner[None], LOWEST))


BIASES = {
    "as T5": as_t5,
    "alone": lambda q, k, v, table, x: attend(q, k, v, table[None]),
    "for all heads": lambda q, k, v, table, x: attend(q, k, v, table[0]),
    "ALiBi": lambda q, k, v, table, x: (
        (scores_of(q, k) + table[:, :1]).masked_fill(~padded(x), LOWEST).softmax(-1) @ repeated(v, q)
    ),
    "after the fill": lambda q, k, v, table, x: (
        (scores_of(q, k).masked_fill(~padded(x), LOWEST) + table).softmax(-1) @ repeated(v, q)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BIASES)
def test_a_bias_gets_its_gradient(name):
    data = tokens("right" if name == "as T5" else "mixed")  # torch's own kernels disagree on a row of the lowest number
    check_fused(BIASES[name], "attention", *heads(), rand(2, LENGTH, LENGTH, dtype=BF16), data, grad=True)


def test_a_masked_bias_that_is_viewed_without_grad_gets_none():
    def fn(q, k, v, table, x):
        mask = torch.where(padded(x), table, -INF)
        with torch.no_grad():
            mask = mask.view(mask.shape)
        return attend(attend(q, k, v, mask), k, v, mask)

    table = rand(2, 20, 20, dtype=BF16).requires_grad_()
    with fusing("attention"):
        y = without_inductor(fn)(*heads(tokens=20, slots=20), table, tokens("right", 20))
    assert not torch.autograd.grad(y.sum(), table, materialize_grads=True)[0].any()


def test_sinks_get_their_gradient():
    def fn(q, k, v, sinks, x):
        scores = scores_of(q, k) + additive(window(x), q.dtype)
        scores = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(v, q)

    check_fused(fn, "attention", *heads(counts=(4, 2)), rand(4, dtype=BF16), tokens(), grad=True)


def test_a_cap_without_a_mask():
    check_fused(
        lambda q, k, v: (scores_of(q, k).tanh() * 5).softmax(-1) @ repeated(v, q), "attention", *heads(), grad=True
    )


def test_under_autocast_the_repeats_gradients_are_summed_in_float32():
    def fn(q, k, v, x):
        with torch.autocast(DEVICE, F16):
            return attend(q, k, v, torch.where(padded(x), 0.0, -1e9))

    q, k, v = heads(F32, counts=(8, 1))
    with fusing("attention", backward=True):
        y = without_inductor(fn)(q * 0, k, v.requires_grad_(), tokens())
        y.backward(torch.full_like(y, 4000.0))
    assert y[0, :, 0].eq(0).all(), "in float16 that fill is -inf"
    assert v.grad.isfinite().all() and v.grad.max() > torch.finfo(F16).max


def test_under_autocast_the_layers_gradients_of_a_bias_are_summed_in_float32():
    def fn(q, k, v, bias):
        with torch.autocast(DEVICE, F16):
            return [sdpa(q, k, v, bias) for _ in range(3)]

    zeros = torch.zeros(1, 1, 16, 16, device=DEVICE)
    bias, values = zeros.clone().requires_grad_(), zeros.index_fill(2, ints(0), 1.0)
    with fusing("attention", backward=True):
        results = without_inductor(fn)(zeros, zeros, values, bias)
        torch.autograd.backward(results, [torch.full_like(y, 30000.0) for y in results])
    torch.testing.assert_close(bias.grad[0, 0, 0, 0].item(), 3 * 30000 * 15 / 16, rtol=1e-3, atol=0)


def test_a_second_derivative():
    def gradient(run, q, k, v):
        (dq,) = torch.autograd.grad(run(q, k, v, padded(tokens("right"))).square().sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), k)

    args = [tensor.requires_grad_() for tensor in heads(F32)]
    with fusing("attention"):
        torch.testing.assert_close(
            gradient(without_inductor(filled), *args), gradient(filled, *args), atol=1e-3, rtol=1e-3
        )


def test_weights_that_are_returned_are_a_near_miss():
    def fn(q, k, v):
        weights = scores_of(q, k).softmax(-1)
        return weights @ repeated(v, q), weights

    report = vendorfuse.explain(fn, "sm90")(*heads())
    assert not report.sites and "used elsewhere" in report.near_misses[0].reason, report


def two_layers(q, k, v, x, mask_of=padded):
    mask = mask_of(x)
    return attend(attend(q, k, v, mask), k, v, mask)


def test_layers_share_one_summary_unless_the_mask_changes():
    def changing(q, k, v, x):
        mask = padded(x)
        first = attend(q, k, v, mask)
        mask[..., 5] = False
        return attend(first, k, v, mask)

    def summaries(fn):
        def backend(gm, inputs):
            run = rest_in_eager(gm, inputs)
            found.extend(node for node in gm.graph.nodes if "mask_summary" in str(node.target))
            return run

        found = []
        with fusing("attention"):
            check(fn, *heads(), tokens(), compiled=torch.compile(fn, backend=backend))
        return len(found)

    assert summaries(two_layers) == 1
    assert summaries(changing) == 1, "the first makes its own"


@pytest.mark.slow
@pytest.mark.smoke
def test_other_sizes_and_values_need_no_recompile():
    def fn(q, k, v, x):
        return attend(q, k, v, padded(x))

    compiled = build(fn, dynamic=True)
    with fusing("attention", backward=True):
        check(fn, *heads(counts=(4, 1)), tokens(), grad=True, compiled=compiled)
        args = *heads(tokens=29, slots=29, counts=(4, 1)), tokens("holes", 29)
        check(fn, *args, grad=True, compiled=without_recompiling(compiled))


@pytest.mark.slow
@pytest.mark.parametrize("mask_of", [window, packed])
@pytest.mark.parametrize("spelling", [attend, as_in_transformers])
def test_the_dense_mask_is_never_stored(spelling, mask_of):
    def fn(q, k, v, x):
        return spelling(q, k, v, mask_of(x)).sum()

    q, k, v = heads(tokens=203, slots=203)
    with fusing("attention"):
        _, code = run_and_get_code(build(fn), q.requires_grad_(), k, v, tokens(length=203))
    allocations = [line for line in "".join(code).splitlines() if "= empty_strided" in line]
    assert allocations and not [line for line in allocations if "203, 203" in line.partition(")")[0]]


@pytest.mark.slow
def test_in_a_checkpointed_region():
    def fn(q, k, v, x):
        return checkpoint(lambda *args: attend(*args) * 2, q, k, v, padded(x), use_reentrant=False)

    with fusing("attention", backward=True):
        check(fn, *heads(), tokens(), grad=True, compiled=build(fn))


@pytest.mark.usefixtures("norms_only")
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_transformers_with_an_attention_mask(implementation):
    model, ids = MODELS["llama"]().to(DEVICE, BF16), inputs("llama", DEVICE, BF16)["input_ids"][:2]
    model.set_attn_implementation(implementation)
    mask = tokens(length=ids.shape[1])
    with vendorfuse.record() as report, launches() as ran:
        got = torch.compile(model, backend=rest_in_eager)(ids, attention_mask=mask, use_cache=False).logits
    sites = [site for site in report.sites if site.patterns == ("attention",)]
    assert ran["attention_forward"] == 2 and all(site.variant["mask_is_triangular"] for site in sites), report
    is_text = mask.bool()  # for a query with no key, cuDNN differs from torch's other kernels
    torch.testing.assert_close(got[is_text], model(ids, attention_mask=mask).logits[is_text], atol=0.05, rtol=0.05)


@needs_gpu
def test_two_runs_give_the_same_bits():
    compiled, args = (
        without_inductor(two_layers),
        [t.requires_grad_() for t in heads(tokens=2000, slots=2000, counts=(8, 2))],
    )

    def run():
        y = compiled(*args, tokens(length=2000))
        return y, *torch.autograd.grad(y, args, y)

    with fusing("attention", backward=True):
        assert all(map(torch.equal, run(), run()))


def as_bert(q, k, v, x):
    return attend(q, k, v, x.bool()[:, None, None])


@pytest.mark.parametrize(
    ("target", "fn", "settings", "reason"),
    [
        ("sm90", as_bert, {}, None),
        ("sm90", as_bert, {"dtype": F32}, "float32"),
        ("sm90", as_bert, {"widths": (80, 80)}, "would pad each head"),
        ("sm90", two_layers, {"widths": (80, 80)}, None),
        ("sm90", lambda q, k, v, x: attend(q, k, v, q @ k.mT), {}, "no mask to skip by"),
        ("sm80", as_bert, {}, "not been timed"),
        ("sm80", two_layers, {}, None),
        ("gfx942", lambda q, k, v, x: attend(q, k, v, (q @ k.mT).mT), {}, None),
        ("ascend", two_layers, {}, "not been timed"),
    ],
)
@pytest.mark.usefixtures("unforced")
def test_by_default_it_is_taken_only_where_it_gains(target, fn, settings, reason):
    report = vendorfuse.explain(fn, target)(*(tensor.requires_grad_() for tensor in heads(**settings)), tokens())
    assert reason in report.sites[0].reason if reason else report.sites[0].kernel == "attention_forward", report


def test_a_row_of_the_lowest_number_has_its_true_gradient():
    """Every key has the same weight. The backward of PyTorch's fused kernel for the CPU gives each a weight of one."""

    def fn(q, k, v, x):
        return F.scaled_dot_product_attention(q, k, v, torch.where(padded(x), 0.0, LOWEST).to(q.dtype))

    q, k, v = (t.requires_grad_() for t in heads(counts=(1, 1)))
    with fusing("attention"):
        without_inductor(fn)(q, k, v, torch.zeros(2, LENGTH, dtype=torch.int64, device=DEVICE)).sum().backward()
    torch.testing.assert_close(v.grad, torch.ones_like(v))
