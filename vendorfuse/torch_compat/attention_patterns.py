"""Inductor's patterns for written-out attention, applied ahead of its own pass and only where a review allows.

Inductor has no switch for them. So every softmax that is left goes by another name while its pass runs.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from vendorfuse.torch_compat.tensors import real_tensors

_aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class InductorMatch:
    """Nodes that have the form of a pattern. Inductor compares few of their dims, sizes, scalars or dtypes."""

    outputs: list[Node | None]  # the result, in some patterns the key and the value, then any gradients
    inputs: dict[str, Any]  # the replacement's arguments, in its order; among them are query, key and value
    replacement: Callable[..., Any]
    has_backward: bool


AttentionReview = Callable[[InductorMatch], Callable[..., Any] | None]  # the replacement to use, or None for none


def reviewing_attention(options: dict[str, Any], review: AttentionReview, version: str) -> dict[str, Any]:
    """Inductor's options, with two passes between the user's own. `version` keeps their graphs apart in the caches."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    CustomGraphPass.register(_Passes)
    options = {name.replace("-", "_"): value for name, value in options.items()}

    def theirs(hook: str) -> tuple[Any, ...]:
        given = options.get(hook, getattr(config, hook)) or ()
        return tuple(given) if isinstance(given, list | tuple) else (given,)

    return options | {
        "joint_custom_pre_pass": _Passes((*theirs("joint_custom_pre_pass"), _Fuse(review, version))),
        "joint_custom_post_pass": _Passes((_Reveal(), *theirs("joint_custom_post_pass"))),
    }


def evaluate_constant(node: Node) -> torch.Tensor | None:
    """The node's real value, if it depends on no input and on nothing random."""

    @functools.cache
    def is_constant(node: Node) -> bool:
        is_aten = getattr(node.target, "namespace", None) in ("aten", "prims")
        is_fixed = is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
        return is_fixed and all(map(is_constant, node.all_input_nodes))

    def evaluate(node: Any) -> Any:
        if node not in values:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), evaluate)
            values[node] = node.target(*args, **kwargs)
        return values[node]

    values: dict[Node, Any] = {}
    if not is_constant(node) or node.meta["val"].is_meta:
        return None
    with real_tensors():
        return evaluate(node)


@dataclasses.dataclass(frozen=True)
class _Passes:
    passes: tuple[Any, ...]

    def __call__(self, graph: Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> Any:
        """None, which switches the caches off, if a pass of the user's has none."""
        each = tuple(run.uuid() if hasattr(run, "uuid") else None for run in self.passes)
        return each if all(each) else None


@dataclasses.dataclass(frozen=True)
class _Fuse:
    review: AttentionReview
    version: str

    def __call__(self, graph: Graph) -> None:
        from torch._inductor import config

        softmaxes = _softmaxes(graph, _aten.div.Tensor)
        if config.pattern_matcher and softmaxes and graph.find_nodes(op="call_function", target=_aten.bmm.default):
            device = softmaxes[0].meta["val"].device
            _normalise(graph)
            _patterns(self.review, device).apply(graph)
            for node in _softmaxes(graph, _aten.div.Tensor):
                _rename(node, _aten.div.Tensor_mode, rounding_mode=None)

    def uuid(self) -> str:
        return f"vendorfuse attention {self.version}"


@dataclasses.dataclass(frozen=True)
class _Reveal:
    def __call__(self, graph: Graph) -> None:
        for node in _softmaxes(graph, _aten.div.Tensor_mode):
            if node.kwargs["rounding_mode"] is None:
                _rename(node, _aten.div.Tensor)

    def uuid(self) -> str:
        return "vendorfuse attention"


def _softmaxes(graph: Graph, division: Any) -> list[Node]:
    """The last node of each."""
    found = graph.find_nodes(op="call_function", target=division)
    return [node for node in found if getattr(node.args[0], "target", None) is _aten.exp.default]


def _rename(node: Node, target: Any, **kwargs: Any) -> None:
    """With a new node, as a graph indexes its nodes by their targets."""
    with node.graph.inserting_before(node):
        renamed = node.graph.call_function(target, node.args, kwargs)
    node.replace_all_uses_with(renamed, propagate_meta=True)
    node.graph.erase_node(node)


def _normalise(graph: Graph) -> None:
    """What Inductor does between the hook and its patterns."""
    from torch._inductor import config
    from torch._inductor.fx_passes import joint_graph, post_grad

    post_grad.remove_noop_ops(graph)
    if config.joint_graph_constant_folding:
        joint_graph.constant_fold_uniform_value(graph.owning_module)
    if hasattr(joint_graph, "early_patterns"):
        joint_graph.early_patterns.apply(graph)


class _Patterns:
    """Torch's compile lock must be held."""

    def __init__(self, review: AttentionReview, device: torch.device) -> None:
        from torch._inductor import pattern_matcher
        from torch._inductor.fx_passes import fuse_attention, joint_graph
        from torch._subclasses import FakeTensorMode

        self._review = review
        self._matcher = pattern_matcher.PatternMatcherPass()
        self._replacement: Any = None
        # Older releases drop needless views in the same pass, and their patterns count on it.
        for op in (_aten.view.default, _aten.permute.default):
            entries = joint_graph.patterns.patterns.get(("call_function", op), ())
            if tidying := [entry for entry in entries if isinstance(entry, pattern_matcher.GraphPatternEntry)]:
                self._matcher["call_function", op].extend(tidying)
        listed: Any = fuse_attention._get_sfdp_patterns
        with torch._guards.tracing(None), torch.inference_mode(False), real_tensors(), FakeTensorMode():
            for name, entry in listed(device) if inspect.signature(listed).parameters else listed():
                check = functools.partial(self._check, entry, entry["trace_fn"] is pattern_matcher.joint_fwd_bwd)
                ours = {"extra_check": check, "replace_fn": self._replacer(entry), "pass_dicts": self._matcher}
                pattern_matcher.gen_register_replacement(name, **entry | ours)

    def apply(self, graph: Graph) -> None:
        from torch._inductor.pattern_matcher import stable_topological_sort

        try:
            if self._matcher.apply(graph):
                stable_topological_sort(graph)
        finally:
            self._replacement = None  # it holds the graph

    def _check(self, entry: dict[str, Any], has_backward: bool, match: Any) -> bool:
        from torch._dynamo.utils import counters

        if not entry["extra_check"](match):
            return False
        inputs = {name: match.kwargs[name] for name in inspect.signature(entry["search_fn"]).parameters}
        fused = counters["inductor"]["fuse_attention"]
        self._replacement = self._review(InductorMatch(match.output_nodes(), inputs, entry["replace_fn"], has_backward))
        counters["inductor"]["fuse_attention"] = fused  # a replacement counts each call, even one that only inspects it
        return self._replacement is not None

    def _replacer(self, entry: dict[str, Any]) -> Callable[..., Any]:
        """Inductor traces it right after the check."""

        @functools.wraps(entry["replace_fn"])
        def replace(*args: Any) -> Any:
            return self._replacement(*args)

        return replace


_patterns = functools.cache(_Patterns)
