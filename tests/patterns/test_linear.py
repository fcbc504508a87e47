"""Linears of many rows, with an activation or the residual add in the GEMM's epilogue."""

import math
import re
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vendorfuse
from tests.support.compare import (
    BF16,
    DEVICE,
    F16,
    F32,
    INF,
    NAN,
    assert_matches,
    build,
    check,
    rand,
    without_recompiling,
)
from tests.support.formulas import quick_gelu, rms_norm
from tests.support.observe import check_fused, fusing, launches, lowered, sample, without_inductor
from vendorfuse import ops
from vendorfuse.lowering.runtime import replay

M, N, K = 70, 72, 40


def weight(n=N, k=K, dtype=BF16):
    return rand(n, k, dtype=dtype, scale=k**-0.5)


def operands(dtype=BF16):
    return rand(2, M // 2, K, dtype=dtype), weight(dtype=dtype), rand(N, dtype=dtype)


def written_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


ACTIVATIONS = {
    "quick_gelu": quick_gelu,
    "quick_gelu in fp32": lambda x: quick_gelu(x.float()).to(x.dtype),
    "silu": F.silu,
    "silu in place": lambda x: F.silu(x, inplace=True),
    "silu, written out": lambda x: x * torch.sigmoid(x),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_tanh, written out": written_gelu,
    "relu": F.relu,
    "relu in place": torch.relu_,
}
FORMS = {
    "linear": F.linear,
    "no bias": lambda x, w, b: F.linear(x, w),
    "addmm": lambda x, w, b: torch.addmm(b, x.view(-1, K), w.t()).view(2, -1, N),
    "matmul": lambda x, w, b: x @ w.T + b,
    "weight of [in, out]": lambda x, w, b: b + torch.matmul(x, w.view(K, N)),
    "strided input": lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
    "sliced rows": lambda x, w, b: F.linear(x[..., :32], w[:, 8:], b),
    "inactive dropout": lambda x, w, b: F.dropout(F.linear(x, w, b), 0.5, training=False),
}


def patterns_of(name):
    return "linear+quick_gelu" if name.startswith("quick") else "linear"


@pytest.mark.smoke
@pytest.mark.parametrize(("name", "dtype"), sample(ACTIVATIONS, [BF16, F32, F16], every=2))
def test_activations(name, dtype):
    check_fused(lambda *args: ACTIVATIONS[name](F.linear(*args)), patterns_of(name), *operands(dtype), grad=True)


@pytest.mark.parametrize(
    ("name", "fused"),
    [*((name, "linear") for name in ("quick_gelu", "silu", "gelu", "gelu_tanh")), ("quick_gelu", "quick_gelu")],
)
def test_activations_in_float32_are_as_exact_as_eagers(name, fused):
    """Around the slope's zero, where an error of one epsilon is a large share of a gradient. The identity adds none."""

    def fn(x, identity):
        activation = ACTIVATIONS[name]
        return F.linear(activation(F.linear(x, identity)), identity) if fused == "linear" else activation(x)

    def value_and_slope(fn, dtype):
        x = torch.linspace(-2, 2, 128 * 64, device=DEVICE).view(-1, 64).to(dtype).requires_grad_()
        y = fn(x, torch.eye(64, dtype=dtype, device=DEVICE))
        return torch.stack([y.detach(), *torch.autograd.grad(y.sum(), x)]).flatten(1)

    with launches() as ran:
        ours = value_and_slope(without_inductor(fn), F32)
    exact = value_and_slope(fn, torch.float64)
    error, eagers = ((found - exact).norm(dim=1) for found in (ours, value_and_slope(fn, F32)))
    assert ran[fused] == 2 and (error <= 1.6 * eagers).all(), error / eagers


@pytest.mark.parametrize(("name", "grad"), sample(FORMS, [False, True, (1,)], every=2))
def test_forms(name, grad):
    check_fused(lambda *args: quick_gelu(FORMS[name](*args)), "linear+quick_gelu", *operands(), grad=grad)


def two_weights(act):
    return lambda x, w, b, u: act(F.linear(x, w, b)) * F.linear(x, u)


def halves(x, w, b, _):
    gate, up = F.linear(x, w, b).chunk(2, -1)
    return up * F.silu(gate)


def halves_with_the_gate_last(x, w, b, _):
    both = F.linear(x, w)
    return F.gelu(both[..., N // 2 :]) * both[..., : N // 2]


def gated(gate, up):
    return F.silu(gate) * up


GATED = {
    "swiglu": two_weights(F.silu),
    "geglu": two_weights(ACTIVATIONS["gelu_tanh"]),
    "reglu": two_weights(F.relu),
    "up first": lambda x, w, b, u: (x.flatten(0, 1) @ u.T) * F.silu(x.flatten(0, 1) @ w.T),
    "halves": halves,
    "halves, the gate last": halves_with_the_gate_last,
    "halves, copied": lambda x, w, b, u: gated(*(half.contiguous() for half in F.linear(x, w).chunk(2, -1))),
    "halves, cut twice": lambda x, w, b, u: F.silu((y := F.linear(x, w)).chunk(2, -1)[0]) * y.chunk(2, -1)[1],
}


@pytest.mark.parametrize(("name", "grad"), sample(GATED, [False, True], every=1))
def test_gated(name, grad):
    check_fused(GATED[name], "linear", *operands(), weight(), grad=grad)


@pytest.mark.parametrize(("dtype", "grad"), sample([BF16, F32], [False, True], every=1))
def test_the_add_moves_from_the_norm_to_the_linear(dtype, grad):
    def fn(x, w, b, residual, gain):
        total = residual + F.linear(x, w, b)
        return rms_norm(total, gain), total

    with fusing("linear+add", "rms_norm"):
        args = *operands(dtype), rand(2, M // 2, N, dtype=dtype), rand(N, dtype=dtype)
        check(fn, *args, grad=grad, compiled=without_inductor(fn))


def mlp(x, w, b, down, down_bias):
    return F.linear(quick_gelu(F.linear(x, w, b)), down, down_bias)


def gated_mlp(x, w, b, up, down):
    return x + F.linear(F.silu(F.linear(x, w)) * F.linear(x, up), down)


@pytest.mark.parametrize("grad", [True, (0,), (2,)])
def test_the_activations_gradient_rides_in_the_backward_gemm(grad):
    with launches() as ran:
        check_fused(mlp, "linear+quick_gelu+linear", *operands(), weight(K, N), rand(K, dtype=BF16), grad=grad)
    assert ran["linear"] == 2 and not ran["quick_gelu"]


@pytest.mark.smoke
def test_a_gated_block_trains_through_inductor():
    with launches() as ran:
        check_fused(gated_mlp, "linear+linear+add", *operands(), weight(), weight(K, N), grad=True, inductor=True)
    assert ran["linear"] == 3


def test_training_keeps_no_more_than_inductor_does():
    """The activation's inputs and its result."""

    def saved_bytes(backend):
        sizes = {}
        args = [t.requires_grad_() for t in (*operands(), weight(), weight(K, N))]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.update({t.data_ptr(): t.nbytes}), lambda _: None):
            torch.compile(lambda *args: gated_mlp(*args), backend=backend)(*args)
        return sum(sizes.values())

    with fusing("linear+linear+add"):
        ours = saved_bytes("vendorfuse")
    assert 0 < ours <= saved_bytes("inductor")


def test_a_relu_keeps_only_its_result_and_stops_an_infinite_gradient():
    def fn(x, w, b, down):
        return F.linear(F.relu(F.linear(x, w, b)), down)

    (x, w, b), down = operands(), weight(K, N)
    b[3], b[4], down[0, 3] = -100, NAN, INF
    for args in ((*operands(), weight(K, N)), (x, w, b, down)):
        torch.compiler.reset()
        with launches() as ran:
            check_fused(fn, "linear+linear", *args, grad=True)
        assert ran["linear"] == 2
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add((t.data_ptr(), t.shape)), lambda _: None):
        without_inductor(fn)(x, w.requires_grad_(), b, down.requires_grad_())
    assert [shape for _, shape in kept].count((M, N)) == 1


def test_second_derivatives():
    def fn(*args):
        (dx,) = torch.autograd.grad(ops.linear_quick_gelu(*args).square().sum(), args[0], create_graph=True)
        return dx

    def reference(*args):
        return torch.autograd.grad(quick_gelu(F.linear(*args)).square().sum(), args[0], create_graph=True)[0]

    with launches() as ran:
        check(reference, *operands(F32), grad=True, compiled=fn)
    assert ran["linear"] == 1


@pytest.mark.parametrize("grad", [False, True])
def test_autocast(grad):
    def fn(*args):
        with torch.autocast(DEVICE, BF16):
            return mlp(*args)

    with fusing("linear+quick_gelu+linear" if grad else "linear+quick_gelu"):
        args = *operands(F32), weight(K, N, F32), rand(K)
        check(fn, *args, grad=grad, compiled=without_inductor(fn), reference=mlp)


@pytest.mark.parametrize("transposed", [False, True], ids=["a view", "a copy"])
def test_flattened_rows_get_their_dynamic_shape_back(transposed):
    def conv1d(x, w, b):  # GPT-2's
        return F.gelu(torch.addmm(b, x.reshape(-1, K), w).view(*x.shape[:-1], N))

    compiled, w, b = without_inductor(conv1d, dynamic=True), weight(K, N), rand(N, dtype=BF16)
    with fusing("linear"):
        for shape, call in ((3, 7), compiled), ((5, 4), without_recompiling(compiled)):
            x = rand(*shape, K, dtype=BF16)
            check(conv1d, x.transpose(0, 1) if transposed else x, w, b, compiled=call)


def test_a_new_row_count_does_not_recompile():
    def fn(*args):
        return F.silu(F.linear(*args))

    compiled = build(fn, dynamic=True)
    with fusing("linear"):
        check(fn, rand(M, K, dtype=BF16), weight(), compiled=compiled)
    for rows in (3, 300):
        with launches() as ran:
            check(fn, rand(rows, K, dtype=BF16), weight(), compiled=without_recompiling(compiled))
        assert ran["linear"] == 1


@pytest.mark.smoke
def test_inductor_goes_past_the_dispatcher_and_tells_its_calls_apart():
    from torch._inductor.utils import run_and_get_code

    def fn(x, w, b):
        return [F.silu(F.linear(*call)) for call in ((x, w, b), (x * 2, w, b), (x, w[:8], b[:8]))]

    x, w, b = operands()
    compiled = build(fn)
    _, (code,) = run_and_get_code(compiled, x, nn.Parameter(w, False), b)
    sites = Counter(re.findall(r'= torch.ops.vendorfuse.linear_gemm.default.for_layout\("(\w+)"\)\(', code))
    assert sorted(sites.values()) == [1, 2]

    # Inductor never looks at a parameter's address again.
    misaligned = torch.cat([w[0, :1], w.flatten()])[1:].view_as(w)
    for weight, plans in ((w, 0), (misaligned, 2)):
        with launches() as ran, mock.patch.object(replay, "first_launch", wraps=replay.first_launch) as planned:
            results = without_recompiling(compiled)(x, nn.Parameter(weight, False), b)
        assert ran["linear"] == 3 and planned.call_count == plans
        for got, *references in zip(results, fn(x, w, b), fn(x.double(), w.double(), b.double())):
            assert_matches("result", got, *references)


def test_overflow_and_nan_fall_where_eagers_do():
    x, w, b = operands(F16)
    x[0, 0], x[0, 1, 0], x[0, 2, 0] = 3e4, NAN, INF
    assert F.linear(x, w, b)[0, 0].isinf().any()
    check_fused(lambda *args: quick_gelu(F.linear(*args)), "linear+quick_gelu", x, w, b)


LOOK_ALIKES = {
    "the product has another reader": lambda x, w, b: (F.silu(y := F.linear(x, w, b)), y),
    "another activation": lambda x, w, b: F.linear(x, w, b).sigmoid(),
    "another cubic": lambda x, w, b: (y := F.linear(x, w, b)) * torch.sigmoid(y + 0.1 * y**3),
    "a scaled product": lambda x, w, b: F.silu(torch.addmm(b, x[0], w.T, alpha=2)),
    "a batch of weights": lambda x, w, b: F.silu(x @ w.view(2, K, -1)),
    "a transpose between": lambda x, w, b: F.silu(F.linear(x, w, b).transpose(0, 1)),
    "a broadcast residual": lambda x, w, b: F.linear(x, w, b) + x[:, :1, :1],
    "a wider result": lambda x, w, b: F.silu(F.linear(x, w, b).float()),
    "a lone number": lambda x, w, b: F.linear(x[0, :1], w[:1]).squeeze() + b[:2],
    "an add with no alpha": lambda x, w, b: torch.ops.prims.add(x, x),
    "the product twice": lambda x, w, b: (y := F.linear(x, w, b)) + y,
    "uneven parts": lambda x, w, b: F.silu((y := F.linear(x, w, b))[..., :24]) * y[..., 24:48],
    "interleaved halves": lambda x, w, b: F.silu((y := F.linear(x, w, b))[..., ::2]) * y[..., 1::2],
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert not vendorfuse.explain(LOOK_ALIKES[name], "sm90")(*operands()).sites


def test_one_side_of_a_gate_may_pass_no_gradient_on():
    def fn(x, w, b, u):
        with torch.no_grad():
            same = x.view(x.shape)
        return F.silu(F.linear(x, w, b)) * F.linear(same, u)

    check_fused(fn, "linear", *operands(), weight(), grad=True)


@pytest.mark.parametrize(
    ("fn", "patterns", "grad"),
    [
        (lambda x, w, u, r: F.silu(F.linear(x, w)) * (x @ u.view(K, N)), "linear", False),
        (lambda x, w, u, r: F.silu(F.linear(x, w)) * F.linear(x, u), "linear", (2,)),
        (lambda x, w, u, r: F.linear(x, w) + r, "linear+add", (3,)),
    ],
    ids=["up is [in, out]", "only up trains", "only the residual trains"],
)
def test_a_few_rows_that_the_decode_kernel_cannot_take_go_to_the_gemm(fn, patterns, grad):
    with fusing(patterns) as report:
        check(
            fn, rand(4, K), weight(dtype=F32), weight(dtype=F32), rand(4, N), grad=grad, compiled=without_inductor(fn)
        )
    assert [site.kernel for site in report.sites] == ["linear"]


def test_a_gate_of_another_input_is_only_an_activation():
    def fn(x, w, b, u):
        return F.silu(F.linear(x, w, b)) * F.linear(x.flip(0), u)

    check_fused(fn, "linear", *operands(), weight())


@pytest.mark.parametrize(("disabled", "kinds"), [("linear", ["quick_gelu"]), ("quick_gelu", [])])
def test_disabling(disabled, kinds):
    explain = vendorfuse.explain(mlp, "sm90", {"vendorfuse.disable": disabled})
    assert lowered(explain(*operands(), weight(K, N), rand(K, dtype=BF16))) == kinds


# The functional API


@pytest.mark.parametrize(
    ("size", "dtype"), sample([(1, 40, 48), (17, 130, 33), (300, 136, 200), (1100, 8, 16)], [BF16, F16, F32], every=2)
)
def test_functional_api(size, dtype):
    m, n, k = size
    args = rand(m, k, dtype=dtype), weight(n, k, dtype), rand(n, dtype=dtype)
    with launches() as ran:
        for _ in range(2):  # the second call replays the launch
            check(lambda *args: quick_gelu(F.linear(*args)), *args, grad=True, compiled=ops.linear_quick_gelu)
    assert ran["linear"] == 2


def test_a_replayed_launch_tells_apart_what_was_one_tensor():
    x, y = rand(32, 32), rand(32, 32)
    for args in ((x, x), (x, y), (y, x), (x, y.t()), (x, rand(32 * 32 + 1)[1:].view(32, 32))):
        check(lambda *args: quick_gelu(F.linear(*args)), *args, compiled=ops.linear_quick_gelu)


@pytest.mark.parametrize("size", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty(size):
    m, n, k = size
    check(lambda *args: quick_gelu(F.linear(*args)), rand(m, k), rand(n, k), rand(n), compiled=ops.linear_quick_gelu)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (lambda: (rand(4, 8), rand(4, 6)), ValueError, r"weight has shape \(4, 6\)"),
        (lambda: (rand(4, 8), rand(4, 8), rand(8)), ValueError, r"bias has shape \(8,\)"),
        (lambda: (rand(4, 8), rand(4, 8, dtype=F16)), TypeError, "weight has dtype torch.float16"),
        (lambda: (rand(4, 8), rand(4, 8).to("meta")), ValueError, "weight is on device meta"),
        (lambda: (rand(4, 8), None), TypeError, "weight must be a tensor"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        ops.linear_quick_gelu(*args())


def concatenating(order=1, dim=-1):
    return lambda x, w, other: torch.cat([other.tanh(), F.gelu(F.linear(x, w), approximate="tanh")][::order], dim)


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_activation_is_written_into_its_concatenation(inductor):
    args = rand(2, 40, 32, dtype=BF16), rand(48, 32, dtype=BF16, scale=0.2), rand(2, 40, 16, dtype=BF16)
    check_fused(concatenating(), "linear", *args, inductor=inductor)
    (site,) = vendorfuse.explain(concatenating(), "sm90")(*args).sites
    assert [launch.kernel for launch in site.launches] == ["copy_columns", "linear_hopper"]


@pytest.mark.parametrize(
    ("order", "dim", "width", "grad"), [(-1, -1, 16, False), (1, 0, 48, False), (1, 1, 12, False), (1, 1, 16, True)]
)
def test_other_concatenations_stay_in_the_graph(order, dim, width, grad):
    fn, args = concatenating(order, dim), (rand(70, 32), rand(48, 32, scale=0.2), rand(70, width))
    with fusing("linear") as report:
        check(fn, *args, grad=grad, compiled=without_inductor(fn))
    assert list(report.sites[0].shape) == [70, 48]
