"""Vector norms: the kernels through the functional API, then the pattern."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from torch.linalg import vector_norm

import vendorfuse
from tests.support.compare import (
    BF16,
    DEVICE,
    F16,
    F32,
    F64,
    INF,
    NAN,
    build,
    check,
    check_part,
    needs_gpu,
    rand,
    skip_unless_free_gib,
    without_recompiling,
)
from tests.support.hazards import poisoned_lanes
from tests.support.observe import fusing, launches, lowered, sample
from vendorfuse import ops
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.lowering import targets
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off
from vendorfuse.lowering.targets.plans import Problem, ReductionPlan, Tile

ORDERS = (2, 1, INF, -INF, 0, 3, 1.5, 0.5, -1, -2.1, 2.7)
FORWARD, BACKWARD = "vector_norm_forward", "vector_norm_backward"


def check_op(x, p, *args, grad=True, **kwargs):
    with launches() as ran:
        check(
            lambda x: vector_norm(x, p, *args, **kwargs), x, grad=grad,
            compiled=lambda x: ops.vector_norm(x, p, *args, **kwargs),
        )  # fmt: skip
    assert ran[FORWARD] and ran[BACKWARD] == (grad and p != 0)
    return ran


# Kernels


@pytest.mark.parametrize(("p", "dtype", "dim"), sample(ORDERS, (F32, BF16, F16), (0, 1, None), every=4))
def test_orders(p, dtype, dim):
    x = rand(20, 75, dtype=dtype)
    # Kept where the steps of eager's float16 gradient do not overflow; ours are in float32.
    check_op(x + x.sign() if p < 0 else x / 64 if p < 1 else x, p, dim)


@pytest.mark.parametrize("p", ORDERS)
def test_zeros_ties_infinities_and_nan(p):
    x = rand(8, 37)
    x[0], x[1, 5], x[2, 36], x[3, 0], x[4, :2] = 0, 0, NAN, -INF, torch.tensor([NAN, INF])
    x[5, :3], x[6, -2:] = torch.tensor([9, -9, 9]), torch.tensor([1e-4, -1e-4])
    check_op(x, p, 1)


@pytest.mark.parametrize(("p", "scale"), [(2.7, 1e12), (2.7, 1e-12), (-0.3, 1e30), (0.9, 1e-30), (11, 300), (3, 1e11)])
def test_powers_stay_accurate_far_from_one(p, scale):
    """Held to float64 directly: eager's own error, which the usual rule allows for, is larger here."""
    x = rand(50, 2, scale=scale)
    with launches() as ran:
        got = ops.vector_norm(x, p, 1)
    assert ran[FORWARD]
    torch.testing.assert_close(got.double(), vector_norm(x.double(), p, 1), rtol=1e-6, atol=0)


