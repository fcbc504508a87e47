"""Linears with low-rank adapters: in training, in a prefill and in a decode step."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, INF, check, rand, without_recompiling
from tests.support.observe import check_fused, fusing, launches, lowered, rest_in_eager, sample, without_inductor
from vendorfuse.benchmark.models import decoding
from vendorfuse.lowering.ops.low_rank import product
from vendorfuse.lowering.ops.low_rank.op import LOW_RANK
from vendorfuse.lowering.runtime.dispatch import load_kernels
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.tensors import tree_leaves

M, K, N = 70, 160, 48
PLAIN, ADDED = "linear+low_rank", "linear+add+low_rank"
DTYPES = [(BF16, BF16), (BF16, F32), (F16, F16), (F32, F32)]  # of the base and of the adapter
slow = pytest.mark.slow


def weights(dtype=BF16, own=None, rank=16, n=N, k=K):
    own = own or dtype
    a, b = rand(rank, k, dtype=own, scale=k**-0.5), rand(n, rank, dtype=own, scale=rank**-0.5 / 2)
    return rand(n, k, dtype=dtype, scale=k**-0.5), a, b


def as_peft(x, w, a, b, bias=None, scale=1.5, dropout=lambda x: x):
    y = F.linear(x, w, bias)
    return (y + F.linear(F.linear(dropout(x.to(a.dtype)), a), b) * scale).to(y.dtype)


def as_loralib(x, w, a, b):
    y = F.linear(x, w)
    y += (x @ a.T @ b.T) * 0.25
    return y


def with_alpha(x, w, a, b):
    return torch.add(x @ w.T, x @ a.T @ b.T, alpha=3)


def adapter_first(x, w, a, b):
    return 32 * F.linear(F.linear(x, a), b) / 16 + F.linear(x, w)


def gated(x, *tensors):
    return F.silu(as_peft(x, *tensors[:3])) * as_peft(x, *tensors[3:])


def three(x, *tensors):
    return tuple(as_peft(x, *tensors[i : i + 3]) for i in (0, 3, 6))


def with_residual(x, residual, *tensors):
    return residual + as_peft(x, *tensors)


@pytest.mark.parametrize(("dtypes", "rank", "grad"), sample(DTYPES, [16, 4, 128], [True, False], every=5))
def test_ranks_and_dtypes(dtypes, rank, grad):
    check_fused(as_peft, PLAIN, rand(2, M, K, dtype=dtypes[0]), *weights(*dtypes, rank), grad=grad)


@pytest.mark.parametrize(("fn", "rows"), sample([as_loralib, with_alpha, adapter_first], [M, 1], every=2))
def test_spellings(fn, rows):
    check_fused(fn, PLAIN, rand(rows, K, dtype=BF16), *weights(), grad=rows > 1)


@pytest.mark.parametrize("rows", [M, 3])
def test_weights_of_in_by_out(rows):
    tensors = (t.t().contiguous() for t in weights())
    check_fused(lambda x, w, a, b: x @ w + x @ a @ b, PLAIN, rand(rows, K, dtype=BF16), *tensors, grad=rows == M)


@pytest.mark.smoke
def test_a_frozen_base_with_a_bias():
    args = rand(M, K, dtype=BF16), *weights(BF16, F32), rand(N, dtype=BF16)
    check_fused(as_peft, PLAIN, *args, grad={0, 2, 3})


@pytest.mark.parametrize(("fn", "dtypes"), sample([gated, three], DTYPES[:3], every=2))
def test_adapters_that_share_an_input_read_it_once(fn, dtypes):
    count = 2 if fn is gated else 3
    args = rand(M, K, dtype=dtypes[0]), *(t for rank in (8, 20, 4)[:count] for t in weights(*dtypes, rank))
    check_fused(fn, PLAIN, *args, grad=True)
    with launches() as ran:
        ys = without_inductor(fn)(*(t.requires_grad_() for t in args))
        sum(y.sum() for y in ([ys] if fn is gated else ys)).backward()
    assert ran["low_rank_product"] == 2 + 2 * count  # x forward and backward, and two products of each gradient


@pytest.mark.parametrize("used", [(1,), pytest.param((0, 2), marks=slow)])
def test_a_result_without_a_gradient_gives_its_weights_none(used):
    """An optimizer would decay them if it were zero."""

    def fn(*args):
        return tuple(y if i in used else y.detach() for i, y in enumerate(three(*args)))

    args, compiled = (rand(M, K, dtype=BF16), *weights(), *weights(), *weights()), without_inductor(fn)
    with fusing(PLAIN):
        check(fn, *args, grad=True, compiled=compiled)
    ys = compiled(*(t.requires_grad_() for t in args))
    sum(ys[i].sum() for i in used).backward()
    assert [t.grad is not None for t in args[1:]] == [i in used for i in range(3) for _ in range(3)]


@pytest.mark.parametrize("infinite", ["x", "b"])
def test_an_infinity_meets_a_float32_adapter_that_fits_in_bfloat16(infinite):
    x, (w, a, b) = torch.eye(M, K, dtype=BF16, device=DEVICE), weights(rank=1)
    (x if infinite == "x" else b)[1, 0] = INF
    check_fused(as_peft, PLAIN, x, w, a.float(), b.float())


def test_the_residual_add():
    check_fused(with_residual, ADDED, rand(M, K, dtype=BF16), rand(M, N, dtype=BF16), *weights(BF16, F32))


@pytest.mark.parametrize(("base", "dtype"), sample([BF16, F32], [BF16, F16], every=2))
def test_autocast(base, dtype):
    def fn(*args):
        with torch.autocast(DEVICE, dtype):
            return gated(*args)

    base = dtype if base != F32 else base
    check_fused(fn, PLAIN, rand(M, K, dtype=base), *weights(base, F32), *weights(base, F32), grad=True)


def test_under_autocast_gradients_meet_in_float32():
    """Each product's is finite in float16, and their sum is not."""

    def fn(x, w, a, b):
        with torch.autocast(DEVICE, F16):
            return as_peft(F.rms_norm(x, (K,)), w, a, b, scale=1)

    x, w, a, b = (torch.zeros_like(t) for t in (rand(M, K), *weights(F32)))
    x[:, 1], w[0, 0], a[0, 0], b[0, 0] = 1, 4e4, 200, 200
    with fusing("rms_norm", PLAIN):
        without_inductor(fn)(x.requires_grad_(), w, a, b)[:, 0].sum().backward()
    torch.testing.assert_close(x.grad[:, 0], torch.full_like(x[:, 0], 8e4 * K**0.5), rtol=1e-3, atol=0)


