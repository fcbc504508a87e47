"""A backend that runs the pass, notes what it left, and compares the graph's values before and after."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule, Interpreter, Node

from bench.coverage import census
from vendorfuse.benchmark.errors import one_line
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.report import build
from vendorfuse.compiler.report.model import Report
from vendorfuse.lowering.runtime import availability

_KINDS = dict.fromkeys(("rms_norm", "layer_norm", "normalize", "vector_norm"), "norm")
_KINDS |= {"attention": "attention", "quick_gelu": "quick_gelu"}


class CountingBackend:
    """It counts a graph's sites each time it runs, as after a graph break one graph serves many modules."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.lowered: Counter[str] = Counter()
        self.plain = 0  # calls of SDPA without a mask, which are already what the pass would make of them
        self.left: dict[tuple[str, str], str] = {}  # by kind and reason, a place. A site elsewhere must not make up
        self.reasons: dict[str, str] = {}  # by kind, for a miss that no node shows
        self.faults: list[str] = []  # errors of the pass or of its graphs
        self.moved: list[str] = []  # the first value of each graph that the rewrite changed
        self.largest_change = 0.0

    def __call__(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        original = GraphModule(gm, copy.deepcopy(gm.graph))
        try:
            with mock.patch.object(availability, "why_not_runnable", return_value=None):  # no kernel will be launched
                report = fuse(gm, Options(target="sm90", force=True))
        except Exception as error:
            self.faults.append(f"the pass raised {one_line(error)}")
            return original.forward
        patterns = [pattern for site in report.sites if site.kernel for pattern in site.patterns]
        plain = self._note_what_is_left(gm, report)

        def run(*args: Any) -> Any:
            self.lowered.update(_KINDS[pattern] for pattern in patterns if pattern in _KINDS)
            self.plain += plain
            if patterns:
                self._compare(original, gm, args)
            return original.forward(*args)  # so that each graph is judged on the right inputs

        return run

    def _note_what_is_left(self, gm: GraphModule, report: Report) -> int:
        """Returns the number of plain calls of SDPA."""
        declined = [(pattern, site) for site in report.sites if site.reason for pattern in site.patterns]
        declined += [(miss.pattern, miss) for miss in report.near_misses]
        reasons = {(_KINDS[name], each.module): each.reason for name, each in declined if name in _KINDS}
        self.reasons |= {kind: reason for (kind, _), reason in reasons.items()}
        plain = 0
        for node, function, kind in _still_computed(gm):
            reason = reasons.get((kind, build.module(node))) or next(iter(report.fallbacks), None)
            if function == census.SDPA and not reason and not _has_mask(node):
                plain += 1
                continue
            if function == census.MULTI_HEAD:
                reason = "it is inside nn.MultiheadAttention, which Dynamo records as one call"
            self.left[kind, reason or "no pattern recognises it"] = build.source(node).rpartition("/")[2]
        return plain

    def _compare(self, original: GraphModule, gm: GraphModule, args: Sequence[Any]) -> None:
        choices: dict[str, torch.Tensor] = {}
        before = _Values(original).of(args, choices)
        try:
            after = _Values(gm).of(args, choices)
        except Exception as error:
            self.faults.append(f"the rewritten graph raised {one_line(error)}")
            return
        changes = {name: _change(value, after[name]) for name, value in before.items() if name in after}
        self.largest_change = max([self.largest_change, *changes.values()])
        self.moved += [f"`{name}` moved by {by:.2g}" for name, by in changes.items() if by > self.tolerance][:1]


class _Values(Interpreter):
    """Keeps each float tensor that a graph computes, as it was then, and its inputs and outputs at the end."""

    def of(self, inputs: Sequence[Any], choices: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Each `topk` repeats its earlier choice, since one rounding can decide a tie."""
        self.choices = choices
        self.kept: dict[str, torch.Tensor] = {}
        inputs = [value.clone() if torch.is_tensor(value) else value for value in inputs]
        with torch.random.fork_rng([]), torch.set_grad_enabled(torch.is_grad_enabled()):
            outputs = self.run(*inputs)
        # By position, since a node that was replaced has another name.
        for name, values in (("output", outputs), ("input", inputs)):
            self.kept |= {f"{name} {i}": value for i, value in enumerate(values) if _is_float(value)}
        return self.kept

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.target in (torch.topk, "topk"):
            (scores, *args), kwargs = self.fetch_args_kwargs_from_env(node)
            chosen = self.choices.setdefault(node.name, value.indices).clone()
            dim = args[1] if len(args) > 1 else kwargs.get("dim", -1)
            value = torch.return_types.topk((scores.gather(dim, chosen), chosen))
        if _is_float(value) and node.op != "placeholder":
            self.kept[node.name] = value.clone()
        return value


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _change(before: torch.Tensor, after: torch.Tensor) -> float:
    """Relative to the tensor's length, without the huge numbers of a mask, which would hide any other."""
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        return float("inf")
    if torch.equal(before, after):
        return 0.0
    old, new = (value.where(value.abs() < 1e9, 0) for value in (before.double(), after.double()))
    return float((new - old).norm() / old.norm().clamp(min=1e-30))


def _still_computed(gm: GraphModule) -> Iterator[tuple[Node, str, str]]:
    """The calls that the result needs, with their names and kinds. An in-place op may keep a dead one in the graph."""
    needed = set()
    for node in reversed(gm.graph.nodes):
        if node.op == "output" or needed.intersection(node.users):
            needed.add(node)
            function = getattr(node.target, "__name__", node.target)
            modules = [module for _, module in node.meta.get("nn_module_stack", {}).values()]
            kind = census.kind_of_call(function, modules[-1] if modules else None)
            value = node.meta.get("example_value")
            if kind and node.op in ("call_function", "call_method") and (not torch.is_tensor(value) or value.numel()):
                yield node, function, kind


def _has_mask(sdpa: Node) -> bool:
    return any(mask is not None for mask in (*sdpa.args[3:4], sdpa.kwargs.get("attn_mask")))
