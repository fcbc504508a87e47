"""The model suite: its rows, their schedule, resuming, and the tables and the chart."""

import itertools
import json
import multiprocessing
import re
from pathlib import Path

import pytest
import torch

import vendorfuse
from bench import report
from bench.models import caches, rows, run, suite, tables, weight_traffic, workers
from bench.models.chart import chart
from tests.support.models import MODELS
from tests.support.observe import ROOT
from vendorfuse.benchmark.models import Request, load
from vendorfuse.benchmark.models.builtin import BUILT_IN
from vendorfuse.benchmark.models.workload import PHASES
from vendorfuse.benchmark.trial import Method

H100, H200 = 85e9, 150e9


@pytest.fixture(scope="module")
def jobs():
    return list(suite.jobs(BUILT_IN, suite.PHASES, Request("", dtype="bfloat16")))


@pytest.fixture
def argv(tmp_path):
    MODELS["llama"]().config.save_pretrained(tmp_path / "tiny")
    return ["--json", str(tmp_path / "results.json"), "--models", str(tmp_path / "tiny"), "--jobs", "3"]


def row(request, speedup=1.0, fault=None):
    def found(ms):
        times = {"median": ms, "min": 0.99 * ms, "max": 1.01 * ms}
        return {"time_ms": {"plain": times}, "peak_bytes": 2e9, "compile_s": 7, "error": 0.01, "fault": None}

    return vars(request) | {
        "contenders": {"inductor": found(2.0), "vendorfuse": found(2.0 / speedup) | {"fault": fault}},
        "speedup": {"plain": speedup}, "sites": {"found": 2, "lowered": 1}, "correct": not fault, "notes": [],
    }  # fmt: skip


def stand_in(monkeypatch, outcome):
    """For the workers. Returns the waves that they are given."""
    waves = []

    def precompile(jobs, method, folder, *_):
        for job, name in itertools.product(jobs, ("vendorfuse", "inductor")):
            caches.record_time(folder, job, name, 30.0)
        return ()

    def run_wave(wave, *_):
        waves.append(sorted(job.name.partition("tiny/")[2] for job in wave))
        return ((job, outcome(job, wave)) for job in wave)

    monkeypatch.setattr(workers, "run", run_wave)
    monkeypatch.setattr(workers, "precompile", precompile)
    return waves


def test_the_rows(jobs):
    batches = {name: [job.request.batch for job in jobs if job.request.model == name] for name in BUILT_IN}
    assert batches["qwen3-0.6b"] == batches["t5-base"] == [8, 1, 8, 4]
    assert (batches["clip-vit-b-32"], batches["clip-vit-l-14"]) == ([256, 256], [64, 64])
    assert [job.name for job in jobs if job.measuring_bytes > H100] == ["llama-3.1-8b/train/1"]
    assert all(job.measuring_bytes < H200 for job in jobs)


def test_the_mixture_of_experts_is_cut_to_fit_and_its_title_says_so(jobs):
    cut = {job.name: job.request for job in jobs if job.request.layers}
    assert set(cut) == {f"qwen3-30b-a3b/{name}" for name in ("prefill/8", "decode/1", "decode/8", "train/4")}
    assert tables.title(row(cut["qwen3-30b-a3b/decode/1"])) == "qwen3-30b-a3b, decode, batch 1, 4 layers"


@pytest.mark.slow
def test_the_suite_has_each_job_with_its_peers_and_fits_an_h200():
    found = list(rows.jobs(PHASES, Request("", dtype="bfloat16")))
    titles = {tables.title(row(job.request)) for job in found}
    assert len(titles) == len({job.name for job in found}) == sum(map(len, rows.GROUPS.values()))
    assert {job.request.batch for job in found if job.request.phase == "decode"} == {1, 8, 32}
    assert all(sum(peer in job.also for job in found) >= 2 for peer in ("coordinate-descent", "liger"))
    assert all(job.measuring_bytes < H200 for job in found)
    assert [job.request.model for job in found if job.request.layers] == ["qwen3-30b-a3b"]


