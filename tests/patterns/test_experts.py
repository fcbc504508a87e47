"""The routed MLPs of a mixture of experts, for a few tokens."""

import dataclasses
import functools
import random
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.utils import run_and_get_code

import vendorfuse
from tests.generated.program_generator import generate
from tests.generated.test_generated import check_program, is_well_posed
from tests.support import quantized
from tests.support.compare import BF16, DEVICE, F16, F32, INF, NAN, build, check, rand
from tests.support.hazards import poisoned_lanes
from tests.support.observe import (
    check_fused,
    fusing,
    launches,
    lowered,
    recorded,
    rest_in_eager,
    sample,
    without_inductor,
)
from vendorfuse.compiler.select import estimate
from vendorfuse.lowering import targets
from vendorfuse.lowering.ops.experts import baseline, samples
from vendorfuse.lowering.ops.experts.config import ExpertsArgs, ExpertsConfig, Gating, Router, reference
from vendorfuse.lowering.runtime import self_check
from vendorfuse.lowering.samples import Sample
from vendorfuse.lowering.tuning import autotune, chain
from vendorfuse.lowering.tuning.result import Timing

EXPERTS, TOP_K, WIDTH, INNER = 6, 2, 48, 32
LAUNCHES = {"experts_route": 1, "experts_decode": 2, "linear_join": 1}
TARGET = targets.choose("sm90" if DEVICE == "cpu" else "", torch.device(DEVICE))
slow = pytest.mark.slow


def logits_of(tokens, dtype, experts=EXPERTS):
    """Far apart, so that every precision chooses the same experts."""
    return (rand(tokens, experts).argsort(-1) * 0.375 - 1).to(dtype)


def stack(out, into, dtype=BF16):
    return rand(EXPERTS, out, into, dtype=dtype, scale=into**-0.5)


def arguments(tokens=2, dtype=BF16, width=WIDTH, inner=INNER):
    weights = stack(inner, width, dtype), stack(width, inner, dtype), stack(inner, width, dtype)
    return rand(tokens, width, dtype=dtype), logits_of(tokens, dtype), *weights


def mlp(x, indices, weights, w1, w2, w3, activation=F.silu):
    """As gpt-fast spells it."""
    gate = activation(torch.einsum("ti,taoi->tao", x, w1[indices]))
    hidden = gate * torch.einsum("ti,taoi->tao", x, w3[indices])
    return torch.einsum("tai,ta->ti", torch.einsum("tao,taio->tai", hidden, w2[indices]), weights.to(x.dtype))


def renormalised(logits):
    weights, indices = torch.topk(F.softmax(logits, dim=-1), TOP_K, dim=-1)
    weights /= weights.sum(dim=-1, keepdim=True)
    return indices, weights


def in_float32(logits):
    weights, indices = logits.softmax(-1, dtype=F32).topk(TOP_K)
    return indices.clamp(0, EXPERTS - 1), weights


def top_first(logits):
    top, indices = logits.topk(TOP_K)
    return indices, top.softmax(-1)


def top_one(logits):
    return logits.softmax(-1).topk(1)[::-1]


def by_sigmoid(logits):
    return logits.sigmoid().topk(TOP_K)[::-1]


def smallest(logits):
    return logits.softmax(-1).topk(TOP_K, largest=False)[::-1]


def clamped_short(logits):
    indices, weights = top_first(logits)
    return indices.clamp(0, EXPERTS - 2), weights


def over_tokens(logits):
    top, indices = logits.topk(TOP_K)
    return indices, top.softmax(0)


KNOWN_ROUTERS = renormalised, in_float32, top_first, top_one
OTHER_ROUTERS = by_sigmoid, smallest, clamped_short, over_tokens


def block(router=renormalised, **options):
    return lambda x, logits, *weights: mlp(x, *router(logits), *weights, **options)


