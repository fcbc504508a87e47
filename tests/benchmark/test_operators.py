"""The benchmark's arithmetic, which needs no GPU."""

import json

import pytest
import torch

import vendorfuse
from bench import ceiling, rmsnorm2d
from bench.operators.cases import OPERATORS, Case, parse_shapes, select
from bench.operators.contenders import ceilings
from bench.operators.linears import LINEARS
from bench.operators.tables import render
from tests.support.compare import BF16, DEVICE
from tests.support.observe import launches, lowered, sample


def small(name, train):
    return Case(name, train, (2, 4, 2, 128)[-len(parse_shapes(OPERATORS[name].shapes)[0]) :], BF16)


def test_bytes_moved():
    cases = select(["rms_norm", "add_rms_norm", "add_rms_norm_fp8", "vector_norm:3:rows"], [(1000, 64)], BF16)
    assert [case.bytes_moved / 64000 for case in cases] == [4, 10, 8, 16, 7, 2]


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_is_one_site_that_pays_and_its_ceiling_moves_its_bytes(name, unforced, monkeypatch):
    case = small(name, train=bool(OPERATORS[name].backward))
    ((args, grads),) = case.input_sets(1, DEVICE)
    report = vendorfuse.explain(OPERATORS[name].fn, "sm90")(*args)
    assert len(lowered(report)) == len(report.sites) == 1

    moved = []

    def move(reads, writes, *_):
        results = [torch.empty_like(reads[0], dtype=dtype) for dtype in writes]
        moved.extend(reads + results)
        return results

    monkeypatch.setattr(ceiling, "move", move)
    ceilings(case)[0](args, grads)
    assert sum(tensor.nbytes for tensor in moved) == case.bytes_moved


@pytest.mark.parametrize("name", LINEARS)
def test_each_linear_is_fused_and_its_ceiling_runs(name):
    *_, case = select([name], [(32, 48, 40)], BF16)
    ((args, grads),) = case.input_sets(1, DEVICE)
    report = vendorfuse.explain(case.fn, "sm90")(*args)
    assert report.sites[0].kernel == "linear" and len(lowered(report)) == len(report.sites)
    (bare,) = ceilings(case)
    assert len(bare(args, grads)) > len(args) * case.train and case.bytes_moved > sum(arg.nbytes for arg in args)


def test_the_summary_is_a_geometric_mean_over_large_shapes():
    def row(size, **times):
        fields = {"operator": "rms_norm", "pass": "forward", "shape": [1, 2], "peak_bytes": {}, "notes": {}}
        return fields | {"bytes": size, "time_us": {"ceiling": 1.0, **times}}

    rows = [row(1e3, vendorfuse=9, eager=9), row(6e7, vendorfuse=1, eager=2), row(6e7, vendorfuse=4, eager=2, liger=1)]
    text = render({"card": "a card", "dtype": "bfloat16", "versions": {}, "rows": rows})
    summary = next(line for line in text.splitlines() if line.startswith("| rms_norm, forward"))
    assert [cell.strip() for cell in summary.split("|")[2:-1]] == ["50.0% (25)", "50.0% (50)", "100.0% (100)*"]
    assert "0.25x" in text


# The shapes of Composable Kernel's smoke test, as m, n and the rows' stride.
CK_SHAPES = [
    (99, 13, -1), (17, 16, -1), (1, 100, -1), (4, 128, -1), (80, 127, -1), (7, 599, -1), (19, 512, -1), (11, 510, -1),
    (91, 636, -1), (31, 1024, -1), (8, 1501, -1), (3, 1826, -1), (5, 2040, -1), (7, 2734, -1), (1, 3182, -1),
    (9, 4096, -1), (3, 8192, -1), (1, 10547, -1), (22, 255, 256), (33, 313, 1000), (171, 676, 818), (12, 768, 800),
    (100, 766, 812), (64, 1000, 1004),
]  # fmt: skip
CK_OPTIONS = [
    "-prec_i bf16 -s 1 -save_rms 1",
    "-fadd 1 -prec_o fp32",
    "-fadd 2 -fquant 1 -prec_o int8 -save_unquant 1",
    "-fadd 1 -fquant 2 -prec_o fp8 -prec_i bf16 -s 1",
    "-fquant 1 -prec_o fp8 -prec_sm fp16 -prec_sy fp16",
]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "options"), sample(CK_SHAPES, CK_OPTIONS, every=4))
def test_rmsnorm2d(shape, options, capsys):
    m, n, stride = shape
    strides = [f"-{name}_stride={stride + 8 * i}" for i, name in enumerate(("x", "xr", "y", "yr")) if stride > 0]
    with launches() as ran:
        status = rmsnorm2d.main(f"-m {m} -n {n} -warmup 0 -repeat 1 {options}".split() + strides)
    assert status == 0 and ran["rms_norm_forward"] and "valid: y" in capsys.readouterr().out


def test_rmsnorm2d_writes_json_and_fails_on_a_wrong_result(tmp_path, monkeypatch):
    flags = f"-m 3 -n 40 -repeat 1 -json 1 -jsonfile {tmp_path / 'out.json'}".split()
    run = rmsnorm2d.forward_launch
    monkeypatch.setattr(rmsnorm2d, "forward_launch", lambda args, *rest: run(args._replace(eps=1e-3), *rest))
    assert rmsnorm2d.main(flags) == 1
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["schema_version"], written["valid"], written["m"]) == (1, False, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-save_unquant 1", "needs -fquant"),
        ("-fquant 2", "int8 or fp8"),
        ("-x_stride 5", "less than"),
        ("-m 0", "least 1"),
    ],
)
def test_rmsnorm2d_names_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        rmsnorm2d.main(flags.split())
    assert message in capsys.readouterr().err
