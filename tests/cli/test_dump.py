"""`vendorfuse dump`, VENDORFUSE_DUMP, and the other places that a report reaches."""

import dataclasses
import json
import linecache
import logging
import os
import re
import shutil
import subprocess

import pytest
import torch

import vendorfuse
from tests.compiler.test_shared_folders import read_only
from tests.support import named_models
from tests.support.compare import BF16, DEVICE, rand
from tests.support.formulas import add_rms_norm, quick_gelu
from tests.support.models import MODELS
from tests.support.observe import ROOT, run_python
from vendorfuse.cli.main import main
from vendorfuse.compiler import pipeline
from vendorfuse.compiler.report import build

FILE = ROOT / "tests/support/named_models.py"
NO_ASSEMBLY = "--target", "generic"  # which spares a process of Triton's compiler

pytestmark = pytest.mark.usefixtures("unforced")


@pytest.fixture
def dump(capsys):
    def run(model, *options, code=0):
        name = f"{FILE}:{model}" if hasattr(named_models, model) else model
        assert main(["dump", name, *map(str, options)]) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *args, **kwargs: gm.forward)


def line_at(source):
    path, _, number = source.rpartition(":")
    return linecache.getline(path, int(number))


def test_the_table_groups_layers_and_gives_config_launches_and_traffic(dump):
    out = dump("stack", "--target", "sm90", "--train", "--batch", 4096, "--dtype", "bf16").out
    assert "4 found, 3 lowered" in out and "building the model" not in out
    assert re.search(r"1 +layers\.0 +rms_norm +bfloat16\[4096, 64\] +rms_norm_forward", out)
    assert re.search(r"2 +layers\.\* +add\+rms_norm", out)
    assert re.search(
        r"formulas\.py:\d+ +roundings=\w+:bfloat16 +[\d.]+ MB each.* grid=\d+ num_warps=\d+ .*BLOCK=64", out
    )
    assert "backward: rms_norm_backward" in out


def test_traffic_saved_is_eagers_bytes_less_the_kernels():
    x = torch.randn(10, 64, dtype=BF16)
    (gelu,) = vendorfuse.explain(quick_gelu, "sm90")(x).sites
    assert gelu.bytes_saved == (2 + 2 + 3 - 2) * x.nbytes
    (norm,) = vendorfuse.explain(add_rms_norm, "sm90")(x, x.clone(), x[0].clone()).sites
    add, widen, square, mean, scale, narrow, weigh, kernel = 3, 3, 4, 2, 4, 3, 2, 4
    statistics = 6 * 10 * 4  # a float for each row, written and read three times
    assert norm.bytes_saved == (add + widen + square + mean + scale + narrow + weigh - kernel) * x.nbytes + statistics


def test_the_docs_example_prints_the_docs_table(dump, tmp_path):
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", (ROOT / "docs/cli.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    out = dump(f"{tmp_path}/mine.py:build", "--batch", 4096, "--target", "sm90").out

    def without_settings(text):  # which are tuned from time to time
        return re.sub(r"grid=.*|-{2,}", "", text.partition("vendorfuse: ")[2]).split()

    assert without_settings(out) == without_settings(shown) != []


def test_json_is_all_of_stdout_and_has_reasons_near_misses_and_breaks(dump):
    out, err = dump("troubled", "--json")
    report = json.loads(out)
    assert "running the model" in err
    lowered, left = report["sites"]
    assert [launch["kernel"] for launch in lowered["launches"]] == ["quick_gelu"] and lowered["target"].startswith("sm")
    assert "`cos` before it" in left["reason"] and not left["launches"] and not left["bytes_saved"]
    assert "1.5" in report["near_misses"][0]["reason"]
    first, second = report["graph_breaks"]
    assert "print" in first["reason"] and line_at(first["source"]).endswith("# the first break\n")
    assert "Data-dependent" in second["reason"] and line_at(second["source"]).endswith("# the second break\n")

    text = dump("troubled").out
    assert text.index("Inductor would fuse") < text.index("the slope is 1.5") < text.index("Data-dependent")


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--expect", "quick_gelu=2,rms_norm=0", "--expect-lowered", "quick_gelu=1", "--expect", "2"], 0, ""),
        (["--expect", "quick_gelu=1"], 1, "expected quick_gelu=1 found, but 2 were"),
        (["--expect-lowered", "quick_gelu=2"], 1, "expected quick_gelu=2 lowered, but 1 were"),
        (["--expect", "gelu=1"], 2, "unknown pattern 'gelu'; valid patterns: vector_norm, rms_norm"),
        (["--expect", "quick_gelu"], 2, "is not PATTERN=COUNT"),
        (["--target", "sm1"], 2, "valid targets"),
        (["--out", FILE], 2, "cannot write to"),
    ],
)
def test_exit_codes(dump, options, code, message):
    assert message in dump("troubled", *options, code=code).err


