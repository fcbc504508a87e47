"""Time decode steps of 4 layers against Inductor's, at widths and row counts that the suite lacks.

A case is MODEL[,BATCH[,SETTING]]. A model is one of configs.py, a function of blocks.py, or a built-in one.
A setting is a target's name, or `coordinate-descent` for that tuning on both sides.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import queue
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config

from bench import gpu_lock
from bench.decode import blocks, configs, tables
from bench.models import weight_traffic
from vendorfuse.benchmark.models import Request
from vendorfuse.benchmark.trial import Method, Trial, default_device, environment

LAYERS = 4
CONFIGS = configs.TUNED | configs.HELD_OUT
CASES = [
    *CONFIGS,
    *(f"{name},{batch}" for name in ("qwen_0_5b", "llama_1b", "qwen_4b", "llama_8b") for batch in (32, 64)),
    "llama-3.2-1b,1,sm80",
    *(f"{name},1,coordinate-descent" for name in ("llama-3.2-1b", "gpt2-large", "qwen3-4b", "phi4")),
]


def _model(name: str, folder: str) -> str:
    if name in CONFIGS:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        return folder
    return f"{blocks.__name__}:{name}" if hasattr(blocks, name) else name


def _read_bytes(model: Any) -> dict[str, int]:
    """Of the matrices that a step reads."""
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    head_bytes = model.lm_head.weight.nbytes if hasattr(model, "lm_head") else 0
    return {"block_bytes": sum(w.nbytes for w in layers.parameters() if w.dim() == 2), "head_bytes": head_bytes}


def _row(case: str, seconds: float, lock: Any, all_compiled: Any) -> dict[str, Any]:
    name, batch, setting = [*case.split(","), "", ""][:3]
    if setting == "coordinate-descent":
        inductor_config.coordinate_descent_tuning = True
    elif setting:
        os.environ["VENDORFUSE_TARGET"] = setting
    device = default_device()
    try:
        waits = gpu_lock.lock_autotuning(lock)
        with tempfile.TemporaryDirectory() as folder:
            request = Request(_model(name, folder), "decode", batch=int(batch or 1), layers=LAYERS)
            trial = Trial(request, Method(seconds=seconds), device, lambda _: None)
        trial.compile()
    finally:
        all_compiled.wait()
    with lock:
        row = environment(device) | trial.measure() | weight_traffic.measure(trial.workload, request, device)
    own = {"model": name, "setting": setting, "compile_waits_s": sum(waits)}
    return row | own | _read_bytes(trial.workload.model)


def _work(case: str, seconds: float, lock: Any, all_compiled: Any, rows: Any) -> None:
    try:
        rows.put(_row(case, seconds, lock, all_compiled))
    except Exception:
        print(f"{case} failed: {traceback.format_exc()}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.decode", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=CASES, help="default: both halves of configs.py, and some of each other kind"
    )
    parser.add_argument("--json", type=Path, help="where to save the rows")
    parser.add_argument("--jobs", type=int, default=8, help="cases that compile at once. They are timed one by one")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender in each round")
    args = parser.parse_args(argv)
    if not torch.cuda.device_count():
        parser.exit(2, f"{parser.prog}: error: it needs a GPU\n")
    context = multiprocessing.get_context("spawn")
    rows: list[dict[str, Any]] = []
    with context.Manager() as manager:
        for start in range(0, len(args.cases), args.jobs):
            cases, done = args.cases[start : start + args.jobs], manager.Queue()
            shared = args.seconds, manager.RLock(), manager.Barrier(len(cases)), done
            processes = [context.Process(target=_work, args=(case, *shared)) for case in cases]
            for process in processes:
                process.start()
            while any(process.is_alive() for process in processes) or not done.empty():
                with contextlib.suppress(queue.Empty):
                    rows.append(done.get(timeout=0.2))
                    if args.json:
                        args.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print(tables.render(rows))
    parser.exit(int(len(rows) < len(args.cases) or not all(row["correct"] for row in rows)))
