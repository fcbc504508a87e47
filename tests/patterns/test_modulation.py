"""The adaptive norms of diffusion transformers: a scale and a shift after the norm, and a gate before the add."""

import operator

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, check, rand, without_recompiling
from tests.support.formulas import rms_norm, unit
from tests.support.observe import fusing, lowered, rest_in_eager, sample, share_of_other_bits, without_inductor
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off

WIDTH = 48
BARE, ADDED = "layer_norm+modulation", "add+layer_norm+modulation"


def norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def modulate(x, scale, shift):
    return norm(x) * (1 + scale) + shift


def block(x, r, m):
    h = r + m[2] * x
    return modulate(h, m[0], m[1]), h


def in_fp32(x, r, m):
    """As Wan writes it."""
    h = (r.float() + x * m[2].float()).type_as(r)
    return (norm(h.float()) * (1 + m[0].float()) + m[1].float()).type_as(h), h


def twice(x, r, m):
    h = r + m[2] * x
    n = norm(h)
    return n * (1 + m[0]) + m[1], n * (1 + m[3]) + m[4], h


def two_branches(x, r, m):
    h = r + m[2] * x
    h = h + m[3] * x.flip(1)
    return modulate(h, m[0], m[1]), h


def in_place(x, r, m):
    h = (x * m[2]).add_(r)
    return norm(h).clone().mul_(1 + m[0]).add_(m[1]), h


def distributed(x, r, m):
    n = norm(x)
    return n + n * m[0] + m[1]


def column(m):
    return m.flatten(0, -2)[0]


# Each takes a branch, the stream, and five chunks of one tensor.
CASES = {
    "plain": (BARE, lambda x, r, m: modulate(x, m[0], m[1])),
    "commuted": (BARE, lambda x, r, m: m[1] + (m[0] + 1.0) * norm(x)),
    "addcmul": (BARE, lambda x, r, m: torch.addcmul(m[1], norm(x), 1 + m[0])),
    "distributed": (BARE, distributed),
    "no shift": (BARE, lambda x, r, m: norm(x) * (1 + m[0])),
    "no offset": (BARE, lambda x, r, m: norm(x) * m[0] + m[1]),
    "another offset": (BARE, lambda x, r, m: norm(x) * (m[0] - 0.5) + m[1]),
    "expanded": (BARE, lambda x, r, m: norm(x) * (1 + m[0]).expand_as(x) + m[1].expand_as(x)),
    "offset before a view": (BARE, lambda x, r, m: norm(x) * (1 + m[0].flatten()).view(m[0].shape)),
    "affine": (BARE, lambda x, r, m: F.layer_norm(x, (WIDTH,), column(m[2]), column(m[3])) * (1 + m[0]) + m[1]),
    "rms": ("rms_norm+modulation", lambda x, r, m: rms_norm(x, column(m[2])) * (1 + m[0]) + m[1]),
    "rms, no weight": ("rms_norm+modulation", lambda x, r, m: unit(x).to(x.dtype) * (1 + m[0]) + m[1]),
    "add": (ADDED, lambda x, r, m: modulate(x + r, m[0], m[1])),
    "gated add": (ADDED, block),
    "gated add, sum unread": (ADDED, lambda x, r, m: block(x, r, m)[0]),
    "in fp32": (ADDED, in_fp32),
    "twice": (ADDED, twice),
    "two branches": (ADDED, two_branches),
    "in place": (ADDED, in_place),
}
ROWS = {"per sample": (2, 1), "one sample": (1, 1), "per token": (2, 5)}


def chunked(fn):
    return lambda x, r, table: fn(x, r, table.chunk(5, -1))


def tensors(dtype=BF16, rows=(2, 1), table_dtype=None):
    x, r = rand(rows[0], 5, WIDTH, dtype=dtype), rand(rows[0], 5, WIDTH, dtype=dtype)
    return x, r, rand(*rows, 5 * WIDTH, dtype=table_dtype or dtype, scale=0.5)


def check_site(fn, patterns, *args, grad=True):
    """Its kernel and its reference. The backward is PyTorch's."""
    compiled = without_inductor(fn)
    with fusing(patterns) as report:
        check(fn, *args, grad=grad, compiled=compiled)
    assert len(report.sites) == 1, report
    with kernels_switched_off():
        check(fn, *args, grad=grad, compiled=compiled)


