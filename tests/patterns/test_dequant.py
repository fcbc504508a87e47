"""Linears of a few rows whose weights are int8, fp8 or int4."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import vendorfuse
from tests.support import quantized
from tests.support.compare import BF16, DEVICE, F16, F32, FP8, INF, NAN, assert_matches, build, check, rand
from tests.support.formulas import rms_norm
from tests.support.hazards import poisoned_lanes
from tests.support.observe import (
    check_fused,
    deterministic_algorithms,
    fusing,
    launches,
    lowered,
    sample,
    without_inductor,
)
from tests.support.quantized import GROUP, SPELLINGS, grouped, integers, low_first, scales
from vendorfuse.lowering.targets.nvidia import Nvidia

N, K = 40, 96


def tensors(name, n=N, k=K, dtype=BF16):
    return SPELLINGS[name][0](n, k, dtype)


@pytest.mark.parametrize(("name", "rows", "dtype"), sample(SPELLINGS, [1, 5], [BF16, F16, F32], every=6))
def test_spellings(name, rows, dtype):
    check_fused(SPELLINGS[name][1], "linear+dequant", rand(rows, 1, K, dtype=dtype), *tensors(name, dtype=dtype))


def three_linears(linear, x, r, g, b, weights):
    total = x + r
    y = rms_norm(total, g)
    return linear(y, *weights[0]) + b, linear(y, *weights[1]), linear(y, *weights[2]), total


def gated(linear, x, r, g, b, weights):
    y = rms_norm(x, g)
    return F.silu(linear(y, *weights[1])) * linear(y, *weights[2])


def halves(linear, x, r, g, b, weights):
    up, gate = (linear(rms_norm(x, g), *weights[0]) + b).chunk(2, -1)
    return up * F.gelu(gate)


def projection(linear, x, r, g, b, weights):
    return r[..., :N] + (linear(x, *weights[0]) + b)


LAYERS = {
    three_linears: "add+rms_norm+linear+dequant",
    gated: "rms_norm+linear+dequant",
    halves: "rms_norm+linear+dequant",
    projection: "linear+add+dequant",
}
USUAL = ["scale_after", "one_scale_before", "transposed", "zero_points", "blocks", "int4", "int4_in_words"]


def check_layer(layer, name, rows, depth=K):
    weights = [tensors(name, n, depth) for n in (N, 24, 24)]
    count = len(weights[0])

    def fn(x, r, g, b, *flat):
        return layer(SPELLINGS[name][1], x, r, g, b, [flat[i : i + count] for i in range(0, len(flat), count)])

    x, r = (rand(rows, 1, depth, dtype=BF16) for _ in range(2))
    g, b = 1 + rand(depth, dtype=BF16, scale=0.2), rand(N, dtype=BF16)
    check_fused(fn, LAYERS[layer], x, r, g, b, *(tensor for weight in weights for tensor in weight))


@pytest.mark.parametrize(
    ("layer", "name", "rows", "target"), sample(LAYERS, USUAL, [1, 8, 33], ["sm90", "gfx942", "ascend"], every=36)
)
def test_with_the_norm_the_gate_and_the_add(layer, name, rows, target, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    with contextlib.nullcontext() if target == "sm90" else poisoned_lanes():
        check_layer(layer, name, rows)


@pytest.mark.parametrize(
    ("name", "rows", "place"), sample([*USUAL, "int4_with_minimum"], [1, 8], range(3), every=12)
)  # fmt: skip
def test_each_candidate_in_several_steps_and_parts(name, rows, place, monkeypatch):
    candidates = Nvidia.decode_candidates
    monkeypatch.setattr(Nvidia, "decode_candidates", lambda *args: (candidates(*args) * 3)[place:])
    check_layer(projection, name, rows, depth=2112)


@pytest.mark.parametrize(("name", "dtype"), sample(USUAL, [F32, BF16], every=7))
def test_a_depth_in_parts_is_scaled_once(name, dtype):
    """In fp32 the parts have the result's dtype."""
    with launches() as ran:
        x = rand(3, 768, dtype=dtype)
        check_fused(SPELLINGS[name][1], "linear+dequant", x, *tensors(name, k=768, dtype=dtype))
    assert ran["linear_join"] == 1


