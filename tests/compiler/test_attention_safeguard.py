"""Inductor's rewrite of written-out attention reaches the sites that it gets right, and no others."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from tests.support.compare import BF16, DEVICE, F16, INF, NAN, build, check, rand

aten = torch.ops.aten
LOWEST = torch.finfo(BF16).min


@pytest.fixture(autouse=True)
def without_our_attention(monkeypatch):
    """It would take most of these sites first. Inductor gets those in float32, with dropout, or on other targets."""
    monkeypatch.setenv("VENDORFUSE_DISABLE", "attention")


class Traced(Exception):
    pass


class Stop(CustomGraphPass):
    """Ends a compile before any code is built."""

    def __call__(self, graph):
        self.fused = sum(
            "_scaled_dot_product" in str(n.target) and "backward" not in str(n.target) for n in graph.nodes
        )
        self.targets = {node.target for node in graph.nodes}
        raise Traced

    def uuid(self):
        return None


def fused(fn, *args, backend="vendorfuse", **options):
    """How many sites become fused attention."""
    stop = Stop()
    torch.compiler.reset()
    with pytest.raises(Exception, match="Traced"):
        torch.compile(fn, backend=backend, options={"joint_custom_post_pass": stop}, **options)(*args)
    assert aten.div.Tensor_mode not in stop.targets
    return stop.fused


def operands(dtype=BF16, grad=False, length=16):
    """All axes are equally long, so that any of them passes for another."""
    return [rand(length, length, length, 16, dtype=dtype).requires_grad_(grad) for _ in range(3)]


def heads(x):
    return x.permute(0, 2, 1, 3)


def plain(q, k, v):
    return (q @ k.mT / 3.0).softmax(-1) @ v


def by_token(q, k, v):
    return plain(heads(q), heads(k), heads(v))


def biased(q, k, v, mask):
    return (q @ k.mT / math.sqrt(q.shape[-1]) + mask).softmax(-1) @ v


def causal(q, k, v, diagonal=1):
    return biased(q, k, v, torch.full((16, 16), -INF, dtype=q.dtype, device=DEVICE).triu(diagonal))


def padded(q, k, v, mask, fill=-INF, hides=0, shape=(16, 1, 1, 16)):
    scores = heads(q) @ heads(k).mT / 3.0
    return scores.masked_fill((mask == hides).view(shape).expand_as(scores), fill).softmax(-1) @ heads(v)


def dropped(q, k, v, drop):
    return drop((q @ k.mT / 3.0).softmax(-1)) @ v


def flat(q, k, v, dims=(0, 2, 1)):
    return torch.bmm(F.dropout(torch.bmm(q[0], k[0].permute(dims)).softmax(-1), 0.0), v[0])


RIGHT = {
    "plain": plain,
    "multiplied": lambda q, k, v: (q @ k.transpose(2, 3) * 0.3).softmax(3) @ v,
    "by token": by_token,
    "causal": causal,
    "small bias": lambda q, k, v: biased(q, k, v, (q[0, 0] > 0).to(q.dtype) * -1e4),
    "dropout": lambda q, k, v: dropped(q, k, v, lambda w: F.dropout(w, 0.25)),
}
WRONG = {
    "softmax over the queries": lambda q, k, v: (q @ k.mT / 3.0).softmax(-2) @ v,
    "softmax over the heads": lambda q, k, v: (q @ k.mT / 3.0).softmax(1) @ v,
    "key permuted": lambda q, k, v: (q @ k.permute(0, 1, 2, 3) / 3.0).softmax(-1) @ v,
    "query permuted": lambda q, k, v: plain(q.permute(2, 1, 0, 3), heads(k), heads(v)),
    "value permuted": lambda q, k, v: plain(heads(q), heads(k), v.permute(1, 0, 2, 3)),
    "negative scale": lambda q, k, v: (q @ k.mT * -3.0).softmax(-1) @ v,
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", RIGHT)
def test_right_site_is_fused_as_by_inductor(name, grad):
    args = operands(grad=grad)
    counters.clear()
    ours, count = fused(RIGHT[name], *args), counters["inductor"]["fuse_attention"]
    counters.clear()
    assert (ours, count) == (fused(RIGHT[name], *args, backend="inductor"), counters["inductor"]["fuse_attention"])
    assert count or (name == "dropout" and not grad)


@pytest.mark.smoke
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", WRONG)
def test_wrong_site_is_left_beside_a_right_one(name, grad):
    def both(q, k, v, *others):
        return WRONG[name](q, k, v), plain(*others)

    assert fused(both, *operands(grad=grad), *operands(grad=grad)) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, m: torch.add(q @ k.mT / 4.0, m, alpha=2).softmax(-1) @ v,
        lambda q, k, v, m: padded(q, k, v, m, fill=-1.0),
        lambda q, k, v, m: padded(q, k, v, m, shape=(1, 1, 16, 16)),
        lambda q, k, v, m: flat(q, k, v, dims=(1, 2, 0)),
        lambda q, k, v, m: (q @ k.mT / 3.0).float().softmax(-1).to(F16) @ v.to(F16),
    ],
    ids=["bias doubled", "small fill", "mask by query", "three axes permuted", "other dtype"],
)
def test_lookalike_is_left(fn):
    assert not fused(fn, *operands(), rand(16, 16, dtype=BF16))


def test_dropout_by_hand_with_another_factor_is_left():
    def fn(q, k, v):
        return dropped(q, k, v, lambda w: (torch.rand(w.shape, device=DEVICE) > 0.25) * w * 2.0)

    counters.clear()
    fused(fn, *operands(grad=True))
    assert not counters["inductor"]["fuse_attention"]


def test_training_under_a_mask_that_may_hide_a_row_is_left():
    assert not fused(biased, *operands(grad=True), rand(16, 16, dtype=BF16))
    assert not fused(lambda *args: causal(*args, diagonal=0), *operands(grad=True))


def test_dynamic_sizes_are_fused():
    args = [rand(2, 3, 20, 16, dtype=BF16) for _ in range(3)]
    assert fused(plain, *args, dynamic=True) == 1
    count = fused(biased, *args, rand(20, 20, dtype=BF16), dynamic=True)
    assert count == 1 or torch.__version__ >= "2.12"  # whose own rewrite raises on a scale from a dynamic width


@pytest.mark.slow
def test_a_scale_that_is_the_default_at_only_one_width():
    def fn(q, k, v, mask):
        return (q @ k.mT / 4.0 + mask).softmax(-1) @ v

    compiled = build(fn, dynamic=True)
    for width in (16, 64):
        check(fn, *(rand(2, 3, 20, width) for _ in range(3)), rand(20, 20), compiled=compiled)


def test_hidden_rows_and_other_mask_values_are_fused_with_eagers_results():
    def fn(q, k, v, bias, mask):
        return biased(q, k, v, bias), padded(q, k, v, mask, hides=2), padded(q, k, v, mask, fill=LOWEST)[1:]

    bias, mask = rand(16, 16, dtype=BF16), torch.randint(3, (16, 16), device=DEVICE)
    bias[0], bias[1], bias[2, :8], bias[2, 8:], bias[3, 4:], bias[4, 0] = -INF, LOWEST, LOWEST, -INF, -INF, INF
    mask[0], mask[1] = 0, 2
    args = *operands(), bias, mask.to(BF16)
    assert fused(fn, *args) == 3
    check(fn, *args)


def test_gradients_under_a_causal_mask():
    check(causal, *(rand(2, 2, 16, 16, dtype=BF16) for _ in range(3)), grad=True)


def test_a_nan_in_a_short_sequence_stays():
    q, k, v = operands(length=4)
    q[0, 0, 1, 0] = NAN
    check(plain, q, k, v)


class Rescaling(CustomGraphPass):
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, self.factor)

    def uuid(self):
        return self.factor


def test_the_users_own_pass_runs_and_keys_the_cache():
    x = rand(4)
    for factor, hits in ((2.0, None), (5.0, None), (2.0, 1)):
        torch.compiler.reset()
        counters.clear()
        with torch._inductor.config.patch(joint_custom_pre_pass=Rescaling(factor)):
            torch.testing.assert_close(build(lambda x: x * 3.0)(x), x * factor)
        assert hits is None or counters["aot_autograd"]["autograd_cache_hit"] == hits


def test_inductors_cached_graph_is_not_served():
    def fn(q, k, v):
        return (q @ k.mT / 3.0).softmax(-2) @ v

    args = operands(length=16)  # Inductor may pad a shorter one, which shows in the strides
    torch.compile(fn, backend="inductor")(*args)
    check(fn, *args)