def test_dropout_stays_in_the_graph_with_the_first_product():
    def fn(x, keep, *tensors):
        return as_peft(x, *tensors, dropout=lambda x: x * keep / 0.9)

    check_fused(fn, PLAIN, rand(M, K, dtype=BF16), rand(M, K) > -1, *weights(BF16, F32), grad=True)


def test_a_scale_is_applied_after_a_float16_product():
    x, (w, a, b) = rand(M, K, dtype=F16), weights(F16)
    check_fused(lambda *args: as_peft(*args, scale=64), PLAIN, x, w, a * 4000, b / 4000)


def test_float32_adapters_on_float16_are_left():
    report = vendorfuse.explain(as_peft, "sm90")(rand(M, K, dtype=F16), *weights(F16, F32))
    assert not lowered(report) and "range" in report.sites[0].reason


def as_dora(x, w, a, b):
    norm = (w.float() + b.float() @ a.float()).norm(dim=1).to(w.dtype)
    y = F.linear(x, w)
    return y + (1 / norm - 1) * y + F.linear(F.linear(x, a), b) / norm


LOOK_ALIKES = {
    "dora": as_dora,
    "a bottleneck": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a).relu(), b),
    "a difference": lambda x, w, a, b: F.linear(F.linear(x, a), b) - F.linear(x, w),
    "a scaled base": lambda x, w, a, b: torch.add(F.linear(F.linear(x, a), b), F.linear(x, w), alpha=2),
    "one row for all": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x[:1], a), b),
    "a bias": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b, b[:, 0]) * 2,
    "the base's result is kept": lambda x, w, a, b: (y := F.linear(x, w), y + F.linear(F.linear(x, a), b)),
    "no scale at all": lambda x, w, a, b: as_peft(x, w, a, b, scale=0),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    with vendorfuse.record() as report:
        fn = LOOK_ALIKES[name]
        check(fn, rand(M, K), *weights(F32), grad=True, compiled=without_inductor(fn))
    assert not any("low_rank" in site for site in lowered(report))