def test_expect_counts_a_pattern_wherever_it_is_joined(dump):
    dump("stack", "--expect", "rms_norm=3", "--expect", "add+rms_norm=2")
    dump("gemma3-1b", "--layers", 1, "--expect", "rms_norm=7")  # some in pairs


@pytest.mark.parametrize("options", [["--dynamic", "--train"], ["--phase", "decode", "--batch", 3]])
def test_a_built_in_model_needs_no_weights(dump, options):
    out = dump("llama-3.1-8b", "--layers", 1, "--json", "--expect-lowered", "rms_norm=3", *options).out
    site = json.loads(out)["sites"][0]
    assert site["module"] == "model.layers.0.input_layernorm" and site["dtype"] == "bfloat16"
    assert site["shape"] == [3, 1, 4096] if "decode" in options else isinstance(site["shape"][0], str)
    assert any(launch["backward"] for launch in site["launches"]) == ("--train" in options)


@pytest.mark.smoke
def test_out_writes_code_graphs_and_kernels(dump, tmp_path):
    out = dump("stack", "--target", "sm90", "--layers", 2, "--json", "--out", tmp_path).out
    assert json.loads((tmp_path / "report.json").read_text()) == json.loads(out)

    def read(name):
        return (tmp_path / "graph_0" / name).read_text()

    assert "vendorfuse.rms_norm" not in read("before.py") and read("after.py").count("vendorfuse.rms_norm") == 2
    assert re.search(r"^-.*torch\.rsqrt", read("changes.diff"), re.M) and "rsqrt" not in read("after.dot")
    assert re.search(r'label="rsqrt.*add\+rms_norm", fillcolor="#', read("before.dot"))
    assert re.search(r'label="vendorfuse.rms_norm.*add\+rms_norm", fillcolor="#', read("after.dot"))
    source = read("kernels/rms_norm_forward.py")
    assert "def rms_norm_forward(" in source and "# vendorfuse.kernels.common.rows\n" in source
    usage = re.findall(r"(\d+) +0 +\d+ +(\S+\.ptx)", read("kernels/usage.txt"))
    assert len(usage) == 2 and all(int(count) and ".target sm_90" in read(f"kernels/{name}") for count, name in usage)


def test_a_dump_replaces_an_earlier_one_and_nothing_else(dump, tmp_path):
    (tmp_path / "graph_7").mkdir()
    dump("troubled", "--out", tmp_path, *NO_ASSEMBLY)
    assert (tmp_path / "graph_1/after.py").exists()
    assert "does not compile offline" in (tmp_path / "graph_0/kernels/usage.txt").read_text()
    dump("small", "--out", tmp_path, *NO_ASSEMBLY)
    assert sorted(path.name for path in tmp_path.glob("graph_*")) == ["graph_0", "graph_7"]


