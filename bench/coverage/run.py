"""How many of transformers' architectures have all their norms and all their attention lowered.

    python -m bench.coverage results.json [--again] [--publish summary.json] [name ...]

An eager run counts the calls in a tiny copy of each. The copy then runs through the pass, with the fused ops' PyTorch
references and no Inductor, so neither a GPU nor a download is needed. A second run resumes the first.
"""

import argparse
import contextlib
import json
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.coverage import architectures, census
from bench.coverage.backend import CountingBackend
from bench.coverage.summary import summary
from vendorfuse.benchmark.errors import one_line
from vendorfuse.lowering.runtime import dispatch

SCHEMA_VERSION = 2
TOLERANCE = 0.05  # of a bf16 tensor's length, after a few layers
FLOAT32_TOLERANCE = 1e-4


class _OutOfTime(BaseException):
    """No handler of errors on the way may take it for one."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Of the CPU's time, so that a busy machine changes no outcome."""

    def stop(*_: Any) -> None:
        raise _OutOfTime

    earlier = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, 5)  # again, if a finaliser swallows it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


def measure(architecture: type, seconds: float) -> dict[str, Any]:
    """In bf16 a model may magnify one rounding. Only a wrong formula also shows in fp32."""
    try:
        with _time_limit(seconds):
            row = _measure(architecture, widened=False)
    except _OutOfTime:
        return {"outcome": "out of time"}
    if row["outcome"] == "wrong" and row["largest_change"] > TOLERANCE and not row["raised"]:
        with contextlib.suppress(_OutOfTime), _time_limit(seconds):
            wide = _measure(architecture, widened=True)
            if wide["outcome"] in ("found", "missed") and wide["lowered"] == row["lowered"]:
                outcome = "missed" if row["misses"] else "found"
                return row | {"outcome": outcome, "notes": row["misses"], "moved_in_bf16": row["notes"]}
    return row


def _measure(architecture: type, widened: bool) -> dict[str, Any]:
    try:
        copied = architectures.tiny_copy(architecture)
    except architectures.UnusableError as error:
        return {"outcome": "does not run", "notes": [str(error)]}
    if copied is None or not copied[2].calls:
        return {"outcome": "has none"}
    model, inputs, counted = copied

    if widened:
        model.float()
        inputs = {k: v.float() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in inputs.items()}

    backend = CountingBackend(FLOAT32_TOLERANCE if widened else TOLERANCE)
    torch.compiler.reset()
    try:
        with torch.no_grad(), dispatch.kernels_switched_off(), torch._dynamo.config.patch(recompile_limit=64):
            torch.compile(model, backend=backend, dynamic=False)(**inputs)
    except Exception as error:
        if not backend.faults and not backend.moved:
            return {"outcome": "does not trace", "notes": [one_line(error)]}
    misses, wrong = _misses(counted.calls, backend), backend.faults + backend.moved
    classes = {type(module) for module in model.modules()}
    return {
        "outcome": "wrong" if wrong else "missed" if misses else "found",
        "notes": wrong or misses,
        "misses": misses,
        "places": sorted(set(backend.left.values())),
        "inputs": list(inputs),
        "calls": counted.calls,
        "lowered": backend.lowered,
        "plain_sdpa": backend.plain,
        "largest_change": backend.largest_change,
        "raised": bool(backend.faults),
        "never_called": sorted(cls.__name__ for cls in classes - counted.entered if census.kind_of_module(cls)),
    }


def _misses(calls: Counter[str], backend: CountingBackend) -> list[str]:
    misses = set(backend.left)
    short = calls - backend.lowered - Counter(attention=backend.plain)
    for kind in short.keys() - {kind for kind, _ in misses}:
        misses.add((kind, backend.reasons.get(kind, "Dynamo breaks the graph in it, or leaves it to eager")))
    return [f"{kind}: {reason}" for kind, reason in sorted(misses)]


def _measured(family: str, rows: dict[str, Any], again: bool, seconds: float) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        found = architectures.of_family(family)
    except ImportError as error:
        yield family, {"outcome": "does not run", "notes": [one_line(error)]}
        return
    for architecture in found:
        name = architecture.__name__
        if name not in rows or (again and rows[name]["outcome"] not in ("found", "has none")):
            yield name, measure(architecture, seconds)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.coverage",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, help="a JSON file, written after each architecture")
    parser.add_argument("names", nargs="*", help="folders of transformers.models, such as llama; all by default")
    parser.add_argument("--again", action="store_true", help="repeat those that were not fully found")
    parser.add_argument("--seconds", type=float, default=30, help="of the CPU's time for each architecture")
    parser.add_argument("--publish", type=Path, help="where to write the counts and the misses of a whole run")
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.names).difference(architectures.families()):
        parser.error(f"transformers has no {', '.join(sorted(unknown))}")
    if args.publish and args.names:
        parser.error("--publish is for a whole run, so it takes no names")

    header = {"schema_version": SCHEMA_VERSION, "torch": torch.__version__, "transformers": transformers.__version__}
    earlier = json.loads(args.results.read_text()) if args.results.exists() else header
    if any(earlier.get(key) != value for key, value in header.items()):
        parser.error(f"{args.results} is from other versions than {header}")
    rows = earlier.get("architectures", {})
    for family in args.names or architectures.families():
        for name, row in _measured(family, rows, args.again, args.seconds):
            rows[name] = {"family": family, **row}
            print(f"{name}: {row['outcome']}", *row.get("notes", ()), sep=". ", flush=True)
            draft = args.results.with_suffix(".tmp")
            draft.write_text(json.dumps(header | {"architectures": rows}))
            draft.replace(args.results)
    published = header | summary(rows)
    print(*(f"{count:5} {label}" for label, count in published["counts"].items()), sep="\n")
    if args.publish:
        args.publish.write_text(json.dumps(published, indent=1) + "\n")
    return any(row["outcome"] == "wrong" for row in rows.values())