@pytest.mark.parametrize(("case", "rows", "dtype"), sample(CASES, ROWS, [BF16, F16, F32], every=8))
def test_spellings(case, rows, dtype):
    patterns, fn = CASES[case]
    check_site(chunked(fn), patterns, *tensors(dtype, ROWS[rows]))


@pytest.mark.parametrize("fn", [block, twice, two_branches, in_fp32])
def test_it_is_one_kernel_that_rounds_where_the_graph_does(fn):
    graphs = []

    def backend(gm, inputs):
        graphs.append(gm)
        return rest_in_eager(gm, inputs)

    torch.compile(chunked(fn), backend=backend)(*tensors())
    assert not {operator.add, operator.mul} & {node.target for node in graphs[0].graph.nodes}
    assert share_of_other_bits(chunked(fn), *tensors()) < 0.01


def test_a_gate_before_a_plain_norm():
    check_site(chunked(lambda x, r, m: rms_norm(r + x * m[0], column(m[1]))), "add+rms_norm+modulation", *tensors())


@pytest.mark.parametrize("fn", [block, in_fp32])
def test_fp32_around_a_16_bit_stream(fn):
    check_site(chunked(fn), ADDED, *tensors(table_dtype=F32))


@pytest.mark.parametrize("grad", [[0], [2], [3]])
def test_only_some_results_have_gradients(grad):
    def fn(x, r, table, scale):
        return twice(x, r, [*table.chunk(5, -1)[:3], scale, scale.detach()])

    check_site(fn, ADDED, *tensors(), rand(2, 1, WIDTH, dtype=BF16), grad=grad)


@pytest.mark.parametrize(
    ("shape", "table"),
    [((5, 2), (2,)), ((2, 3, 5), (2, 3, 1)), ((2, 3, 5), (2, 1, 5)), ((4,), ())],
    ids=["tokens first", "per frame", "three strides", "per column"],
)
def test_broadcasts(shape, table):
    args = rand(*shape, WIDTH), rand(*shape, WIDTH), rand(*table, 5 * WIDTH)
    with vendorfuse.record() as report:
        check(chunked(block), *args, grad=True, compiled=without_inductor(chunked(block)))
    assert lowered(report) == [ADDED]


def shifted_by_the_sum(x, r, m):
    h = x + r
    return modulate(h, m[0], h)


def norm_also_returned(x, r, m):
    n = norm(x)
    return n * (1 + m[0]) + m[1], n


def scale_updated_between(x, r, m):
    scale = m[0].clone()
    y = norm(x) * (1 + scale)
    scale.mul_(2)
    return y + m[1], scale


def unlike_twice(x, r, m):
    n = norm(x)
    return n * (1 + m[0]) + m[1], n * (2 + m[2]) + m[3]


LOOKALIKES = {
    "a scale for each row": ("layer_norm", lambda x, r, m: norm(x) * (1 + m[0][..., :1]) + m[1]),
    "divided": ("layer_norm", lambda x, r, m: norm(x) / (3 + m[0].abs()) + m[1]),
    "shifted first": ("layer_norm", lambda x, r, m: (norm(x) + m[1]) * (1 + m[0])),
    "a larger scale": ("layer_norm", lambda x, r, m: norm(x) * (1 + m[0][:, None]) + m[1]),
    "a weighted branch": ("layer_norm", lambda x, r, m: r + norm(x) * m[0]),
    "by itself": ("layer_norm", lambda x, r, m: (n := norm(x)) * (1 + n) + m[1]),
    "norm also returned": ("layer_norm", norm_also_returned),
    "unlike twice": ("layer_norm", unlike_twice),
    "any product": ("add+layer_norm", lambda x, r, m: norm(r + x * r.cos())),
    # Only a part of these is the kernel's.
    "shift subtracted": (BARE, lambda x, r, m: norm(x) * (1 + m[0]) - m[1]),
    "shift doubled": (BARE, lambda x, r, m: torch.add(norm(x) * (1 + m[0]), m[1], alpha=2)),
    "one less the scale": (BARE, lambda x, r, m: norm(x) * (1 - m[0]) + m[1]),
    "scale is shift": (BARE, lambda x, r, m: modulate(x, m[0], m[0])),
    "shifted by the sum": (None, shifted_by_the_sum),
    "scale updated between": (BARE, scale_updated_between),
    "branch subtracted": (BARE, lambda x, r, m: modulate(torch.add(r, m[2] * x, alpha=-1), m[0], m[1])),
    "transposed after the add": (BARE, lambda x, r, m: modulate((r + m[2] * x).transpose(0, 1), m[0][:, 0], m[1][0])),
}


