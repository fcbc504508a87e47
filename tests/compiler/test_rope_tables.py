"""Tables of sines and cosines are stored once, where Inductor would compute them for every head."""

import re
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.support.compare import BF16, DEVICE, F32, build, check, rand, without_recompiling
from tests.support.formulas import rms_norm, rotate
from tests.support.observe import fusing
from vendorfuse.compiler.passes import rope_tables


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(rope_tables, "MIN_WORK", 2**12)


def tables(angles, dtype=F32):
    both = torch.cat([angles, angles], -1)
    return (both.cos() * 1.1).to(dtype), (both.sin() * 1.1).to(dtype)


def layer(x, w, cos, sin):
    return rotate(rms_norm(x, w).unflatten(-1, (8, 32)), cos[:, None], sin[:, None]).flatten(-2)


def model(x, w, angles):
    both = tables(angles, x.dtype)
    return layer(layer(x, w, *both), w, *both)


def arguments(tokens=20, dtype=F32):
    return rand(tokens, 256, dtype=dtype), rand(256, dtype=dtype), rand(tokens, 16)


def stored(fn, *args, **options):
    return vendorfuse.explain(fn, "sm90", options)(*args).stored_tables


@pytest.mark.smoke
@pytest.mark.slow
def test_inductor_computes_them_once_for_the_forward_and_the_backward():
    def sines_computed(backend):
        x, w, angles = arguments()
        compiled = torch.compile(model, backend=backend)
        _, codes = run_and_get_code(lambda: compiled(x.requires_grad_(), w, angles).sum().backward())
        return [len(re.findall(r"(?:math\.|std::|\d\.)sin\(", code)) for code in codes]

    (forward, backward), theirs = sines_computed("vendorfuse"), sines_computed("inductor")
    assert backward == 0 and 0 < forward <= theirs[0] and (DEVICE == "cpu" or forward < sum(theirs))


@pytest.mark.slow
def test_results_and_gradients_at_any_length():
    compiled = build(model, dynamic=True)
    with fusing("rms_norm", backward=True) as report:
        check(model, *arguments(), grad=(0, 1), compiled=compiled)
        check(model, *arguments(7), grad=(0, 1), compiled=without_recompiling(compiled))
    assert len(report.stored_tables) == 2 and "test_rope_tables.py" in report.stored_tables[0]
    assert "2 tables of sines" in str(report)


def test_they_are_stored_as_the_model_rounds_them():
    line = tables.__code__.co_firstlineno + 2
    assert stored(model, *arguments(dtype=BF16)) == [f"{__file__}:{line}"] * 2


def test_for_many_small_users():
    def deep(x, w, angles):
        both = tables(angles)
        for _ in range(rope_tables.MAX_USERS):
            x = layer(x, w, *both)
        return x

    with mock.patch.object(rope_tables, "MIN_WORK", 2**23):
        assert len(stored(deep, *arguments(1))) == 2


def test_for_a_checkpointed_layer():
    assert len(stored(lambda x, w, a: checkpoint(layer, x, w, *tables(a), use_reentrant=False), *arguments())) == 2


def overwritten(x, w, angles):
    cos, sin = tables(angles)
    first_rows = cos[:2], sin[:2]
    y = layer(x, w, cos, sin)
    for rows in first_rows:
        rows.zero_()
    return layer(y, w, cos, sin), cos, *first_rows


def test_their_views_and_updates_keep_their_meaning():
    with fusing("rms_norm") as report:
        check(overwritten, *arguments())
    assert len(report.stored_tables) == 2


def per_head(x, w, cos, sin):
    return rotate(rms_norm(x.unflatten(-1, (8, 32)), w[:32]), cos[:, None], sin[:, None])


@pytest.mark.parametrize("make", [tables, lambda a: (a.repeat(1, 2) * 2, a.repeat(1, 2) + 1)], ids=["sines", "other"])
def test_our_kernels_share_one_copy_however_many_layers_there_are(make):
    def deep(x, w, angles):
        both = make(angles)
        for _ in range(4):
            x = per_head(x, w, *both).flatten(-2)
        return x

    with torch.no_grad(), fusing(*["rms_norm+rope"] * 4) as report:
        _, (code,) = run_and_get_code(check, deep, *arguments())
    assert len(re.findall(r"empty_strided\w+\(\(20, (?:1, )?32\)", code)) <= 2
    assert len(report.stored_tables) == 2


@pytest.mark.parametrize("copy", [torch.clone, lambda t: t.repeat(1, 1)], ids=["clone", "repeat"])
def test_a_table_that_copies_an_input_stays_apart_from_it(copy):
    def snapshot(x, w, cos, sin):
        before = copy(cos)
        cos.add_(1)
        return per_head(x, w, before, sin), before

    x, w, angles = arguments()
    cos, sin = tables(angles)
    expected = cos.clone()
    with fusing("rms_norm+rope") as report:
        _, before = build(snapshot)(x, w, cos, sin)
    assert len(report.stored_tables) == 1 and torch.equal(before, expected) and torch.equal(cos, expected + 1)


LEFT_ALONE = {
    "nothing else is ours": lambda x, w, a: rotate(x.view(-1, 8, 32), *(t[:, None] for t in tables(a))),
    "not broadcast": lambda x, w, a: rms_norm(x, w) * x.sin(),
    "little work": lambda x, w, a: model(x[:1], w, a[:1]),
    "they have gradients": lambda x, w, a: model(x, w, a * torch.ones(16, device=a.device, requires_grad=True)),
    "our kernel makes them": lambda x, w, a: x.view(-1, 16, 16) * rms_norm(a.sin(), w[:16])[:, None],
    "they are given": lambda x, w, a: per_head(x, w, x[:, :32], x[:, 32:64]),
    "little of them is read": lambda x, w, a: per_head(x[:2], w, *(table[:2] for table in tables(a))),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    assert not stored(LEFT_ALONE[name], *arguments())


def test_disabling_rope_leaves_them_too():
    assert not stored(model, *arguments(), **{"vendorfuse.disable": "rope"})