@pytest.mark.parametrize("memory", [H100, H200])
def test_waves_hold_every_row_within_the_cores_and_the_memory(jobs, memory):
    jobs = [job for job in jobs if job.measuring_bytes <= memory]
    waves = suite.waves(jobs, 15, memory)
    assert sorted(job.name for wave in waves for job in wave) == sorted(job.name for job in jobs) and len(waves) <= 4
    for wave in waves:
        assert len(wave) <= 15 and sum(job.compiling_bytes for job in wave) < memory
        assert all(
            job.measuring_bytes + sum(j.idle_bytes for j in wave[i + 1 :]) <= memory for i, job in enumerate(wave)
        )


def test_an_interrupted_suite_resumes_but_not_under_other_conditions(argv, monkeypatch, capsys):
    def interrupted(job, wave):
        if job is wave[2]:
            raise KeyboardInterrupt
        return row(job.request) if job is wave[0] else workers.Failure("it crashed")

    stand_in(monkeypatch, interrupted)
    with pytest.raises(SystemExit, match="130"):
        run.main(argv)
    waves = stand_in(monkeypatch, lambda job, wave: row(job.request))
    assert run.main(argv) == 0 and waves == [["decode/8", "prefill/8", "train/4"]]
    assert run.main(argv) == 0 and len(waves) == 1
    with pytest.raises(SystemExit, match="2"):
        run.main([*argv, "--layers", "1"])
    assert "measured with layers None, not 1" in capsys.readouterr().err


def test_a_row_that_runs_out_of_memory_is_tried_alone(argv, monkeypatch, capsys):
    def outcome(job, wave):
        fits = job.request.phase == "prefill" and len(wave) == 1
        return row(job.request) if fits else workers.Failure("out of memory", out_of_memory=True)

    waves = stand_in(monkeypatch, outcome)
    assert run.main([*argv, "--phases", "prefill", "train"]) == 0
    assert waves == [["prefill/8", "train/4"], ["prefill/8"], ["train/4"]]
    assert "tiny/train/4 does not fit" in capsys.readouterr().out


@pytest.mark.parametrize("outcome", [lambda job, _: row(job.request, fault="off"), lambda *_: workers.Failure("crash")])
def test_a_wrong_or_failed_row_fails_the_suite(argv, outcome, monkeypatch):
    stand_in(monkeypatch, outcome)
    assert run.main([*argv, "--phases", "prefill"]) == 1


def test_the_tables_and_the_chart_show_losses(argv, tmp_path, monkeypatch, capsys):
    speedups = {"prefill": 0.5, "decode": 4.0, "train": 9.0}
    stand_in(
        monkeypatch,
        lambda job, _: row(job.request, speedups[job.request.phase], "off" if job.request.phase == "train" else None),
    )
    run.main(argv)
    results = json.loads((tmp_path / "results.json").read_text())
    results["rows"]["another"] = row(Request("another", batch=8), 8.0)
    (tmp_path / "results.json").write_text(json.dumps(results))

    capsys.readouterr()
    report.main([str(tmp_path / "results.json")])
    text = capsys.readouterr().out
    assert f"{results['card']}, torch" in text and "2.000x (0.500x)" in text and "2.000 ±1.0%" in text
    assert re.search(r"\| 30.0 s / 30.0 s +\| 7.0 s / 7.0 s", text)
    assert "Under 0.99x" in text and "WRONG RESULT from vendorfuse" in text and "9.000x" not in text
    assert sorted(bar.get_width() + 1 for bar in chart(results).axes[0].patches) == [0.5, 4, 4, 8]
    assert results["card"] in chart(results).get_suptitle()


def test_extra_columns_go_only_to_the_rows_named(argv, monkeypatch, capsys):
    seen = {}
    stand_in(monkeypatch, lambda job, _: seen.update({job.request.batch: job.also}) or row(job.request))
    argv += ["--phases", "decode", "--also", "max-autotune", "--also-on"]
    with pytest.raises(SystemExit, match="2"):
        run.main([*argv, "*/train/*"])
    assert "names none of the rows" in capsys.readouterr().err
    assert run.main([*argv, "*/decode/1"]) == 0 and seen == {1: ("max-autotune",), 8: ()}