@pytest.mark.parametrize("name", ["index.html", "report.json", "report.txt", "graph_0/changes.diff"])
def test_a_users_file_is_never_overwritten(dump, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert f"{name} would be overwritten" in dump("small", "--out", tmp_path, code=2).err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_what_a_user_adds_to_a_dump_or_edits_in_it_stays(dump, tmp_path):
    dump("troubled", "--out", tmp_path, *NO_ASSEMBLY)
    mine = [tmp_path / name for name in ("graph_0/notes.txt", "graph_1/after.py")]
    for path in mine:
        path.write_text("mine")
    dump("small", "--out", tmp_path, *NO_ASSEMBLY)
    assert "graph_1/after.py would be" in dump("troubled", "--out", tmp_path, *NO_ASSEMBLY, code=2).err
    assert [path.read_text() for path in mine] == ["mine"] * 2


def test_paths_and_names_are_taken_as_people_type_them(dump, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(FILE, tmp_path / "mine.py")
    typed = "--out=~/dump", "--target", "METAX", "--dtype", "BF16", "--phase", "Train", "--expect", "RMS_Norm=1"
    dump("~/mine.py:small", *typed)
    (site,) = json.loads((tmp_path / "dump/report.json").read_text())["sites"]
    assert (site["target"], site["dtype"]) == ("metax", "bfloat16")


def test_a_folder_that_cannot_be_written_is_an_error_before_the_model_is_built(dump, tmp_path):
    with read_only(tmp_path):
        err = dump("stack", "--out", tmp_path, code=2).err
    assert "cannot write to" in err and "Permission denied" in err and "building the model" not in err


@pytest.mark.parametrize(("model", "title", "drawn"), [("stack", "layers.1-7", 3), ("checkpointed", "layers.1-8", 2)])
def test_like_layers_are_drawn_once(dump, model, title, drawn, tmp_path):
    dump(model, "--layers", 9, "--train", "--out", tmp_path, *NO_ASSEMBLY)
    page = (tmp_path / "index.html").read_text()
    assert f"<b>{title}</b>" in page and page.count(">vendorfuse.rms_norm ") == drawn


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_dot(dump, tmp_path):
    dump("with_markup", "--out", tmp_path, *NO_ASSEMBLY)
    for name in ("before", "after"):
        drawn = json.loads(subprocess.check_output(["dot", "-Tjson", tmp_path / f"graph_0/{name}.dot"]))
        texts = [step["text"] for node in drawn["objects"] for step in node["_ldraw_"] if step["op"] == "T"]
        assert f"{named_models.MARKUP}.py:1" in texts and named_models.MARKUP in texts


@pytest.mark.slow
def test_without_triton_a_dump_has_no_launches(tmp_path):
    script = "import sys, runpy; sys.modules['triton'] = None; runpy.run_module('vendorfuse', run_name='__main__')"
    out, _ = run_python("-c", script, "dump", "tests/support/named_models.py:small", "--json", "--out", tmp_path)
    (site,) = json.loads(out)["sites"]
    assert site["kernel"] == "rms_norm_forward" and site["bytes_saved"] > 0 and not site["launches"]
    assert "vendorfuse.rms_norm" in (tmp_path / "graph_0/after.py").read_text()


# From a running program


def test_each_rank_dumps_its_own_graphs_and_breaks(tmp_path, monkeypatch, no_inductor):
    monkeypatch.setenv("VENDORFUSE_DUMP", str(tmp_path))
    monkeypatch.setenv("RANK", "3")
    model, _ = named_models.troubled()
    torch.compile(model, backend="vendorfuse", options={"vendorfuse.target": "generic"})(rand(4, 32))
    report = json.loads((tmp_path / "rank_3/report.json").read_text())
    assert len(report["sites"]) == 2 and "print" in report["graph_breaks"][0]["reason"]
    assert 'id="graph_1"' in (tmp_path / "rank_3/index.html").read_text()


def test_a_graph_that_fell_back_is_dumped_as_it_ran(tmp_path, monkeypatch, no_inductor):
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, lambda state: 1 / 0))
    options = {"vendorfuse.dump": tmp_path, "vendorfuse.strict": False}
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        torch.compile(quick_gelu, backend="vendorfuse", options=options)(rand(4, 8))
    assert not (tmp_path / "graph_0/changes.diff").read_text() and not (tmp_path / "graph_0/kernels").exists()
    assert "ZeroDivisionError" in (tmp_path / "report.txt").read_text()


def test_a_dump_that_cannot_be_written_does_not_stop_the_program(no_inductor):
    options, x = {"vendorfuse.dump": FILE, "vendorfuse.strict": False}, rand(4, 8)
    with pytest.warns(UserWarning, match="cannot write its dump"):
        torch.testing.assert_close(torch.compile(quick_gelu, backend="vendorfuse", options=options)(x), quick_gelu(x))


def test_the_report_is_logged_and_nothing_is_rehearsed_for_it(caplog, monkeypatch, no_inductor):
    monkeypatch.setattr(build, "launches_of", None)
    with caplog.at_level(logging.INFO, "vendorfuse"):
        torch.compile(quick_gelu, backend="vendorfuse")(rand(4, 8))
    (record,) = (record for record in caplog.records if record.name == "vendorfuse")
    assert "1 found, 1 lowered" in record.getMessage()


def test_a_modules_path_is_the_same_behind_transformers_decorators(no_inductor):
    model, ids = MODELS["qwen3"]().to(DEVICE), torch.ones(1, 4, dtype=torch.long, device=DEVICE)
    with vendorfuse.record() as report:
        torch.compile(model, backend="vendorfuse")(ids)
    paths = {site.module for site in report.sites}
    assert "model.layers.1.input_layernorm" in paths and paths <= set(dict(model.named_modules()))


def test_sites_stay_hashable_and_their_first_fields_suffice():
    (site,) = vendorfuse.explain(quick_gelu, "sm90")(torch.ones(4)).sites
    assert hash(site) == hash(dataclasses.replace(site))
    assert vendorfuse.Site(*dataclasses.astuple(site)[:8]).launches == ()