def test_the_pattern_can_be_disabled(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_DISABLE", "low_rank")
    report = vendorfuse.explain(as_loralib, "sm90")(rand(M, K, dtype=BF16), *weights())
    assert lowered(report) == ["linear+add"]


@pytest.mark.parametrize("target", ["gfx942", "ascend"])
def test_other_targets(target, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    check_fused(as_peft, PLAIN, rand(M, K, dtype=BF16), *weights(BF16, F32), grad=True)


def test_dynamic_rows():
    compiled, tensors = without_inductor(as_peft), weights(BF16, F32)

    def fn(x, *tensors):
        torch._dynamo.mark_dynamic(x, 0)
        return compiled(x, *tensors)

    with fusing(PLAIN):
        check(as_peft, rand(M, K, dtype=BF16), *tensors, grad=True, compiled=fn)
        check(as_peft, rand(5, K, dtype=BF16), *tensors, grad=True, compiled=without_recompiling(fn))


def checkpointed(forward):
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)


def test_inside_a_checkpoint():
    check_fused(checkpointed(as_peft), PLAIN, rand(M, K, dtype=BF16), *weights(BF16, F32), grad=True)


def test_a_second_derivative():
    def second(fn):
        x, w, a, b = (t.clone().requires_grad_() for t in args)
        (da,) = torch.autograd.grad(fn(x, w, a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(da.sum(), (x, b))

    args = rand(M, K), *weights(F32)
    with fusing(PLAIN):
        torch.testing.assert_close(second(without_inductor(as_peft)), second(as_peft), rtol=1e-3, atol=1e-3)


# The narrow products


def test_three_terms_are_a_float32_exactly():
    values = torch.cat([rand(999), rand(99, scale=1e30), torch.tensor([INF, -INF, 0, 3.4e38], device=DEVICE)])
    assert torch.equal(sum(term.double() for term in product.as_bfloat16(values, 3)), values.double())


@pytest.mark.parametrize("by_column", [False, True])
def test_a_long_product_has_float32s_precision(by_column):
    x, narrow = rand(40, 2100, dtype=BF16), rand(2100, 20)
    x = x.t().contiguous().t() if by_column else x
    x[3, 5] = -INF
    assert load_kernels(LOW_RANK)
    with launches() as ran:
        check(
            lambda x, narrow: x.to(narrow.dtype) @ narrow * 3, x, narrow,
            compiled=lambda x, narrow: product.narrow_product(x, narrow, 3.0, compile_tag("sm90")),
        )  # fmt: skip
    assert ran == {"low_rank_product": 1}


# Decode


def normed(fn):
    return lambda x, *tensors: fn(F.rms_norm(x, (K,)), *tensors)


def q_and_v(x, k, *tensors):
    return as_peft(x, *tensors[:3]), F.linear(x, k), as_peft(x, *tensors[3:])


@pytest.mark.parametrize(("rows", "dtypes"), sample([1, 5], [*DTYPES[:2], (F16, F32)], every=2))
def test_a_decode_step_takes_two_launches(rows, dtypes):
    x = rand(rows, K, dtype=dtypes[0])
    pair = *weights(*dtypes), *weights(*dtypes)
    for fn, patterns, args in (
        (normed(gated), f"rms_norm+{PLAIN}", pair),
        (normed(q_and_v), f"rms_norm+{PLAIN}", (weights(*dtypes)[0], *pair)),
        (with_residual, ADDED, (rand(rows, N, dtype=dtypes[0]), *pair[:3])),
    ):
        torch.compiler.reset()
        check_fused(fn, patterns, x, *args)
        with launches() as ran:
            without_inductor(fn)(x, *args)
        assert ran == {"linear_decode": 2}


def test_a_decode_step_with_adapters_of_two_ranks():
    args = rand(1, K, dtype=BF16), *(t for rank in (8, 8, 4) for t in weights(rank=rank))
    with fusing(f"rms_norm+{PLAIN}", PLAIN):
        check(normed(three), *args, compiled=without_inductor(normed(three)))


def test_a_decode_step_on_a_quantized_base():
    def fn(x, codes, scales, a, b):
        return F.linear(x, codes.to(x.dtype)) * scales + F.linear(F.linear(x, a), b) * 2

    codes, scales = (rand(N, K) * 30).to(torch.int8), rand(N, dtype=BF16, scale=0.003)
    check_fused(fn, "linear+dequant+low_rank", rand(1, K, dtype=BF16), codes, scales, *weights()[1:])


# By default


def explained(target, rows, trains=True, dtype=F32):
    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains)

    linear = empty(8192, 2048), empty(16, 2048, dtype=dtype), empty(8192, 16, dtype=dtype)
    return vendorfuse.explain(gated, target)(empty(rows, 2048), *linear, *map(torch.empty_like, linear)).sites


def test_by_default_on_hopper_the_gate_is_in_the_gemm(unforced):
    (site,) = explained("sm90", 8192, trains=False)
    assert [launch.kernel for launch in site.launches] == ["low_rank_product", "linear_hopper"]
    assert site.launches[1].constants["K2"] == 2 * 3 * 16


def test_by_default_another_card_times_it_with_the_blas(unforced):
    (site,) = explained("sm80", 8192, trains=False)
    assert site.kernel and site.awaits_timing and "linear_plain" not in {launch.kernel for launch in site.launches}


def test_by_default_a_small_one_is_left(unforced):
    assert not any(site.kernel for site in explained("sm90", 100))


@pytest.mark.parametrize("dtypes", DTYPES[1:3])
def test_the_blas_in_place_of_our_gemm(dtypes, unforced, monkeypatch):
    monkeypatch.setattr("vendorfuse.lowering.ops.low_rank.op.MIN_ELEMENTS", 0)
    args = rand(M, K, dtype=dtypes[0]), *weights(*dtypes), rand(N, dtype=dtypes[0])
    for given in (args, args[:-1]):
        with launches() as ran:
            check_fused(as_peft, PLAIN, *given, grad=True)
        assert set(ran) == {"low_rank_product"}


# peft


def tiny_lora(dropout=0.0, **options):
    peft, transformers = (pytest.importorskip(name) for name in ("peft", "transformers"))
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE, BF16)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout, **options)
    return peft.get_peft_model(model, lora)


