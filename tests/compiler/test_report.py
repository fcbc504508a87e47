"""`explain`, `record` and the report."""

import json

import pytest
import torch
from torch import nn

import vendorfuse
from tests.support.compare import DEVICE, build, rand, without_recompiling
from tests.support.formulas import quick_gelu
from tests.support.observe import launches, lowered


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.RMSNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.linear(self.norm(x))  # the source of the norm


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, slope):
        for layer in self.layers:
            x = layer(x)
        return x * torch.sigmoid(slope * x)


@pytest.mark.smoke
@pytest.mark.usefixtures("norms_only")
def test_explain_needs_no_device_and_runs_no_kernel():
    with launches() as ran:
        report = vendorfuse.explain(Model(), target="sm90")(torch.randn(4, 32), slope=1.5)
    assert not ran
    assert [(site.module, site.patterns, site.kernel, site.reason) for site in report.sites] == [
        ("layers.0.norm", ("rms_norm",), "rms_norm_forward", None),
        ("layers.1.norm", ("add", "rms_norm"), "rms_norm_forward", None),
        ("layers.2.norm", ("add", "rms_norm"), "rms_norm_forward", None),
    ]
    path, _, line = report.sites[0].source.rpartition(":")
    with open(path) as source:
        assert source.readlines()[int(line) - 1].endswith("# the source of the norm\n")

    table = [line.split() for line in str(report).splitlines()]
    assert [
        "2",
        "layers.*.norm",
        f"test_report.py:{line}",
        "add+rms_norm",
        "float32[4,",
        "32]",
        "rms_norm_forward",
    ] in table
    assert "the slope is 1.5, not 1.702" in str(report)
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data and data["schema_version"] == 1
    assert data["sites"][1]["patterns"] == ["add", "rms_norm"] and data["near_misses"][0]["pattern"] == "quick_gelu"


@pytest.mark.usefixtures("norms_only")
def test_record_collects_the_same_from_real_compiles():
    model, x = Model().to(DEVICE), rand(4, 32)
    with vendorfuse.record() as outer, vendorfuse.record() as inner:
        build(model)(x, 1.5)
    build(quick_gelu)(x)
    assert inner == outer == vendorfuse.explain(model)(x, 1.5)
    assert len(inner.sites) == 3


def test_explain_detects_the_target(monkeypatch):
    monkeypatch.delenv("VENDORFUSE_TARGET", raising=False)
    (site,) = vendorfuse.explain(quick_gelu)(torch.randn(4)).sites
    assert (site.target, site.kernel) == ("cpu", None)


def test_explain_runs_no_kernel_of_a_functional_call():
    with launches() as ran:
        report = vendorfuse.explain(lambda x: quick_gelu(vendorfuse.ops.rms_norm(x)), "sm90")(rand(4, 8))
    assert not ran and lowered(report) == ["quick_gelu"]


@pytest.mark.smoke
def test_explain_can_be_repeated_across_graph_breaks_and_leaves_room_to_compile():
    def fn(x):
        x = quick_gelu(x)
        torch._dynamo.graph_break()
        return quick_gelu(x)

    for rows in range(1, 12):
        assert len(vendorfuse.explain(fn, "sm90")(rand(rows, 8)).sites) == 2
    with vendorfuse.record() as report:
        torch.compile(fn, backend="vendorfuse")(rand(4, 8))
    assert [site.shape for site in report.sites] == [(4, 8)] * 2


def test_explain_leaves_a_compiled_model_compiled():
    compiled, x = build(quick_gelu), rand(4, 8)
    compiled(x)
    assert len(vendorfuse.explain(compiled)(x).sites) == 1
    without_recompiling(compiled)(x)


def test_a_source_is_never_our_own_file():
    model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 64))
    report = vendorfuse.explain(model, target="sm90")(torch.randn(128, 64))
    assert report.leftovers and "explain.py" not in str(report)