def test_an_extra_column_that_faults_costs_only_itself(argv, monkeypatch, capsys):
    seen = []
    stand_in(monkeypatch, lambda job, _: seen.append(job.also) or row(job.request))
    failures = {"max-autotune": workers.Failure("a stray write"), "coordinate-descent": workers.Failure("full", True)}
    monkeypatch.setattr(workers, "precompile", lambda jobs, *_: ((jobs[0], *pair) for pair in failures.items()))
    assert run.main([*argv, "--phases", "prefill", *(f"--also={name}" for name in failures)]) == 0
    assert seen == [("coordinate-descent",)] and "max-autotune is left out: a stray write" in capsys.readouterr().out


def test_only_the_rows_named_run(argv, monkeypatch, capsys):
    seen = []
    stand_in(monkeypatch, lambda job, _: seen.append(job.request.batch) or row(job.request))
    with pytest.raises(SystemExit, match="2"):
        run.main([*argv, "--rows", "*/finetune/*"])
    assert "--rows names none of the rows" in capsys.readouterr().err
    assert run.main([*argv, "--phases", "decode", "--rows", "*/8"]) == 0 and seen == [8]


def test_compiles_keep_within_the_cores_and_the_memory(jobs, tmp_path, monkeypatch):
    running, loads = [], []

    class Worker:
        def __init__(self, stack, job, *_, only):
            self.pipe, self.bytes = self, job.building_bytes
            running.append(self)
            loads.append((len(running), sum(worker.bytes for worker in running)))

        def last_answer(self):
            running.remove(self)
            return 1.0

    monkeypatch.setattr(workers, "_Worker", Worker)
    monkeypatch.setattr("multiprocessing.connection.wait", lambda pipes: pipes)
    assert not list(workers.precompile(jobs, Method(), tmp_path, 15, H200)) and len(loads) == 2 * len(jobs)
    assert all(caches.cold_time(tmp_path, job, name) == 1 for job in jobs for name in ("vendorfuse", "inductor"))
    assert max(count for count, _ in loads) == 15 and 0.8 * H200 < max(used for _, used in loads) < H200


@pytest.mark.parametrize("keeps_file", [True, False])
def test_compiles_outlast_an_interruption_but_not_their_file(keeps_file, argv, monkeypatch):
    started = []

    class Worker:
        def __init__(self, stack, job, method, folder, only):
            self.pipe = self
            started.append(only)
            (caches.folder_of(folder, job) / only).mkdir(parents=True, exist_ok=True)

        def last_answer(self):
            if len(started) == 2:
                raise KeyboardInterrupt
            return float(len(started))

    monkeypatch.setattr(workers, "_Worker", Worker)
    monkeypatch.setattr("multiprocessing.connection.wait", lambda pipes: pipes)
    monkeypatch.setattr(workers, "run", lambda wave, *_: ((job, row(job.request)) for job in wave))
    argv, path = [*argv, "--phases", "prefill", "--jobs", "1"], Path(argv[1])
    with pytest.raises(SystemExit, match="130"):
        run.main(argv)
    if not keeps_file:
        path.unlink()
    assert run.main(argv) == 0 and not Path(f"{path}.caches").exists()
    (found,) = json.loads(path.read_text())["rows"].values()
    times = {name: (own["compile_s"], own["warm_compile_s"]) for name, own in found["contenders"].items()}
    resumed, anew = {"vendorfuse": (1, 7), "inductor": (None, 7)}, {"vendorfuse": (3, 7), "inductor": (4, 7)}
    assert times == (resumed if keeps_file else anew)


def test_a_row_is_set_against_the_best_of_inductors_modes_and_against_liger():
    found = row(Request("m", batch=8), 2.0)
    assert not tables._baselines([found], ["plain"])
    for name, speedup in {"max-autotune": 0.8, "coordinate-descent": 1.6, "liger+inductor": 2.5}.items():
        found["contenders"][name] = row(Request("m"), speedup)["contenders"]["vendorfuse"] | {"compile_s": 50}
    table = tables._baselines([found], ["plain", "cuda_graph"])
    assert re.search(r"\| 1.250x / - +\| 0.800x / - +\| 7 s / 50 s", table)


