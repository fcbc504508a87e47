"""The pass takes time linear in the graph, whatever is in it, and stops at its stated limits."""

import cProfile
import gc
import time

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx import Interpreter, symbolic_trace

import vendorfuse
from tests.support.compare import BF16, DEVICE, rand
from tests.support.formulas import add_rms_norm, quick_gelu, rms_norm, unit
from tests.support.observe import check_fused, lowered
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.pipeline import fuse

STEPS = {
    "arithmetic": lambda x, w: x * 1.01 + 0.5,
    "shared": lambda x, w: x * x + x,
    "powers": lambda x, w: (x + 1) ** 4,
    "coefficients": lambda x, w: (x * 3) ** 4,
    "activations": lambda x, w: x * torch.sigmoid(x) + x.tanh(),
    "reductions": lambda x, w: x - x.sum(-1, True),
    "updates": lambda x, w: x.add_(w),
    "views": lambda x, w: x.transpose(0, 1).transpose(0, 1),
    "casts": lambda x, w: x.bfloat16().float(),
    "layers": lambda x, w: quick_gelu(add_rms_norm(x, x.flip(0), w)[0].flip(0)),
}


class _Examples(Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


def graph_of(step, count):
    """The steps after a norm, a sigmoid and a statistic. As Dynamo would trace it, in a fraction of the time."""

    def repeated(x, w):
        for _ in range(count):
            x = step(x, w)
        return x

    def fn(x, w):
        return (
            repeated(unit(x), w),
            repeated(x.sigmoid(), w),
            x / repeated(x.pow(2).mean(-1, True).expand(4, 32) * 2, w),
        )

    gm = symbolic_trace(fn)
    with FakeTensorMode():
        _Examples(gm).run(torch.empty(4, 32, device=DEVICE), torch.empty(32, device=DEVICE))
    return gm


def run_pass(gm):
    report = fuse(gm, Options(target="sm90"))
    assert "rms_norm" in report.sites[0].patterns and not report.fallbacks


def marked(default=(), slow=()):
    marks = dict.fromkeys(default, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(name, marks=marks.get(name, pytest.mark.exhaustive)) for name in STEPS]


def calls(name, count):
    """The pass's work in Python calls, which a busy machine does not change."""
    gm = graph_of(STEPS[name], count)
    gc.disable()  # or the finalizers of other tests' garbage would count
    try:
        with cProfile.Profile() as profile:
            run_pass(gm)
    finally:
        gc.enable()
    return sum(function.callcount for function in profile.getstats())


@pytest.mark.parametrize("name", marked(default=["updates"]))
def test_the_same_graph_takes_the_same_work_every_time(name):
    """Work that follows the addresses of objects could end in other matches on another rank."""
    calls(name, 12)  # fills the caches
    assert len({calls(name, 12) for _ in range(12)}) == 1


@pytest.mark.parametrize("name", marked(default=["shared", "powers", "updates"], slow=["layers"]))
def test_each_further_step_takes_the_same_work(name):
    count = 3 if name == "layers" else 20
    calls(name, count)  # fills the caches
    small, medium, large = (calls(name, times * count) for times in (1, 2, 3))
    assert large - medium < 1.05 * (medium - small)


@pytest.mark.parametrize("name", marked(slow=["views"]))
def test_ten_thousand_nodes(name):
    nodes_a_step = len(graph_of(STEPS[name], 2).graph.nodes) - len(graph_of(STEPS[name], 1).graph.nodes)
    gm = graph_of(STEPS[name], 10_000 // nodes_a_step + 1)
    start = time.process_time()
    run_pass(gm)
    print(seconds := time.process_time() - start)
    assert seconds < 60


@pytest.mark.parametrize(("steps", "sites"), [(8, 1), (10, 0)])
def test_a_pattern_longer_than_the_region_is_left_to_inductor(steps, sites):
    def fn(x):
        variance = x.pow(2).mean(-1, keepdim=True)
        for _ in range(steps):
            variance = variance + 1e-7
        return x * variance.rsqrt()

    assert len(vendorfuse.explain(fn, "sm90")(rand(4, 32)).sites) == sites


def test_rank_has_no_limit():
    x = rand(*[2, 1] * 4, 2, 32, dtype=BF16).permute(*range(8, -1, -1), 9)
    check_fused(rms_norm, "rms_norm", x, rand(32, dtype=BF16), grad=True)


@pytest.mark.parametrize(
    ("width", "reason"), [(65535 * 4096, None), (65535 * 4096 + 1, "needs more than 65535 programs")]
)
def test_a_row_past_the_grid_is_left_to_inductor(width, reason):
    x = torch.empty(2, width, dtype=BF16, device="meta")
    report = vendorfuse.explain(lambda x: F.rms_norm(x, (width,)), "sm90")(x)
    assert lowered(report) == ["rms_norm"] if reason is None else reason in report.sites[0].reason