def calls_left(fn, patterns, *args):
    """Check that fn is one site, and return the names of the calls that Inductor would be given."""
    found = []

    def note(graph, _):
        found.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return make_boxed_func(graph)

    def backend(gm, inputs):
        rest_in_eager(gm, inputs)
        return aot_autograd(fw_compiler=note)(gm, inputs)

    with fusing(patterns) as report, launches() as ran:
        check(fn, *args, compiled=torch.compile(fn, backend=backend, fullgraph=True))
    left = " ".join(found)
    assert ran == {name: n for name, n in LAUNCHES.items() if name != "experts_route" or "topk" not in left}
    assert not report.near_misses
    return left


@pytest.mark.parametrize(
    ("router", "tokens", "dtype"), sample([*KNOWN_ROUTERS, *OTHER_ROUTERS], [2, 1, 3], [BF16, F32, F16], every=9)
)
def test_routers(router, tokens, dtype):
    left = calls_left(block(router), "experts", *arguments(tokens, dtype))
    assert ("topk" in left) == (router in OTHER_ROUTERS) and not re.search(r"index\.|bmm", left)


@pytest.mark.smoke
def test_a_router_with_another_reader_stays():
    def fn(x, logits, *weights):
        indices, shares = renormalised(logits)
        return mlp(x, indices, shares, *weights) + x, indices

    assert "topk" in calls_left(fn, "experts+add", *arguments())