LAYOUTS = {
    "middle dim": (lambda x: x, 1),
    "dims apart": (lambda x: x, (0, 2)),
    "interleaved": (lambda x: x.unflatten(2, (4, 6)), (1, -1)),
    "permuted": (lambda x: x.permute(2, 0, 1), 1),
    "sliced": (lambda x: x[1:, :5, 3:20], 2),
    "stepped": (lambda x: x[:, :, ::2], (1, 2)),
    "broadcast": (lambda x: x[:, :1].expand(-1, 7, -1), (0, 1)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_need_no_copy(name):
    view, dim = LAYOUTS[name]
    with mock.patch("vendorfuse.lowering.ops.vector_norm.plan.copied_to_matrix", side_effect=AssertionError("a copy")):
        check_op(view(rand(6, 8, 24, dtype=BF16)), 2, dim, keepdim=isinstance(dim, tuple))


@pytest.mark.parametrize("dim", [(0, 2, 4), (1, 3)])
def test_layouts_that_need_a_copy(dim):
    check_op(rand(3, 2, 4, 5, 3), 3, dim)


@pytest.mark.parametrize(("shape", "dim", "p"), [((2, 20000), 1, 2), ((3000, 12), 0, INF), ((150, 150), None, -2)])
def test_few_long_rows_take_two_stages(shape, dim, p):
    assert check_op(rand(*shape, dtype=BF16), p, dim)[FORWARD] == 2


@pytest.mark.parametrize(("p", "expected"), [(2, 30 * 256), (0, 65536), (1, 30 * 65536)])
def test_partial_results_are_float32(p, expected):
    x = torch.full((65536,), 30, dtype=F16, device=DEVICE)
    with launches() as ran:
        assert ops.vector_norm(x, p, dtype=None if p == 2 else F32) == expected
    assert ran[FORWARD] == 2


@pytest.mark.parametrize(("p", "dim", "splits"), sample((2, 0, INF, -INF, -2), (0, 1), (1, 3, 7), every=4))
def test_any_settings_are_right(p, dim, splits):
    """Capped grids, splits with nothing to read, ties across splits, and loads that ignore `other`."""
    tile = Tile(4, 8, 1, programs=3)
    plan = ReductionPlan(tile, 2, splits, dataclasses.replace(tile, block=2, programs=2))
    settings = {"reduction": lambda *_: plan, "reduction_backward": lambda *_: tile}
    target = type(targets.choose(parse({}).target, torch.device(DEVICE)))
    with mock.patch.multiple(target, **settings), poisoned_lanes():
        ran = check_op(rand(19, 37).mul(2).floor() + 0.5, p, dim)
    assert ran[FORWARD] == min(splits, 2)


@pytest.mark.parametrize("name", ["sm90", "generic"])
def test_settings_stay_small(name):
    target, sizes = targets.named(name), [1, 3, 100, 4096, 10**6, 2**32]
    for rows, width, by_columns in itertools.product(sizes, sizes, (False, True)):
        problem = Problem(rows, width, True, True, 2)
        plan = target.reduction(problem, by_columns)
        for tile in (plan.tile, plan.finish, target.reduction_backward(problem, by_columns)):
            assert (tile.rows * tile.block).bit_count() == 1 and tile.rows * tile.block <= 8192
        if rows * width >= 10**8:
            assert -(-rows // plan.tile.rows) * plan.splits >= target.cores


@needs_gpu
@pytest.mark.parametrize("dim", [0, 1, None])
def test_more_than_2_to_the_31_elements(dim):
    skip_unless_free_gib(20)
    x = torch.zeros(2**31 // 4096 + 8, 4096, dtype=BF16, device=DEVICE)
    x[-8:] = rand(8, 4096, dtype=BF16)
    tail = x[-8:].clone().requires_grad_()
    with launches() as ran:
        y = ops.vector_norm(x.requires_grad_(), 2, dim)
        y.sum().backward()
    assert ran[FORWARD] and ran[BACKWARD]
    check_part(lambda x: vector_norm(x, 2, dim), (y[-8:] if dim == 1 else y).detach(), tail)
    vector_norm(tail, 2, dim).sum().backward()
    torch.testing.assert_close(x.grad[-8:], tail.grad)


# The functional API


@pytest.fixture(scope="module")
def op_info():
    from torch.testing._internal.opinfo.definitions.linalg import op_db

    return next(info for info in op_db if info.name == "linalg.vector_norm")


@pytest.mark.parametrize("dtype", sample((F32, torch.complex64, BF16, F16, F64), every=5))
def test_pytorchs_own_samples(op_info, dtype):
    with launches() as ran:
        for case in op_info.sample_inputs(DEVICE, dtype):
            x, kwargs = case.input, case.kwargs
            torch.testing.assert_close(ops.vector_norm(x, **kwargs), vector_norm(x, **kwargs))
    assert bool(ran) == (dtype in (F32, BF16, F16))


@pytest.mark.parametrize(
    ("x", "kwargs"),
    [
        *(((3, 4), {"dim": dim}) for dim in (2, -3, (0, 0), (1, -1), 1.5)),
        *(((3, 4), {"dtype": dtype}) for dtype in (F16, torch.int32, torch.complex64, "float32")),
        *(((3, 4), {"ord": p}) for p in ("fro", 1j, None)),
        ((3, 4), {"keepdim": 1}),
        ((0, 4), {"ord": INF}),
        ((3, 0), {"ord": -1, "dim": 1}),
        ((), {"dim": 1}),
        (torch.arange(3), {}),
        ([1.0], {}),
    ],
)
def test_errors_are_torchs(x, kwargs):
    x = rand(*x) if isinstance(x, tuple) else x
    with pytest.raises((TypeError, IndexError, RuntimeError)) as expected:
        vector_norm(x, **kwargs)
    with pytest.raises(expected.type):
        ops.vector_norm(x, **kwargs)


@pytest.mark.parametrize(
    ("shape", "dtype", "kwargs"),
    [
        ((3, 4), F64, {}),
        ((3, 4), torch.complex64, {"dim": -1}),
        ((3, 4), F32, {"dtype": F64}),
        ((3, 0), F32, {"dim": 1}),
        ((0, 4), F32, {"ord": INF, "dim": -1}),
        ((3, 1), F32, {"dim": -1}),
    ],
)
def test_what_no_kernel_takes(shape, dtype, kwargs):
    x = rand(*shape, dtype=dtype, scale=1e25)
    with launches() as ran:
        assert torch.equal(ops.vector_norm(x, **kwargs), vector_norm(x, **kwargs))
    assert not ran


def test_wider_dtype():
    check_op(rand(5, 70, dtype=BF16), 2, -1, dtype=F32)


def test_autocast_gives_torchs_dtype():
    with torch.autocast(DEVICE, BF16):
        check_op(rand(5, 70, dtype=BF16), 2, -1, grad=False)


def test_second_derivatives_batched_gradients_and_transforms():
    def derivatives(norm):
        x = rand(4, 9).requires_grad_()
        (dx,) = torch.autograd.grad(norm(x, 3, 0).square().sum(), x, create_graph=True)
        jacobian = torch.autograd.functional.jacobian(lambda x: norm(x, 3, 0), x, vectorize=True)
        return torch.autograd.grad(dx.square().sum(), x), jacobian, torch.func.grad(norm)(x)

    with launches() as ran:
        got = derivatives(ops.vector_norm)
    assert ran[FORWARD] == 2
    torch.manual_seed(0)
    torch.testing.assert_close(got, derivatives(vector_norm))


def test_functional_api_compiles_once_for_all_sizes():
    def fn(x, p, norm=vector_norm):
        return norm(x, p, (0, -1), True)

    compiled = torch.compile(lambda x, p: fn(x, p, ops.vector_norm), fullgraph=True, dynamic=True, backend="aot_eager")
    with launches() as ran:
        check(fn, rand(5, 3, 4000), 1.5, grad=True, compiled=compiled)
        check(fn, rand(2, 9, 7), 1.5, grad=True, compiled=without_recompiling(compiled))
        check(fn, rand(2, 9, 7), 3.0, grad=True, compiled=compiled)
    assert ran[BACKWARD] == 3


# The pattern


def rewritten(fn, **options):
    """Our pass without Inductor, which takes seconds."""

    def backend(gm, inputs):
        assert lowered(fuse(gm, parse({}))) == ["vector_norm"]
        return gm.forward

    return torch.compile(fn, backend=backend, fullgraph=True, **options)


SPELLINGS = {
    "torch.norm": lambda x: torch.norm(x, 3, dim=0, keepdim=True),
    "method": lambda x: x.norm(),
    "frobenius": lambda x: torch.linalg.norm(x, "fro"),
    "linalg.norm": lambda x: torch.linalg.norm(x, -INF, dim=1),
    "dtype": lambda x: vector_norm(x, dim=-1, dtype=F32),
    "upcast": lambda x: x.float().norm(dim=-1).to(x.dtype),
    "pow": lambda x: x.pow(2).sum(-1).sqrt(),
    "clip": lambda x: torch.pow(torch.sum(torch.pow(x, 2), dim=-1, keepdim=True), 0.5),
    "product": lambda x: (x * x).sum(1) ** 0.5,
    "two casts": lambda x: (x.float() * x.float()).sum(1).sqrt().to(x.dtype),
    "wide sum": lambda x: x.square().sum(1, dtype=F32).sqrt(),
    "wide root": lambda x: x.square().sum(1).float().sqrt(),
    "taxicab": lambda x: x.abs().sum(0),
    "amax": lambda x: x.abs().amax(1),
    "amin": lambda x: x.abs().amin(1, keepdim=True),
    "max": lambda x: x.abs().max(),
    "cube": lambda x: x.float().abs().pow(3).sum(1).pow(1 / 3),
    "fraction": lambda x: (x.float().abs() ** 0.7).sum(1) ** (1 / 0.7),
    "harmonic": lambda x: x.float().abs().reciprocal().sum(1).reciprocal(),
}


@pytest.mark.parametrize(("name", "dtype"), sample(SPELLINGS, (F16, BF16, F32), every=3))
def test_spellings_keep_their_own_nans_and_overflow(name, dtype):
    fn, x = SPELLINGS[name], rand(7, 40, dtype=dtype)
    special = x.clone()
    special[0], special[1, 3], special[2, 4], special[3], special[4, :2] = 0, 0, NAN, 60, 5
    compiled = rewritten(fn)
    with launches() as ran:
        check(fn, x, grad=True, compiled=compiled)
        check(fn, special, grad=True, compiled=compiled)
    assert ran[BACKWARD] == 2
    with kernels_switched_off():
        check(fn, special, grad=True, compiled=compiled)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.pow(2).sum(-1),
        lambda x: x.pow(2).mean(-1).sqrt(),
        lambda x: (x.pow(2).sum(-1) + 1e-6).sqrt(),
        lambda x: x.pow(3).sum(-1).pow(1 / 3),
        lambda x: x.abs().pow(3).sum(-1).pow(0.33),
        lambda x: (x * x.abs()).sum(-1).sqrt(),
        lambda x: (x * x.flip(0)).sum(-1).sqrt(),
        lambda x: (2 ** x.abs()).sum(-1).sqrt(),
        lambda x: x.amax(-1),
        lambda x: x.abs().max(-1).values,
        lambda x: x.abs().sum(-1, dtype=F16),
        lambda x: x.long().abs().sum(-1),
        lambda x: torch.complex(x, x).norm(),
    ],
)
def test_lookalikes(fn):
    assert not vendorfuse.explain(fn, "sm90")(rand(6, 40)).sites


@pytest.mark.parametrize(
    ("shape", "p", "dim", "reason"),
    [
        ((64, 512), 2, 1, None),
        ((4, 2**20), 3, 1, None),
        ((4096, 1024), 2, 0, None),
        ((4, 2**20), 2, 1, "few long rows"),
        ((2, 2**16), 3, 1, "too small"),
        ((2,) * 5, 2, (1, 3), "a copy"),
    ],
)
def test_profit(shape, p, dim, reason, unforced):
    (site,) = vendorfuse.explain(lambda x: x.norm(p, dim), "sm90")(torch.ones(shape, device=DEVICE)).sites
    assert reason in site.reason if reason else site.kernel


@pytest.mark.parametrize("orders", [(2, 4), (1.5, 2.5)])
def test_a_symbolic_order_is_guarded(orders):
    def fn(x, p):
        return x.abs().pow(p).sum(1).pow(1 / p)

    compiled = rewritten(fn, dynamic=True)
    for p in orders:
        check(fn, rand(5, 30), p, compiled=compiled)


@fusing("vector_norm", backward=True)
def test_sizes_change_without_recompiling():
    def fn(x):
        return x.transpose(0, 2).norm(dim=1)

    compiled = build(fn, dynamic=True)
    check(fn, rand(3, 1500, 10), grad=True, compiled=compiled)
    check(fn, rand(7, 2, 33), grad=True, compiled=without_recompiling(compiled))


def test_axis_of_length_one_without_kernels(unforced):
    def fn(x):
        return x.norm(3, dim=-1).norm(dim=-1)

    check(fn, rand(4, 6, 1), grad=True, compiled=build(fn, options={"vendorfuse.target": "cpu"}))
