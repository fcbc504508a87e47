"""How many of transformers' architectures have every RMSNorm and QuickGELU found.

    python -m bench.coverage results.json [--again] [name ...]

Hooks count the calls of those modules in a tiny copy of each. The copy then runs through the pass, with the fused ops'
PyTorch definitions and no Inductor, so neither a GPU nor a download is needed. A second run resumes the first.
"""

import argparse
import copy
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.fx import GraphModule, Interpreter, Node

from bench.coverage import architectures
from vendorfuse.benchmark.errors import one_line
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.lowering.runtime import availability, dispatch

SCHEMA_VERSION = 1
TOLERANCE = 0.05  # of a bf16 tensor's length, after a few layers
FLOAT32_TOLERANCE = 1e-4
_ANCHORS = {"rms_norm": ("mean", "sum", "norm", "rms_norm"), "quick_gelu": ("sigmoid",)}


class _Values(Interpreter):
    """Keeps each float tensor that a graph computes, as it was then."""

    def of(self, inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
        self.kept: dict[str, torch.Tensor] = {}
        with torch.random.fork_rng([]), torch.set_grad_enabled(torch.is_grad_enabled()):
            self.run(*(value.clone() if torch.is_tensor(value) else value for value in inputs))
        return self.kept

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if torch.is_tensor(value) and value.is_floating_point():
            self.kept[node.name] = value.double().nan_to_num(0, 0, 0)
        return value


class CountingBackend:
    """A backend that counts a graph's sites each time it runs, as after a graph break one graph serves many modules."""

    def __init__(self, tolerance: float = TOLERANCE) -> None:
        self.tolerance = tolerance
        self.found: Counter[str] = Counter()
        self.left: set[str] = set()  # modules whose arithmetic is still there: a norm elsewhere must not make up for it
        self.wrong: list[str] = []  # values that the rewrite changed
        self.notes: set[str] = set()

    def __call__(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        original = GraphModule(gm, copy.deepcopy(gm.graph))
        with mock.patch.object(availability, "why_not_runnable", return_value=None):  # no kernel will be launched
            report = fuse(gm, Options(target="sm90", force=True))
        patterns = [pattern for site in report.sites if site.kernel for pattern in site.patterns]
        self.notes.update(report.fallbacks, (each.reason for each in report.sites + report.near_misses if each.reason))
        self.left.update(_still_computed(gm))

        def run(*args: Any) -> Any:
            self.found.update(patterns)
            if patterns:
                before, after = _Values(original).of(args), _Values(gm).of(args)
                shared = (name for name in before if name in after)
                self.wrong += [n for n in shared if (after[n] - before[n]).norm() > self.tolerance * before[n].norm()]
            return gm.forward(*args)

        return run


def _still_computed(gm: GraphModule) -> Iterator[str]:
    """The modules whose reduction or sigmoid the result needs. An in-place op may keep a dead one in the graph."""
    needed = set()
    for node in reversed(gm.graph.nodes):
        if node.op == "output" or needed.intersection(node.users):
            needed.add(node)
            name = getattr(node.target, "__name__", node.target)
            for _, module in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
                if name in _ANCHORS.get(architectures.pattern_of(module), ()) and node.meta["example_value"].numel():
                    yield module.__name__


def measure(architecture: type) -> dict[str, Any]:
    """In bf16 one rounding can change a choice of experts. Only a wrong formula also shows in fp32."""
    row = _measure(architecture, widened=False)
    return _measure(architecture, widened=True) | {"moved_in_bf16": row["wrong"]} if row.get("wrong") else row


def _measure(architecture: type, widened: bool) -> dict[str, Any]:
    try:
        copied = architectures.tiny_copy(architecture)
    except architectures.UnusableError as error:
        return {"outcome": "does not run", "notes": [str(error)]}
    if copied is None:
        return {"outcome": "has none"}
    model, inputs, by_class = copied
    calls = Counter(map(architectures.pattern_of, by_class.elements()))

    if widened:
        model.float()
        inputs = {k: v.float() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in inputs.items()}

    backend = CountingBackend(FLOAT32_TOLERANCE if widened else TOLERANCE)
    torch.compiler.reset()
    try:
        with torch.no_grad(), dispatch.kernels_switched_off(), torch._dynamo.config.patch(recompile_limit=64):
            torch.compile(model, backend=backend, dynamic=False)(**inputs)
    except Exception as error:
        is_ours = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
        return {"outcome": "wrong" if is_ours else "does not trace", "notes": [one_line(error)]}
    found = {pattern: backend.found[pattern] for pattern in calls}
    is_complete = not backend.left and all(found[pattern] >= count for pattern, count in calls.items())
    return {
        "outcome": "wrong" if backend.wrong else "found" if is_complete else "missed",
        "calls": calls,
        "found": found,
        "left": sorted(backend.left),
        "wrong": backend.wrong,
        "notes": sorted(backend.notes),
        "never_called": [cls.__name__ for cls, count in by_class.items() if not count],
    }


def summary(rows: dict[str, dict[str, Any]]) -> str:
    counts = Counter(row["outcome"] for row in rows.values())
    lines = [f"{name}: {row}" for name, row in rows.items() if row["outcome"] in ("missed", "wrong")]
    traced = counts["found"] + counts["missed"] + counts["wrong"]
    return "\n".join([*lines, f"{counts['found']} of {traced} that trace are fully found: {dict(counts)}"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.coverage",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, help="a JSON file, written after each architecture")
    parser.add_argument("names", nargs="*", help="folders of transformers.models, such as llama; all by default")
    parser.add_argument("--again", action="store_true", help="repeat those that were not fully found")
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.names).difference(architectures.families()):
        parser.error(f"transformers has no {', '.join(sorted(unknown))}")

    header = {"schema_version": SCHEMA_VERSION, "torch": torch.__version__, "transformers": transformers.__version__}
    earlier = json.loads(args.results.read_text()) if args.results.exists() else header
    if any(earlier.get(key) != value for key, value in header.items()):
        parser.error(f"{args.results} is from other versions than {header}")
    rows = earlier.get("architectures", {})
    for family in args.names or architectures.families():
        for architecture in architectures.of_family(family):
            name = architecture.__name__
            if name not in rows or (args.again and rows[name]["outcome"] not in ("found", "has none")):
                rows[name] = {"family": family, **measure(architecture)}
                print(f"{name}: {rows[name]['outcome']}", flush=True)
                draft = args.results.with_suffix(".tmp")
                counts = Counter(row["outcome"] for row in rows.values())
                draft.write_text(json.dumps(header | {"counts": counts, "architectures": rows}, indent=1))
                draft.replace(args.results)
    print(summary(rows))
    return any(row["outcome"] == "wrong" for row in rows.values())