@pytest.mark.parametrize("case", LOOKALIKES)
def test_lookalikes(case):
    patterns, fn = LOOKALIKES[case]
    with vendorfuse.record() as report:
        check(chunked(fn), *tensors(F32), compiled=without_inductor(chunked(fn)))
    assert patterns is None or lowered(report) == [patterns], report


def test_updates_in_place_of_inputs_and_results():
    def fn(x, r, table):
        r = r.clone()
        y, y2, h = twice(x, r, table.chunk(5, -1))
        r.mul_(2)
        return y.mul_(3), y2.add_(r), h.clone().sub_(1)

    check_site(fn, ADDED, *tensors(F32))


def test_dynamic_shapes():
    fn = chunked(twice)
    compiled = without_inductor(fn, dynamic=True)
    with fusing(ADDED):
        check(fn, *tensors(), grad=True, compiled=compiled)
        args = rand(3, 7, 40, dtype=BF16), rand(3, 7, 40, dtype=BF16), rand(3, 1, 200, dtype=BF16)
        check(fn, *args, grad=True, compiled=without_recompiling(compiled))


def test_a_second_derivative():
    def curvature(fn, *args):
        args = [arg.clone().requires_grad_() for arg in args]
        grads = torch.autograd.grad(fn(*args)[0].sin().sum(), args, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), args)

    args, fn = tensors(F32), chunked(block)
    with fusing(ADDED):
        torch.testing.assert_close(curvature(without_inductor(fn), *args), curvature(fn, *args), rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("norms_only")
@pytest.mark.parametrize("grad", [False, True])
def test_autocast(grad):
    def fn(x, r, table, w):
        with torch.autocast(DEVICE, BF16):
            y, y2, h = twice(x, r.float(), table.chunk(5, -1))
            return F.linear(y, w), F.linear(y, w.t()), F.linear(y2, w), h

    check_site(fn, ADDED, *tensors(), rand(WIDTH, WIDTH, scale=0.2), grad=grad)


@pytest.mark.slow
def test_through_inductor():
    with fusing(ADDED):
        check(chunked(twice), *tensors(), grad=True)


def test_it_can_be_disabled(monkeypatch):
    fn = chunked(block)
    monkeypatch.setenv("VENDORFUSE_DISABLE", "modulation")
    with fusing("add+layer_norm"):
        without_inductor(fn)(*tensors())


def test_a_decode_linear_does_not_take_it_as_its_prologue():
    def fn(x, r, table, w):
        return F.linear(block(x, r, table.chunk(5, -1))[0], w)

    with vendorfuse.record() as report:
        check(fn, *tensors(), rand(WIDTH, WIDTH, dtype=BF16, scale=0.2), compiled=without_inductor(fn))
    assert ADDED in lowered(report)


def explain(fn, rows=(2, 1)):
    def layer(x, r, table, w):
        *normed, h = fn(x, r, table)
        return *(F.linear(y, w) for y in normed), h

    return vendorfuse.explain(layer, "sm90")(*tensors(rows=rows), rand(WIDTH, WIDTH, dtype=BF16))


def from_a_table(x, r, table):
    """As PixArt and Wan add a learned table to the timestep's."""
    return block(x, r, (table + column(table)).chunk(5, -1))


@pytest.mark.usefixtures("unforced", "norms_only")
@pytest.mark.parametrize("fn", [chunked(block), chunked(twice), chunked(in_fp32), from_a_table])
def test_lowered_by_default(fn):
    assert lowered(explain(fn)) == [ADDED]


@pytest.mark.usefixtures("unforced", "norms_only")
@pytest.mark.parametrize(
    ("fn", "rows", "reason"),
    [
        (from_a_table, (2, 5), "`add` before it"),
        (chunked(lambda x, r, m: block(x.sin(), r, m)), (2, 1), "`sin` before it"),
        (chunked(lambda x, r, m: (block(x, r, m)[0].sin(), r)), (2, 1), "`sin` after it"),
        (chunked(lambda x, r, m: ((ys := twice(x, r, m))[0], ys[1].sin(), r)), (2, 1), "`sin` after it"),
    ],
)
def test_declined_where_inductor_would_fuse_more(fn, rows, reason):
    (site,) = explain(fn, rows).sites
    assert reason in site.reason