@pytest.mark.parametrize("stored", [torch.int8, FP8, torch.float8_e4m3fnuz, torch.float8_e5m2], ids=str)
def test_every_code_has_its_own_value(stored):
    """With the infinities and NaNs."""
    q = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    q[:, 3] = torch.arange(256)
    x = torch.ones(1, 16, device=DEVICE)
    with fusing("linear+dequant"):
        got = without_inductor(lambda x, q: F.linear(x, q.float()))(x, q.view(stored))
    torch.testing.assert_close(got[0], q.view(stored)[:, 3].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 4])
def test_the_scale_is_applied_where_the_graph_applies_it(rows):
    """In float16, these sums overflow before a scale and not after one."""
    x, q, s = rand(rows, K, dtype=F16, scale=200), *tensors("scale_after", dtype=F16)
    assert quantized.scale_after(x, q, s).isinf().any() and quantized.scale_before(x, q, s).isfinite().all()
    for fn in (quantized.scale_after, quantized.scale_before):
        check_fused(fn, "linear+dequant", x, q, s)


def test_a_bad_scale_spoils_only_its_own_column():
    q, s, z = tensors("zero_points")
    s[3, 0], s[-1, -1] = NAN, NAN
    check_fused(quantized.zero_points, "linear+dequant", rand(1, K, dtype=BF16), q, s, z)
    q, s = tensors("scale_after")
    s[5] = INF
    check_fused(quantized.scale_after, "linear+dequant", rand(2, K, dtype=BF16), q, s)


