"""SDPA of many queries loses a mask that is causal or all true, and its repeated heads."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, INF, build, check, rand, without_recompiling
from tests.support.decoding import attend, repeated, sdpa
from tests.support.models import MODELS, inputs
from tests.support.observe import lowered, rest_in_eager, sample, without_inductor

LENGTH = 24


@contextlib.contextmanager
def rewritten_calls():
    """(is_causal, enable_gqa) of each call that our op makes on real tensors."""
    calls = []

    def noting(q, *args, **options):
        if type(q) is torch.Tensor:
            calls.append((options["is_causal"], options["enable_gqa"]))
        return sdpa(q, *args, **options)

    with mock.patch("vendorfuse.lowering.ops.attention.sdpa._attend", noting):
        yield calls


def heads(dtype=BF16, length=LENGTH, batch=2):
    return [rand(batch, length, count, 32, dtype=dtype).transpose(1, 2) for count in (4, 2, 2)]


def after_the_first(y):
    """The first query has one key, and so a gradient of zero. cuDNN gives zero or 1e-7."""
    return y[:, :, 1:]


def at():
    return torch.arange(LENGTH, device=DEVICE)


def filled_in_place(q):
    mask = torch.zeros(LENGTH, LENGTH, dtype=q.dtype, device=DEVICE)
    mask.masked_fill_(at() > at()[:, None], torch.finfo(F16 if q.dtype == F16 else BF16).min)
    return mask[None, None]


def opened_in_place(q):
    mask = at() <= at()[:, None]
    view = mask[None]
    mask[:4, :4] = True
    return view


CAUSAL = {
    "arange": lambda q: (at() <= at()[:, None]).expand(2, 1, -1, -1),
    "tril": lambda q: torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).tril(),
    "additive": lambda q: torch.full((LENGTH, LENGTH), -INF, dtype=q.dtype, device=DEVICE).triu(1),
    "in place": filled_in_place,
    "a wide window": lambda q: (at() <= at()[:, None]) & (at() > at()[:, None] - 100),
}
OTHERS = {
    "a window": lambda q: (at() <= at()[:, None]) & (at() > at()[:, None] - 23),
    "one key ahead": lambda q: at() <= at()[:, None] + 1,
    "a mild penalty": lambda q: torch.full((LENGTH, LENGTH), -2.0, dtype=q.dtype, device=DEVICE).triu(1),
    "one sequence differs": lambda q: torch.stack([at() <= at()[:, None], at() >= at()[:, None]])[:, None],
    "it depends on data": lambda q: (at() <= at()[:, None]) | (q[0, 0, 0, 0] > 100),
    "a prefix is opened in place": opened_in_place,
}


@pytest.mark.parametrize(("name", "dtype", "grad"), sample(CAUSAL, (BF16, F16, F32), (False, True), every=5), ids=str)
def test_a_causal_mask_is_dropped(name, dtype, grad):
    def fn(q, k, v):
        return after_the_first(attend(q, k, v, CAUSAL[name](q)))

    with vendorfuse.record() as report, rewritten_calls() as calls:
        check(fn, *heads(dtype), grad=grad, compiled=without_inductor(fn))
    assert lowered(report) == ["attention"] and calls == [(True, not grad if DEVICE == "cpu" else dtype != F32)], report


def test_a_causal_mask_is_dropped_at_any_size():
    def fn(q, k, v):
        position = torch.arange(q.shape[2], device=DEVICE) + 5
        everything = (position >= 0)[:, None].expand(-1, k.shape[2])
        return attend(q, k, v, ~(position[:, None] < position)), attend(q, k, v, everything)

    compiled = without_inductor(fn, dynamic=True)
    with rewritten_calls() as calls:
        check(fn, *heads(batch=3), compiled=compiled)
        check(fn, *heads(length=40, batch=5), compiled=without_recompiling(compiled))
    assert calls == [(True, True), (False, True)] * 2


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_that_is_written_out_becomes_sdpa_with_its_own_scale(is_causal):
    def fn(q, k, v):
        scores = (q * 0.5) @ repeated(k, q).mT / 3
        scores = scores.masked_fill(~tril(), -INF) if is_causal else scores
        return (scores.softmax(-1) @ repeated(v, q)).transpose(1, 2).reshape(2, LENGTH, -1)

    q, k, v = heads()
    q[0, 1, 0, 0] = q[1, 2, 20, 3] = torch.nan
    with rewritten_calls() as calls:
        check(fn, q, k, v, compiled=without_inductor(fn))
    assert calls == [(is_causal, True)]


@pytest.mark.parametrize("name", OTHERS)
def test_another_mask_stays(name):
    def fn(q, k, v):
        return attend(q, k, v, OTHERS[name](q))

    with vendorfuse.record() as report:
        check(fn, *heads(), compiled=without_inductor(fn))
    assert [site.kernel for site in report.sites] == ["attention_forward"], report


def test_a_random_mask_stays_and_no_number_is_drawn_for_it():
    def fn(q, k, v):
        return attend(q, k, v, (at() <= at()[:, None]) | (torch.rand(LENGTH, device=DEVICE) > 2)), torch.rand(3)

    args, results = heads(), []
    with vendorfuse.record() as report:
        for run in (without_inductor(fn), fn):
            torch.manual_seed(1)
            results.append(run(*args))
    assert [site.kernel for site in report.sites] == ["attention_forward"] and torch.equal(results[0][1], results[1][1])


def test_a_mask_that_changes_between_two_calls():
    def fn(q, k, v):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE)
        first = attend(q, k, v, mask)
        mask.tril_()
        second = attend(q, k, v, mask)
        mask[:, 3] = False
        return first, second, attend(q, k, v, mask)

    with rewritten_calls() as calls:
        check(fn, *heads(), compiled=without_inductor(fn))
    assert calls == [(False, True), (True, True)]


@pytest.mark.smoke
def test_repeated_heads_with_dynamic_shapes():
    def fn(q, k, v):
        return sdpa(q, repeated(k, q), repeated(v, q), is_causal=True, scale=0.3)

    compiled = build(fn, dynamic=True)
    with vendorfuse.record() as report:
        check(fn, *heads(batch=3), grad=True, compiled=compiled)
        check(fn, *heads(length=40, batch=5), grad=True, compiled=without_recompiling(compiled))
    assert lowered(report) == ["attention"], report


def test_under_autocast_the_repeats_gradients_are_still_summed_in_float32():
    def fn(q, k, v):
        with torch.autocast(DEVICE, F16):
            return attend(q, k, v, CAUSAL["tril"](q))

    with rewritten_calls() as calls:
        check(fn, *heads(F32), grad=True, compiled=without_inductor(fn))
    assert calls == [(True, False)]


@pytest.mark.parametrize(("tokens", "grad"), [(4, False), (1, True)])
def test_a_few_tokens_that_decoding_leaves_lose_their_repeats(tokens, grad):
    def fn(q, k, v):
        return sdpa(q[:, :, :tokens], repeated(k, q), repeated(v, q), is_causal=not grad)

    with rewritten_calls() as calls:
        check(fn, *heads(), grad=grad, compiled=without_inductor(fn))
    assert calls == [(not grad, grad != (DEVICE == "cpu"))]  # FlashAttention's causal mask must be square


def test_dropout_is_left_alone():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), CAUSAL["tril"](q), dropout_p=0.5)

    report = vendorfuse.explain(fn, "sm90")(*heads())
    assert not report.sites and "dropout" in report.near_misses[0].reason, report


@pytest.mark.usefixtures("norms_only")
def test_transformers_without_an_attention_mask():
    model, ids = MODELS["llama"]().to(DEVICE, BF16), inputs("llama", DEVICE, BF16)["input_ids"][:2]
    with rewritten_calls() as calls:
        got = torch.compile(model, backend=rest_in_eager)(ids).logits
    assert calls == [(True, DEVICE == "cuda")] * 2  # the CPU's kernel would round a group's gradient after each head
    torch.testing.assert_close(got, model(ids).logits, atol=0.05, rtol=0.05)


def tril():
    return CAUSAL["tril"](None)


def with_new_storage(q, k, v):
    mask = tril()
    view = mask[None]
    mask.fill_(True)
    y = attend(q, k, v, view)
    mask.set_(tril())
    return y


def written_through_a_view_that_moves(q, k, v):
    mask = tril()
    row = mask[0]
    row.fill_(True)
    row.set_(at() > 0)
    return attend(q, k, v, mask)


def written_by(write):
    def fn(q, k, v):
        mask = tril()
        write(mask)
        return attend(q, k, v, mask)

    return fn


def repeated_without_grad(q, k, v):
    with torch.no_grad():
        keys = repeated(k, q)
    return sdpa(q, keys, repeated(v, q)), k * 2


def flash_only(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(q, repeated(k.mT.contiguous().mT, q), repeated(v, q), is_causal=True)


def shared_keys_and_repeated_values(q, k, v):
    with torch.autocast(DEVICE, F16):
        return sdpa(q, k[:1, :1], repeated(v, q), tril())


EDGES = {
    "shared keys and repeated values": shared_keys_and_repeated_values,
    "a scale of zero": lambda q, k, v: sdpa(q, k, v, tril(), scale=0.0, enable_gqa=True),
    "a negative scale": lambda q, k, v: sdpa(q, k, v, tril(), scale=-0.2, enable_gqa=True),
    "one head of queries": lambda q, k, v: sdpa(q[:, :1], k, v, tril()),
    "keys with no heads": lambda q, k, v: sdpa(q, k[0, 0], v[0, 0]),
    "no sequences": lambda q, k, v: attend(q[:0], k[:0], v[:0], tril()),
    "one key": lambda q, k, v: attend(q, k[:, :, :1], v[:, :, :1], tril()[:, :1]),
    "one row for all queries": lambda q, k, v: attend(q, k, v, tril()[:1].expand(LENGTH, -1)),
    "set_": with_new_storage,
    "set_ of a view": written_through_a_view_that_moves,
    "data is written": written_by(lambda mask: mask.data.fill_(True)),
    "out": written_by(lambda mask: torch.ones(LENGTH, dtype=torch.bool, device=DEVICE, out=mask[0])),
    "transposed in place": written_by(lambda mask: mask.t_()),
    "repeated without grad": repeated_without_grad,
    "detached repeats": lambda q, k, v: (sdpa(q, repeated(k, q).detach(), repeated(v, q)), k * 2),
    "flash only, with strided keys": flash_only,
}


@pytest.mark.parametrize("name", EDGES)
def test_an_unusual_call_gives_what_eager_gives(name):
    if DEVICE == "cuda" and name in ("a scale of zero", "a negative scale", "no sequences"):
        pytest.skip("eager fails there, in cuDNN")
    fn, results = EDGES[name], []
    args = [tensor.requires_grad_() for tensor in heads()]
    for run in (without_inductor(fn), fn):
        outputs = tree_leaves(run(*args))
        gradients = torch.autograd.grad(sum(y.sum() for y in outputs), args, materialize_grads=True)
        results.append((outputs, gradients))
    torch.testing.assert_close(*results, atol=0.1, rtol=0.03)


def test_a_users_wrapper_of_sdpa_is_applied_once(monkeypatch):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, tril(), enable_gqa=True)

    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **options: -sdpa(*args, **options))
    with vendorfuse.record() as report:
        check(fn, *heads(), compiled=without_inductor(fn))
    assert lowered(report) == ["attention"], report


def test_a_mask_on_the_meta_device():
    def fn(q, k, v):
        return attend(q, k, v, torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="meta").tril())

    with vendorfuse.record() as report:
        y = without_inductor(fn)(*(tensor.to("meta") for tensor in heads()))
    assert y.shape == (2, 4, LENGTH, 32) and not report.fallbacks, report


def test_an_expanded_mask_is_not_written_out():
    def fn(q):
        mask = torch.full((256, 256), -INF, dtype=BF16).triu(1)
        return sdpa(q, q, q, mask.expand(2**20, 32, -1, -1))

    report = vendorfuse.explain(fn, "sm90")(torch.empty(2**20, 32, 256, 8, dtype=BF16, device="meta"))
    assert lowered(report) == ["attention"], report


def test_a_graph_that_assigns_to_data_goes_to_inductor():
    def fn(q, k, v, other):
        other.data = q + 1
        return attend(q, k, v, tril())

    report = vendorfuse.explain(fn, "sm90")(*heads(), heads()[0])
    assert not report.sites and "set_" in report.fallbacks[0], report


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, CheckpointPolicy.PREFER_RECOMPUTE], ids=str)
def test_in_a_checkpointed_region(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    options = {} if policy is None else {"context_fn": contexts}

    def fn(q, k, v):
        return checkpoint(
            lambda *args: after_the_first(attend(*args, tril())) * 2, q, k, v, use_reentrant=False, **options
        )

    with vendorfuse.record() as report:
        check(fn, *heads(), grad=True, compiled=build(fn))
    assert lowered(report) == ["attention"], report