def gradients(model, forward, tokens):
    model.zero_grad()
    torch.manual_seed(1)
    forward(tokens, labels=tokens, use_cache=False).loss.backward()
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    ("dropout", "options", "checkpoints", "sites"),
    [
        (0.0, {}, False, 4),
        pytest.param(0.1, {}, False, 6, marks=slow),
        pytest.param(0.0, {"use_rslora": True}, True, 4, marks=slow),
        pytest.param(0.0, {"use_dora": True}, False, 0, marks=slow),
    ],
)
def test_training_with_peft(dropout, options, checkpoints, sites):
    model, tokens = tiny_lora(dropout, **options).train(), torch.randint(50, (2, 9), device=DEVICE)
    layers = model.get_base_model().model.layers
    wanted = gradients(model, model, tokens)
    with vendorfuse.record() as report, launches() as ran:
        for layer in layers:
            compiled = torch.compile(layer.forward, backend=rest_in_eager)
            layer.forward = checkpointed(compiled) if checkpoints else compiled
        got = gradients(model, model, tokens)
    assert sum("low_rank" in name for name in lowered(report)) == sites, report
    assert bool(ran["low_rank_product"]) == bool(sites)
    assert (got - wanted).norm() < 0.03 * wanted.norm()


@slow
def test_a_decode_step_with_peft_leaves_no_product_behind():
    left = []

    def backend(gm, inputs):
        forward = rest_in_eager(gm, inputs)
        left.extend(node.name for node in gm.graph.nodes if node.target is F.linear)
        return forward

    model = tiny_lora().eval().get_base_model()
    step = decoding.workload(model, torch.randint(50, (1, 4), device=DEVICE), capacity=8)
    with torch.no_grad(), vendorfuse.record() as report:
        got = torch.compile(step.model, backend=backend)(*step.args, **step.kwargs)
        step.rewind()
        torch.testing.assert_close(
            tree_leaves(got)[0], tree_leaves(step.model(*step.args, **step.kwargs))[0], rtol=0.05, atol=0.05
        )
    assert sum("low_rank" in name for name in lowered(report)) == 4 and not left


@slow
@pytest.mark.parametrize("fn", [gated, three])
def test_through_inductor(fn):
    args = (t for _ in range(2 if fn is gated else 3) for t in weights(BF16, F32))
    check_fused(fn, PLAIN, rand(2, M, K, dtype=BF16), *args, grad=True, inductor=True)