def test_a_weight_that_is_stored_in_groups():
    def fn(x, q, s):
        return F.linear(x, (q.to(x.dtype) * s).view(N, K))

    q, s = integers(N, K // GROUP, GROUP), scales(N, K // GROUP, 1, dtype=BF16)
    check_fused(fn, "linear+dequant", rand(1, K, dtype=BF16), q, s)


def scaled(w, s):
    return (grouped(w) * s[..., None]).flatten(1)


LOOK_ALIKES = {
    "halves of a row": (lambda q, s, z: scaled(torch.cat([q & 15, q >> 4], -1), s), "not whole bytes"),
    "one nibble twice": (lambda q, s, z: scaled(torch.stack([q & 15, q & 15], -1), s), "not whole bytes"),
    "three bits": (lambda q, s, z: scaled(torch.stack([q & 7, q >> 4], -1), s), "not whole bytes"),
    "unsigned wrap": (lambda q, s, z: scaled(low_first(q) - 8, s), "wrap around"),
    "wrapping zeros": (lambda q, s, z: scaled(grouped(low_first(q)) - z.to(torch.uint8)[..., None], s), "wrap around"),
    "two tensors": (lambda q, s, z: scaled(torch.stack([q & 15, q.flip(0) >> 4], -1), s), "not whole bytes"),
    "pairs of rows": (lambda q, s, z: scaled(torch.stack([q & 15, q >> 4], 1), s), "not whole bytes"),
    "strided groups": (lambda q, s, z: (low_first(q).view(N, GROUP, -1) * s[:, None]).flatten(1), "not shared by"),
    "tiled scales": (lambda q, s, z: low_first(q) * s.repeat(1, GROUP), "not shared by"),
    "zero minus code": (lambda q, s, z: scaled(z[..., None] - grouped(low_first(q)), s), "(code - zero)"),
    "two scales": (lambda q, s, z: scaled(scaled(low_first(q), s), z), "(code - zero)"),
    "other blocks": (lambda q, s, z: scaled(low_first(q) - z[:, :1], s), "different blocks"),
    "half a step": (lambda q, s, z: scaled(low_first(q).to(s.dtype) - 7.5, s), "constant term"),
    "packed down": (lambda q, s, z: low_first(q).view(K, N).t() * s[:, :1], "not packed along"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    weight, reason = LOOK_ALIKES[name]
    with fusing() as report:
        fn = without_inductor(lambda x, *rest: F.linear(x, weight(*rest)))
        fn(rand(1, K, dtype=BF16), *tensors("int4"))
    assert [(miss.pattern, reason in miss.reason) for miss in report.near_misses] == [("dequant", True)], report


def test_a_carry_between_the_codes_of_a_word_is_seen():
    def fn(x, q):
        shifts = torch.arange(0, 32, 4, device=q.device, dtype=torch.int32)
        return F.linear(x, ((torch.where(q == 12345, 0, q)[..., None] >> shifts) & 15).flatten(1).to(x.dtype))

    with fusing():
        without_inductor(fn)(rand(1, K, dtype=BF16), integers(N, K // 8, dtype=torch.int32))


def test_a_bias_before_the_scale_stays_before_it():
    def fn(x, q, s, b):
        return F.linear(x, q.to(x.dtype), b) * s.flatten()

    with fusing("linear+dequant") as report:
        args = rand(2, K, dtype=BF16), *tensors("scale_after"), rand(N, dtype=BF16, scale=500)
        check(fn, *args, compiled=without_inductor(fn))
    assert not report.sites[0].variant["quantization"].get("scales_product")


def test_weights_that_the_graph_updates_are_read_as_they_were():
    def fn(x, q, s):
        w = q.to(x.dtype) * s
        q.neg_()
        s.mul_(2)
        return F.linear(x, w)

    with fusing("linear+dequant"):
        check(fn, rand(1, K, dtype=BF16), *tensors("promoted"), compiled=without_inductor(fn))


@pytest.mark.parametrize(("rows", "grad"), [(65, False), (2, [0]), (2, [2])])
def test_prefill_and_training_are_left_alone(rows, grad):
    for fn in (quantized.scale_before, *[quantized.scale_after] * (grad != [2])):  # there the product needs none
        with vendorfuse.record() as report:
            check(fn, rand(rows, K), *tensors("promoted", dtype=F32), grad=grad, compiled=without_inductor(fn))
        assert not lowered(report) and not report.near_misses


def test_a_dynamic_row_count_is_compiled_again_only_when_it_outgrows_the_kernel():
    compiled, weights = without_inductor(quantized.scale_after), tensors("scale_after")
    seen = []
    for rows in (3, 5, 16, 100):
        x = rand(rows, K, dtype=BF16)
        with vendorfuse.record() as report, launches() as ran:
            check(quantized.scale_after, x, *weights, compiled=compiled)
        seen.append((len(report.sites), ran["linear_decode"]))
    assert seen == [(1, 1), (1, 1), (0, 1), (0, 0)]


def test_a_row_count_with_declared_limits_is_not_narrowed():
    x, weights = rand(4, K, dtype=BF16), tensors("scale_after")
    for most, patterns in ((16, ["linear+dequant"]), (4096, [])):
        torch.compiler.reset()
        torch._dynamo.mark_dynamic(x := x.clone(), 0, min=2, max=most)
        with fusing(*patterns):
            without_inductor(quantized.scale_after)(x, *weights)


@pytest.mark.smoke
@pytest.mark.parametrize("name", sample(["e4m3", "int4_in_words", "transposed_scale_after"], every=2))
def test_inductor_makes_no_copy_of_the_weight(name):
    fn, args = SPELLINGS[name][1], (rand(1, K, dtype=BF16), *tensors(name))
    with fusing("linear+dequant"):
        compiled = build(fn)
        _, (code,) = run_and_get_code(compiled, *args)
        check(fn, *args, compiled=compiled)
    assert "gemv_kernel" in code and "async_compile.cpp" not in code and "async_compile.triton" not in code


@pytest.mark.usefixtures("unforced")
def test_only_a_timing_on_the_card_chooses_it():
    args = rand(1, 4096, dtype=BF16), *tensors("scale_after", 64, 4096)
    (site,) = vendorfuse.explain(quantized.scale_after, "sm90")(*args).sites
    assert site.kernel == "linear_decode" and site.awaits_timing
    with deterministic_algorithms():
        (site,) = vendorfuse.explain(quantized.scale_after, "sm90")(*args).sites
    assert "only a timing" in site.reason
    tuned = {"coordinate_descent_tuning": True}
    assert vendorfuse.explain(quantized.scale_after, "sm90", tuned)(*args).sites[0].awaits_timing


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(K)
        self.gate, self.up, self.down = nn.Linear(K, 64), nn.Linear(K, 64), nn.Linear(64, K, bias=False)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def by_torchao(module, scheme):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
        "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), set_inductor_config=False),
        "fp8": lambda: ao.Float8WeightOnlyConfig(set_inductor_config=False),
        "int4 in bytes": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    }[scheme]()
    ao.quantize_(module, config)
    return module


@pytest.mark.parametrize(
    ("scheme", "rows", "mode"),
    sample(["int8", "int8 groups", "fp8", "int4 in bytes"], [1, 8], [torch.no_grad, torch.inference_mode], every=5),
)
def test_torchao(scheme, rows, mode):
    block = Block().to(DEVICE, BF16)
    exact, x = copy.deepcopy(block).double(), rand(rows, 1, K, dtype=BF16)
    by_torchao(block, scheme)
    for name in ("gate", "up", "down"):
        getattr(exact, name).weight.data = getattr(block, name).weight.dequantize().double()
    with mode(), fusing("rms_norm+linear+dequant", "linear+add+dequant"):
        assert_matches("result", build(block)(x), block(x), exact(x.double()))


class CastLinear(nn.Module):
    """As gpt-fast has it."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("weight", integers(*linear.weight.shape))
        self.register_buffer("scales", scales(linear.out_features, dtype=BF16))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scales


@pytest.mark.parametrize("scheme", ["buffers", "fp8"])
def test_the_second_launch_prefetches_its_weight(scheme):
    block = Block().to(DEVICE, BF16)
    if scheme == "buffers":
        block.gate, block.up, block.down = map(CastLinear, (block.gate, block.up, block.down))
    else:
        by_torchao(block, scheme)
    with torch.no_grad():
        report = vendorfuse.explain(block, "sm90")(rand(1, K, dtype=BF16))
    first, *_, last = (launch.constants.get("PREFETCH") for site in report.sites for launch in site.launches)
    assert len(report.sites) == 2 and not first and last


def test_torchao_in_a_prefill_keeps_the_norm():
    block, x = by_torchao(Block().to(DEVICE, BF16), "int8"), rand(70, K, dtype=BF16)
    with torch.no_grad(), fusing("rms_norm"):
        torch.testing.assert_close(without_inductor(block)(x), block(x), rtol=0.05, atol=0.05)


def test_a_layout_of_another_kernel_is_left_and_named(unforced):
    def fn(x, g, packed, scales_and_zeros):
        return torch._weight_int4pack_mm_for_cpu(F.pad(rms_norm(x, g), (0, 0)), packed, 32, scales_and_zeros)

    x, g = torch.randn(1, 128, dtype=BF16), torch.ones(128, dtype=BF16)
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 128), dtype=torch.int32), 1)
    report = vendorfuse.explain(fn, "sm90")(x, g, packed, torch.ones(4, 64, 2, dtype=BF16))
    assert lowered(report) == ["rms_norm"]
    assert "packed for the kernel of `_weight_int4pack_mm_for_cpu`" in report.near_misses[0].reason