@pytest.mark.parametrize(("target", "by_column"), sample(["sm100", "gfx942", "generic"], [True, False], every=3))
def test_several_steps_and_ragged_tiles(target, by_column, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    x, logits, *weights = arguments(1, F32, *((2100, 5) if target != "generic" else (70, 5)))
    with poisoned_lanes():
        check_fused(block(), "experts", x, logits, *(w.mT.contiguous().mT if by_column else w for w in weights))


def test_autocast():
    def fn(*args):
        with torch.autocast(DEVICE, BF16):
            return block(in_float32)(*args)

    check_fused(fn, "experts", *arguments(dtype=F32))


def test_two_runs_give_the_same_bits():
    compiled, args = without_inductor(block()), arguments(3)
    with fusing("experts"):
        assert torch.equal(compiled(*args), compiled(*args))


def sorted_block(inverse=torch.argsort, sentinel=EXPERTS, weight_order=lambda order: order):
    """As transformers 5.17 spells it: guarded against indices that no top-k gives, and weighted while it is sorted."""

    def fn(x, logits, gate, down, up):
        indices, shares = top_first(logits)
        chosen, order = indices.flatten().sort()
        ends = torch.histc(chosen.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        is_absent = (chosen >= sentinel)[:, None]

        def linear(rows, weight):
            if rows.dtype == torch.float64:  # which no grouped GEMM takes
                return (weight[chosen] @ rows[..., None])[..., 0].masked_fill(is_absent, 0)
            return torch._grouped_mm(rows, weight.mT, ends).masked_fill(is_absent, 0)

        rows = x[order // TOP_K]
        y = linear(F.silu(linear(rows, gate)) * linear(rows, up), down) * shares.flatten()[weight_order(order), None]
        return y[inverse(order)].view(-1, TOP_K, WIDTH).sum(1)

    return fn


def scattered(order, start=0):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(start, start + len(order), device=order.device)
    return inverse


needs_grouped_mm = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch has no grouped GEMM for the CPU")


@needs_grouped_mm
@pytest.mark.parametrize("inverse", [torch.argsort, scattered])
def test_weighted_while_sorted(inverse):
    assert "grouped" not in calls_left(sorted_block(inverse), "experts", *arguments(3))


@needs_grouped_mm
@pytest.mark.parametrize(
    "change",
    [
        {"inverse": lambda order: order},
        {"inverse": lambda order: scattered(order, start=-1)},
        {"inverse": lambda order: order.argsort(descending=True)},
        {"sentinel": EXPERTS - 1},
        {"weight_order": torch.argsort},
    ],
)
def test_look_alikes_of_weighting_while_sorted(change):
    report = vendorfuse.explain(sorted_block(**change))(*arguments(3))
    assert not any("experts" in name for name in lowered(report)) and report.near_misses


def test_a_sum_over_a_view_of_the_weighted_rows():
    def fn(x, logits, gate, down, up):
        indices, shares = (t.flatten() for t in top_first(logits))
        rows = x.repeat_interleave(TOP_K, 0)[..., None]
        y = down[indices] @ (F.silu(gate[indices] @ rows) * (up[indices] @ rows))
        return (y.squeeze(-1) * shares[:, None]).view(-1, TOP_K, WIDTH).sum(1)

    assert "bmm" not in calls_left(fn, "experts", *arguments(3))


# Indices and logits


def test_a_negative_index_wraps_and_one_out_of_range_gives_nan():
    def fn(x, indices, *rest):
        return mlp(x, indices, *rest)

    x, _, *weights = arguments(5)
    indices = torch.tensor([[-1, 0], [-EXPERTS, 5], [0, EXPERTS], [-EXPERTS - 1, 1], [2**40, -(2**62)]], device=DEVICE)
    shares = rand(5, TOP_K, dtype=BF16)
    check_fused(fn, "experts", x[:2], indices[:2].int(), shares[:2], *weights)
    torch.compiler.reset()
    with fusing("experts"):
        y = without_inductor(fn)(x, indices, shares, *weights)
    assert y[:2].isfinite().all() and y[2:].isnan().all()


def chosen_by(router, logits):
    """Each expert's weight for each token: expert e returns the unit vector e."""
    tokens, experts = logits.shape
    zeros = functools.partial(torch.zeros, device=DEVICE)
    args = ExpertsArgs(
        zeros(tokens, experts), zeros(experts, 16, experts), zeros(experts, experts, 16), logits=logits,
        down_bias=torch.eye(experts, device=DEVICE),
    )  # fmt: skip
    config = ExpertsConfig(Gating("relu"), router=router)
    with launches() as ran:
        (got,) = self_check.caller(Sample(config, args), TARGET.name)(*args)
    assert ran == LAUNCHES
    torch.testing.assert_close(got, reference(args, config)[0], equal_nan=True)
    return got


@pytest.mark.parametrize("dtype", [BF16, F32, F16])
def test_ties_go_to_the_first_experts_and_nan_stays_in_its_token(dtype):
    rows = [[1, 3, 1, 1, 1], [-2, -2, -2, -2, -1], [-INF, -INF, -INF, 0, -90], [0, NAN, 0, 0, 0], [0, 0, 0, 0, INF]]
    got = chosen_by(Router(2, renormalised=True), torch.tensor([*rows, [-INF] * 5], device=DEVICE).to(dtype))
    assert got[:2].nonzero()[:, 1].tolist() == [0, 1, 0, 4] and got[2, 3] == 1 and got[3:].isnan().all()


def test_rounded_probabilities_tie_where_the_logits_do_not():
    logits = torch.tensor([[0, 0, 2**-12, 2**-11]], dtype=BF16, device=DEVICE)
    assert chosen_by(Router(2, rounding="bfloat16"), logits).nonzero()[:, 1].tolist() == [0, 1]
    assert chosen_by(Router(2), logits).nonzero()[:, 1].tolist() == [2, 3]


@pytest.mark.parametrize("router", [renormalised, in_float32])
def test_the_graphs_rounding_of_the_probabilities_is_found(router):
    report = vendorfuse.explain(block(router), TARGET.name)(*arguments())
    assert report.sites[0].launches[0].constants["ROUNDING"] == ("bfloat16" if router is renormalised else None)


# Quantized experts


def int8_as_gpt_fast(x, indices, q, s):
    return torch.einsum("tai,taoi->tao", x, q[indices].to(x.dtype)) * s[indices].squeeze(-1).to(x.dtype)


def one_scale_after(x, indices, q, s):
    return ((q[indices].to(x.dtype) @ x[..., None]).squeeze(-1).float() * s[indices][..., None].float()).to(x.dtype)


def times(x, w):
    return (w.to(x.dtype) @ x[..., None]).squeeze(-1)


def scale_before(x, indices, q, s):
    return times(x, q[indices].float() * s[indices])


def transposed(x, indices, q, s):
    return times(x, (q[indices].to(x.dtype) * s[indices][:, :, None]).mT)


def fp8_blocks(x, indices, q, s):
    w, scales = q[indices].float(), s[indices]
    blocks = w.view(*scales.shape[:3], 4, -1, quantized.GROUP) * scales[:, :, :, None, :, None]
    return times(x, blocks.view(w.shape))


def int4(x, indices, q, s, z):
    packed = q[indices]
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*packed.shape[:-1], -1, quantized.GROUP)
    return times(x, ((codes.to(x.dtype) - z[indices][..., None]) * s[indices][..., None]).flatten(-2))


def int4_in_words(x, indices, q, s, z):
    codes = (q[indices][..., None] >> torch.arange(0, 32, 4, device=q.device, dtype=torch.int32)) & 15
    return times(x, (codes.flatten(-2) - 8) * s[indices].repeat_interleave(quantized.GROUP, -1))


def unpicked_scales(x, indices, q, s):
    return times(x, q[indices].float() * s[indices.flip(1)])


FORMATS = {
    int8_as_gpt_fast: quantized.by_row,
    one_scale_after: quantized.by_tensor,
    scale_before: quantized.fp8(torch.float8_e4m3fn),
    transposed: quantized.by_column,
    fp8_blocks: quantized.fp8_blocks,
    int4: quantized.nibbles(torch.uint8),
    int4_in_words: quantized.nibbles(torch.int32),
}


def quantized_block(linear, make, tokens, dtype):
    def stacks(out, into):
        return [torch.stack(parts) for parts in zip(*(make(out, into, dtype) for _ in range(EXPERTS)))]

    def fn(x, logits, *tensors):
        indices, weights = top_first(logits)
        half = len(tensors) // 2
        gate, up = linear(x[:, None].expand(-1, TOP_K, -1), indices, *tensors[:half]).chunk(2, -1)
        return (linear(F.silu(gate) * up, indices, *tensors[half:]) * weights[..., None]).sum(1)

    return fn, *arguments(tokens, dtype)[:2], *stacks(2 * INNER, WIDTH), *stacks(WIDTH, INNER)


@pytest.mark.parametrize(("linear", "tokens", "dtype"), sample(FORMATS, [1, 2], [BF16, F32], every=7))
def test_quantized(linear, tokens, dtype):
    fn, *args = quantized_block(linear, FORMATS[linear], tokens, dtype)
    assert not re.search(r"index\.|bmm", calls_left(fn, "experts+dequant", *args))


# What is left alone


def assert_left(reason, fn, *args, grad=False, **options):
    torch.compiler.reset()
    with fusing() as report:
        check(fn, *args, grad=grad, compiled=without_inductor(fn, **options))
    assert any(reason in found.reason for found in (*report.sites, *report.near_misses)), report


def other_indices(x, logits, w1, w2, w3):
    indices, weights = top_first(logits)
    hidden = F.relu(torch.einsum("ti,taoi->tao", x, w1[indices]))
    return torch.einsum("tai,ta->ti", torch.einsum("tao,taio->tai", hidden, w2[indices.flip(1)]), weights)


def ending(end, rows=lambda x: x[:, None]):
    def fn(x, logits, w1, w2, w3):
        indices, weights = top_first(logits)
        hidden = F.relu(times(rows(x), w1[indices]))
        return end(times(hidden, w2[indices]), weights, hidden)

    return fn


def summed(y, weights, hidden):
    return (y * weights[..., None]).sum(1)


LOOK_ALIKES = {
    "another activation": ("no activation or gate", block(activation=F.mish)),
    "another slope": ("no activation or gate", block(activation=lambda x: x * torch.sigmoid(1.5 * x))),
    "other indices": ("same indices", other_indices),
    "a sum over tokens": ("no weighted sum", ending(lambda y, w, h: (y * w[..., None]).sum(0))),
    "one weight for all": ("one weight for each", ending(lambda y, w, h: (y * w.max()).sum(1))),
    "a row for each choice": ("the same row", ending(summed, rows=lambda x: x[None])),
    "another reader": ("another reader", ending(lambda y, w, h: (summed(y, w, h), h))),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_a_near_miss(name):
    assert_left(*LOOK_ALIKES[name], *arguments(tokens=TOP_K))


def test_scales_that_are_not_the_experts_own():
    assert_left("not picked by the indices", *quantized_block(unpicked_scales, quantized.by_row, 2, BF16))


@slow
def test_training_many_tokens_and_a_dynamic_count():
    assert_left("no backward", block(top_first), *arguments(dtype=F32), grad=True)
    assert_left("at most 64 tokens", block(in_float32), *arguments(65))
    assert_left("dynamic", block(), *arguments(3), dynamic=True)


@pytest.mark.parametrize(
    ("route", "seeds"), [("references", range(4)), pytest.param("kernels", range(4, 16), marks=slow)]
)
def test_random_programs(route, seeds):
    programs = [generate(random.Random(seed), autocast=seed % 5 == 4, kind="experts") for seed in seeds]
    found = [match for p in programs if is_well_posed(p) for match in check_program(p, route)]
    assert sum("experts" in match.patterns for match in found) >= len(seeds) // 4


# The timing


@pytest.mark.parametrize("timing", [Timing(10, 20, candidate=1), Timing(20, 20)], ids=["wins", "loses"])
def test_by_default_it_must_win_a_timing(timing, unforced, monkeypatch):
    timer = mock.Mock(return_value=timing)
    monkeypatch.setattr(autotune, "timing", timer)
    monkeypatch.setattr(estimate, "can_time", lambda: True)
    with vendorfuse.record() as report, launches() as ran, torch._inductor.config.patch(coordinate_descent_tuning=True):
        check(block(), *arguments(), compiled=without_inductor(block()))
    assert ran == ({} if timing.why_lost else LAUNCHES)
    assert [site.reason for site in report.sites] == [timing.why_lost]
    against_reduction = timer.call_args.args[-1]
    assert timer.call_count == 1 and against_reduction


def test_without_a_timing_it_is_left_to_inductor(unforced, monkeypatch):
    monkeypatch.setattr(estimate, "can_time", lambda: False)
    assert_left("timing" if TARGET.proven else "timed", block(), *arguments())


def test_a_timing_holds_only_some_of_the_experts():
    def empty(*shape):
        return torch.empty(shape, dtype=BF16, device="meta")

    args = ExpertsArgs(empty(1, 2048), empty(128, 1536, 2048), empty(128, 2048, 768), logits=empty(1, 128))
    found = samples.for_timing(args, ExpertsConfig(Gating("silu", gate_half=0), router=Router(8)), prefetches=False)
    assert found.args.gate.shape == (56, 1536, 2048) and found.args.logits.shape == (1, 128)
    assert [launch.options["launch_pdl"] for launch in recorded("sm90", found)] == [True] * 4


@pytest.mark.parametrize("candidate", range(2))
def test_each_candidate_passes_the_timings_check(candidate, monkeypatch):
    monkeypatch.setattr(samples, "TIMED_BYTES", 0)
    x, logits, gate, down, up = arguments(1, F16)
    found = samples.for_timing(
        ExpertsArgs(x, gate, down, up, logits), ExpertsConfig(Gating("silu"), router=Router(2)), False
    )
    (args, *_), config = (
        chain.scratch_layers(found, x.device, 1),
        dataclasses.replace(found.config, candidate=candidate),
    )
    with launches() as ran:
        results = self_check.caller(Sample(config, args), TARGET.name)(*args)
    assert results[0].std() > 0.1 and len(args.gate) < EXPERTS and ran["experts_decode"] == 2
    assert not chain._why_wrong(found, results, reference(args, config), TARGET.name)


@pytest.mark.parametrize(
    ("index", "work"),
    [(1, "with_grouped_gemms"), *(pytest.param(i, "by_inductor", marks=pytest.mark.exhaustive) for i in range(3))],
)
def test_the_baseline_does_the_same_work(index, work):
    found = list(samples.examples(TARGET))[index].sample(2, 64, BF16)
    args = self_check.arguments(found, torch.device(DEVICE), backward=False)
    config = dataclasses.replace(found.config, grouped=index == 1)
    results = getattr(baseline, work)(args, config, *[self_check.unguarded(TARGET.name)] * (work == "by_inductor"))
    assert not chain._why_wrong(found, results, reference(args, config), TARGET.name)


# transformers

MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": EXPERTS, "shared_expert_intermediate_size": 64},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "swiglu_limit": 1.0},
}


def model(name, implementation, dtype):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name, hidden_size=WIDTH, intermediate_size=INNER, moe_intermediate_size=INNER, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, head_dim=16, vocab_size=64, num_experts_per_tok=TOP_K,
        experts_implementation=implementation, initializer_range=0.15, pad_token_id=0, eos_token_id=None,
        bos_token_id=None, **MODELS[name],
    )  # fmt: skip
    made = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for bias in (parameter for key, parameter in made.named_parameters() if key.endswith("bias")):
        bias.normal_(0, 0.3)
    return made.to(DEVICE, dtype)


def as_function(name, implementation, tokens):
    """Of a layer's mixture with the residual add, and its arguments."""
    layer = model(name, implementation, BF16).model.layers[0].mlp
    names, parameters = zip(*layer.named_parameters())

    def fn(x, *tensors):
        if x.dtype == torch.float64:  # which no grouped GEMM takes
            layer.experts.config._experts_implementation = "batched_mm"
        y = torch.func.functional_call(layer, dict(zip(names, tensors)), (x,))
        if x.dtype == torch.float64:
            layer.experts.config._experts_implementation = implementation
        return x + (y[0] if isinstance(y, tuple) else y)

    return fn, rand(tokens, 1, WIDTH, dtype=BF16), *(parameter.data for parameter in parameters)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize(
    ("name", "implementation", "tokens"), sample(MODELS, ["batched_mm", "grouped_mm"], [1, 3], every=8)
)
def test_transformers(name, implementation, tokens, monkeypatch):
    if implementation == "grouped_mm" and torch.__version__ < "2.10":
        pytest.skip("Dynamo cannot record it as one graph")
    monkeypatch.setenv("VENDORFUSE_DISABLE", "linear")
    fn, *args = as_function(name, implementation, tokens)
    assert not re.search(r"topk|sort|index|bmm|grouped", calls_left(fn, "experts+add", *args))


def test_the_norm_goes_with_the_routers_linear():
    """Both that and the experts read a view of its result."""

    def fn(x, router, *weights):
        rows = F.rms_norm(x, (WIDTH,)).view(-1, WIDTH)
        return x + block()(rows, F.linear(rows, router), *weights).view(x.shape)

    x, _, *weights = arguments(2, F32)
    with fusing("rms_norm+linear", "experts+add"):
        check(fn, x[:, None], rand(EXPERTS, WIDTH, dtype=F32, scale=0.2), *weights, compiled=without_inductor(fn))


@slow
def test_through_inductor(monkeypatch):
    """gpt-oss adds its biases in place, so its products stay in Dynamo's graph. Inductor must drop them."""
    monkeypatch.setenv("VENDORFUSE_DISABLE", "linear")
    fn, *args = as_function("gpt_oss", "batched_mm", 2)
    compiled = build(fn)
    with fusing("experts+add"):
        _, (code,) = run_and_get_code(compiled, *args)
        check(fn, *args, compiled=compiled)
    assert not re.search(r"extern_kernels\.bmm|aten\.topk\.default\(|cpp_fused|triton_\w+_fused", code)


@slow
def test_generate():
    from transformers import CompileConfig

    made, prompt = model("qwen3_moe", "batched_mm", F32), torch.tensor([[5, 9, 2]], device=DEVICE)
    settings = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    wanted = made.generate(prompt, **settings)
    config = CompileConfig(backend="vendorfuse", mode="default")
    config._compile_all_devices = True
    with vendorfuse.record() as report, launches() as ran:
        got = made.generate(prompt, cache_implementation="static", compile_config=config, **settings)
    assert "experts+add" in lowered(report) and ran["experts_decode"] == 2 * 3
    torch.testing.assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-4)