@pytest.mark.slow
def test_a_cache_hit_reaches_the_dump_and_torch_trace(tmp_path):
    script = f"""
import torch
from torch._dynamo.utils import counters
x = torch.ones(4, 8, device="{DEVICE}")
torch.compile(lambda x: x * torch.sigmoid(1.702 * x), backend="vendorfuse")(x)
print(counters["aot_autograd"]["autograd_cache_hit"])
"""
    env = {"TRITON_INTERPRET": "1", "VENDORFUSE_TARGET": "sm90"} if DEVICE == "cpu" else {}
    env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")
    assert run_python("-c", script, **env)[0] == "0\n"
    assert (
        run_python("-c", script, **env, VENDORFUSE_DUMP=str(tmp_path), TORCH_TRACE=str(tmp_path / "trace"))[0] == "1\n"
    )
    assert "vendorfuse.quick_gelu" in (tmp_path / "graph_0/after.py").read_text()
    assert list(tmp_path.glob("graph_0/kernels/quick_gelu_*.ptx"))
    (log,) = (tmp_path / "trace").glob("*.log")
    payload = re.search(r'"name": "vendorfuse_report".*\n\t(.*)', log.read_text())[1]
    assert json.loads(payload) == json.loads((tmp_path / "report.json").read_text())


@pytest.mark.slow
def test_a_hub_id_downloads_no_weights(tmp_path):
    argv = "-m", "vendorfuse", "dump", "HuggingFaceTB/SmolLM2-135M-Instruct", "--layers", 2, "--expect", "rms_norm=5"
    run_python(*argv, HF_HUB_CACHE=str(tmp_path))
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


# In a browser


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    page, problems, requests = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield lambda folder: (page.goto((folder / "index.html").as_uri()), page)[1]
    assert not problems and len(requests) == 1


@pytest.mark.slow
def test_an_8b_model_dumps_in_a_minute_and_2_gb_and_its_page_is_readable(visit, tmp_path):
    script = """
import resource, sys
from vendorfuse.cli.main import main
assert main(sys.argv[1:]) == 0
both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
print(sum(usage.ru_utime + usage.ru_stime for usage in both), sum(usage.ru_maxrss for usage in both))
"""
    argv = "dump", "llama-3.1-8b", "--target", "sm90", "--expect-lowered", "rms_norm=65", "--out", tmp_path
    seconds, kib = map(float, run_python("-c", script, *argv)[0].splitlines()[-1].split())
    assert seconds < 60 and (kib * 1024 < 2e9 or DEVICE == "cuda")  # a GPU's libraries take memory of their own

    page = visit(tmp_path)
    assert page.locator("details").count() <= 6 and os.path.getsize(tmp_path / "index.html") < 500e3
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.evaluate("document.documentElement.scrollHeight") < 6 * 800
    layer = page.locator("details[open]")
    assert "model.layers.1-31" in layer.locator("summary").inner_text()

    def box(side, op):
        return layer.locator(f"svg.{side} .call", has=page.locator("text", has_text=op)).first

    fills = [
        box(*where).locator("rect").get_attribute("fill")
        for where in (("before", "rsqrt"), ("after", "vendorfuse.rms"))
    ]
    assert fills[0] == fills[1] != box("after", "linear").locator("rect").get_attribute("fill")
    overlaps = """calls => calls.filter(call => {
        const [box, op, result] = [...call.querySelectorAll("rect, text")].map(part => part.getBoundingClientRect());
        return box.height < 16 || op.right > (result.width ? result.left : box.right);
    }).length"""
    assert layer.locator(".call").evaluate_all(overlaps) == 0
    box("before", "rsqrt").locator("rect").hover(position={"x": 150, "y": 8})
    assert layer.locator(".edge.lit").count() == 2

    first = page.locator("details", has_text="model.layers.0").first
    assert not first.locator("svg.after").is_visible()
    first.locator("summary").click()
    assert first.locator("svg.after").is_visible()


@pytest.mark.slow
def test_names_stay_text_in_the_page(dump, visit, tmp_path):
    dump("with_markup", "--out", tmp_path, *NO_ASSEMBLY)
    page = visit(tmp_path)
    assert page.locator("img").count() == 0 and page.title().startswith("vendorfuse")
    assert f"{named_models.MARKUP}\n{named_models.MARKUP}.py:1" in page.locator("table").first.inner_text()
    assert named_models.MARKUP in page.locator("svg.after title").first.text_content()