def test_a_decode_step_is_set_against_the_weights_that_it_reads(argv):
    workload = load(Request(argv[3], "decode", dtype="float32"), torch.device("cpu"))
    matrices = [weight for name, weight in workload.model.named_parameters() if "proj.w" in name or "lm_head" in name]
    assert weight_traffic.read_bytes(workload) == sum(weight.nbytes for weight in matrices)

    found = row(Request("m", "decode", batch=8), 2.0) | {"read_weight_bytes": 3e9, "ceiling_bytes_per_s": 4e12}
    for times in (found["speedup"], *(own["time_ms"] for own in found["contenders"].values())):
        times["cuda_graph"] = times["plain"]
    assert re.search(r"\| 8000 / 4000 +\| 75% / 38%", tables._decoding([found]))


@pytest.mark.parametrize("flag", ["--extended", "--corners"])
def test_the_extended_rows(flag, argv, monkeypatch, capsys):
    waves = stand_in(monkeypatch, lambda job, _: row(job.request) | {"also": job.also})
    monkeypatch.setattr(run, "check_installed", lambda extras: None)
    assert run.main([*argv, flag, "--jobs", "99"]) == 0 and len(waves) == 1
    results = json.loads(Path(argv[1]).read_text())
    rows = {name.rpartition("tiny/")[2]: found for name, found in results["rows"].items()}
    assert results["layers"] == 4 and len(rows) == len({tables.title(found) for found in rows.values()}) == 17
    assert rows["train/1/2048"]["seq"] == 2048 and rows["decode/1/autocast"]["autocast"]
    assert tables.title(rows["train/4/no-mask"]).endswith(", no mask")
    assert [name for name in rows if rows[name]["also"]] and all(
        bool(found["also"]) == name.endswith(("rivals", "no-mask")) for name, found in rows.items()
    )
    workload = load(Request("bench.models.extended:convnet", batch=1), torch.device("cpu"))
    assert not vendorfuse.explain(workload.model, "sm90")(*workload.args).sites


def test_a_file_of_something_else_is_left_alone(argv, tmp_path, capsys):
    (tmp_path / "results.json").write_text("[1]")
    with pytest.raises(SystemExit, match="2"):
        run.main(argv)
    assert "does not hold results" in capsys.readouterr().err and (tmp_path / "results.json").read_text() == "[1]"


@pytest.mark.parametrize("name", ["results.json.caches", "results.json.caches/notes.txt"])
def test_what_stands_in_the_place_of_the_caches_is_left_alone(name, argv, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        run.main(argv)
    assert "results.json.caches" in capsys.readouterr().err and (tmp_path / name).read_text() == "mine"


@pytest.mark.slow
def test_real_workers_compile_together_time_in_turn_and_outlive_a_failure(tmp_path, monkeypatch, capfd):
    (tmp_path / "fatal.py").write_text("import os; os.abort()")
    small = f"{ROOT}/tests/support/named_models.py:small"
    requests = [Request(f"{tmp_path}/fatal.py:f"), Request(small, dtype="float32"), Request(small, dtype="bfloat16")]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    jobs, method = [suite.Job(request, 0, 0) for request in requests], Method(seconds=0.05)
    assert not list(workers.precompile(jobs[1:2], method, str(tmp_path), 2, 1))
    capfd.readouterr()
    outcomes = workers.run(jobs, method, str(tmp_path))
    dead, *rows = (outcome for _, outcome in outcomes)
    assert dead == workers.Failure("its process ended with status -6")
    assert [(row["dtype"], row["correct"]) for row in rows] == [("float32", True), ("bfloat16", True)]
    assert caches.cold_time(tmp_path, jobs[1], "inductor") > 0
    (filled,) = tmp_path.glob("rows/*small*/inductor/fxgraph")
    assert len(list(filled.glob("*/*/*"))) == 2  # one for each dtype: the cold compile's was found again
    steps = [line.rpartition(": ")[2].split()[0] for line in capfd.readouterr().err.splitlines() if ":small/" in line]
    measuring = [step for step in steps[steps.index("running") :] if step != "capturing"]
    assert "compiling" not in measuring and measuring[: len(measuring) // 2] == measuring[len(measuring) // 2 :]
    assert not multiprocessing.active_children()
