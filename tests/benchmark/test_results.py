"""The published tables and charts are what `bench.report` makes of the JSON in bench/results/."""

import json
import re
import shutil

import pytest

from bench import report
from tests.support.observe import ROOT


@pytest.fixture
def root(tmp_path, monkeypatch):
    shutil.copytree(ROOT / report.RESULTS, tmp_path / report.RESULTS)
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / report.PAGE, tmp_path / report.PAGE)
    monkeypatch.setattr(report, "ROOT", tmp_path)
    return tmp_path


def test_the_committed_tables_and_charts_are_current(root):
    def labels(path):  # the drawing itself varies with matplotlib's version
        return re.findall(r">([^<]*(?:\dx|, )[^<]*)</text>", path.read_text(encoding="utf-8"))

    for chart in root.rglob("*.svg"):
        chart.unlink()
    report.main([])
    for page in root.rglob("*.md"):
        assert (ROOT / page.relative_to(root)).read_bytes() == page.read_bytes(), "run `python -m bench.report`"
    for name in report.MODEL_RUNS:
        chart = f"{report.RESULTS}/{name}.svg"
        assert labels(ROOT / chart) == labels(root / chart) != []


def test_a_new_loss_reaches_the_page(root):
    path = root / report.RESULTS / "models.json"
    results = json.loads(path.read_text())
    results["rows"]["qwen3-0.6b/decode/1"]["speedup"]["plain"] = 0.5
    path.write_text(json.dumps(results))
    page = report.pages(root)[root / report.PAGE]
    assert "(0.500x)" in page
    assert re.search(r"qwen3-0.6b, decode, batch 1 +\| Inductor, without CUDA graphs +\| 0.500x", page)


def test_the_tables_of_one_file_are_printed(capsys):
    report.main([str(ROOT / report.RESULTS / "operators.json")])
    assert "### rms_norm, forward" in capsys.readouterr().out


def test_a_file_without_the_keys_that_were_added_later_is_printed(root, capsys):
    path = root / report.RESULTS / "models.json"
    results = json.loads(path.read_text())
    row = results["rows"]["qwen3-0.6b/decode/1"]
    for key in ("capacity", "tokens", "mask", "attention", "experts", "quantize", "lora_rank", "group"):
        del row[key]
    path.write_text(json.dumps(results | {"rows": {"qwen3-0.6b/decode/1": row}}))
    report.main([str(path)])
    assert f"{row['speedup']['cuda_graph']:.3f}x" in capsys.readouterr().out


@pytest.mark.parametrize(("text", "cause"), [("{", "cannot read"), ("[1]", "does not hold results")])
def test_a_file_of_something_else_is_named(text, cause, tmp_path, capsys):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        report.main([str(tmp_path / "other.json")])
    assert cause in capsys.readouterr().err
