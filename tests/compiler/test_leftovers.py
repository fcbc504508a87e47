"""The report's list of the matmuls and attention that no lowered site covers."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.support.compare import BF16, rand
from vendorfuse.cli.main import main
from vendorfuse.compiler.passes import workarounds
from vendorfuse.compiler.report import products, text

K, N, EXPERTS = 256, 64, 16
ACTIVATIONS = 2 * (K + N)  # of one row


def tensor(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(*shape, dtype=BF16):
    return nn.Parameter(tensor(*shape, dtype=dtype), requires_grad=False)


def explain(fn, *args, **settings):
    with torch.no_grad():
        return vendorfuse.explain(fn, "sm90", {"vendorfuse.disable": "linear,attention"}, **settings)(*args)


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *args, **kwargs: gm.forward)


def int4(x, packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).view(N, -1, 128)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).view(N, K))


def gathered(x, experts, scores):
    return torch.bmm(experts[scores.topk(2).indices].to(x.dtype), x.expand(2, K)[..., None])


CASES = {
    "plain": (F.linear, [weight(N, K)], "mm", "bfloat16", 2 * N * K),
    "bias": (F.linear, [weight(N, K), weight(N)], "addmm", "bfloat16", 2 * N * K + 2 * N),
    "narrowed": (lambda x, w: x @ w.to(x.dtype), [weight(K, N, dtype=torch.float32)], "mm", "float32", 4 * N * K),
    "slice": (lambda x, w: F.linear(x, w[:N].to(x.dtype)), [tensor(3 * N, K, dtype=torch.int8)], "mm", "int8", N * K),
    "int4": (int4, [tensor(N, K // 2, dtype=torch.uint8), tensor(N, 2, 1)], "mm", "uint8", N * K // 2 + 4 * N),
    "torch's int8": (
        torch._weight_int8pack_mm, [tensor(N, K, dtype=torch.int8), tensor(N)], "_weight_int8pack_mm", "int8",
        N * K + 2 * N,
    ),
    "gathered": (
        gathered, [tensor(EXPERTS, N, K, dtype=torch.int8), tensor(EXPERTS)], "bmm", "int8", 2 * N * K + 2 * N
    ),
    "grouped": (
        lambda x, w, ends: torch._grouped_mm(x, w.mT, ends),
        [weight(EXPERTS, N, K), tensor(EXPERTS, dtype=torch.int32)], "_grouped_mm", "bfloat16", 2 * N * K + 4 * EXPERTS,
    ),
    "opaque": (
        lambda x, w: torch.mm(x, w, out=x.new_empty(1, N)), [weight(K, N)], "mm", "bfloat16", 2 * N * K + 2 * N
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_weight_counts_as_it_is_stored(name):
    fn, weights, op, dtype, stored = CASES[name]
    (left,) = explain(fn, tensor(1, K), *weights).leftovers
    assert (left.ops, left.dtypes, left.count, left.bytes) == ((op,), (dtype,), 1, stored + ACTIVATIONS)


def test_a_subclass_counts_as_the_tensors_inside_it():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    model = nn.Sequential(nn.Linear(K, N, bias=False, dtype=BF16))
    quantize_(model, Float8WeightOnlyConfig(set_inductor_config=False))
    (left,) = explain(model, torch.ones(1, K, dtype=BF16)).leftovers
    assert left.dtypes == ("float8_e4m3fn",) and N * K < left.bytes - ACTIVATIONS < 1.1 * N * K


def test_attention_counts_its_operands_and_its_result():
    q, k, v = (tensor(1, 2, 8, 16) for _ in range(3))
    (left,) = explain(F.scaled_dot_product_attention, q, k, v).leftovers
    assert (left.ops, left.bytes) == (("scaled_dot_product_attention",), 4 * q.nbytes)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(3))
        self.head = nn.Linear(32, 512, bias=False)

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = checkpoint(self.step, layer, x, use_reentrant=False) if index else self.step(layer, x)
        torch._dynamo.graph_break()
        return self.head(x)

    def step(self, layer, x):
        return layer(x).cos()


def test_lines_are_summed_over_layers_regions_and_graphs_with_the_largest_first():
    report = explain(Layers(), torch.ones(4, 32))
    assert [(left.module, left.count, left.bytes) for left in report.leftovers] == [
        ("head", 1, 4 * (32 * 512 + 4 * 32 + 4 * 512)),
        ("layers.*", 3, 3 * 4 * (32 * 32 + 2 * 4 * 32)),
    ]
    assert str(report).index("graph break at") < str(report).index("74.2 kB") < str(report).index("its stored size")


def half_fused(x, w):
    y = F.silu(F.linear(x, w)).double()
    return y @ y.T


def test_a_lowered_product_is_left_only_if_its_graph_falls_back(graphs, monkeypatch):
    def compiled():
        torch.compiler.reset()
        with vendorfuse.record() as report, torch.no_grad():
            torch.compile(half_fused, backend="vendorfuse")(rand(2, 64), rand(64, 64))
        return report

    assert [left.dtypes for left in compiled().leftovers] == [("float64",)]
    monkeypatch.delenv("VENDORFUSE_STRICT")
    monkeypatch.setattr("vendorfuse.compiler.backend.patched", mock.Mock(side_effect=RuntimeError("broken")))
    with pytest.warns(match="broken"):
        assert [left.dtypes for left in compiled().leftovers] == [("float32",), ("float64",)]


def test_a_declined_graph_is_left_whole_with_its_regions(monkeypatch):
    monkeypatch.setattr(workarounds, "_misshapen_norms", lambda view: view.values)
    report = explain(Layers(), torch.ones(4, 32))
    assert report.fallbacks and [left.count for left in report.leftovers] == [1, 3]


def test_nothing_is_counted_unless_someone_reads_it(graphs, caplog):
    def compile_and_count():
        torch.compiler.reset()
        with mock.patch.object(products, "find", wraps=products.find) as find:
            torch.compile(lambda x: x @ x, backend="vendorfuse")(rand(4, 4).double())
        return find.call_count

    assert compile_and_count() == 0
    with caplog.at_level(logging.INFO, "vendorfuse"):
        assert compile_and_count() == 1
    assert "mm of float64" in caplog.text


def test_counting_adds_no_guard(graphs):
    def fn(x, w, ids):
        return torch.bmm(w[ids], x[:, 1:, None])

    compiled = torch.compile(fn, backend="vendorfuse", dynamic=True, options={"vendorfuse.disable": "linear"})
    w = nn.Parameter(torch.ones(8, 3, 5))
    with vendorfuse.record() as report:
        for rows in (2, 7, 30):  # fewer than the experts, and more
            compiled(torch.ones(rows, 6), w, torch.zeros(rows, dtype=torch.long))
    assert [left.count for left in report.leftovers] == [1]


def test_a_long_list_ends_in_a_sum_and_an_earlier_report_has_none():
    line = {"module": "m", "ops": ["mm"], "dtypes": ["int8"], "count": 2, "bytes": 1000}
    report = vendorfuse.Report().to_dict() | {"leftovers": [line | {"source": f"a.py:{n}"} for n in range(50)]}
    assert text.leftovers(report).rows[6:] == [("88", "", "44 more lines", "", "44.0 kB")]
    del report["leftovers"]
    assert text.text(report) == "vendorfuse: 0 found, 0 lowered, 0 near misses"


def test_a_dump_shows_them_on_its_page(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("import torch\nbuild = lambda: (lambda x: x @ x, [torch.ones(50, 50).double()])")
    assert main(["dump", f"{tmp_path}/mine.py:build", "--out", str(tmp_path / "dump")]) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "dump/index.html").read_text()):
        assert "mm of float64" in shown and "40.0 kB" in shown and "stored size" in shown
