"""Inductor's patterns for written-out attention, applied ahead of its own pass and only where a review allows."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class AttentionMatch:
    """Nodes that have the form of a pattern. Inductor compares none of their dims, sizes, scalars or dtypes."""

    nodes: frozenset[Node]
    result: Node
    inputs: dict[str, Any]  # the replacement's arguments, in its order; among them are query, key and value
    replacement: Callable[..., Any]
    has_backward: bool


Review = Callable[[AttentionMatch], Callable[..., Any] | None]  # the replacement to use, or None for none


def reviewing_attention(options: dict[str, Any], review: Review, version: str) -> dict[str, Any]:
    """Inductor's options, with a pass that follows the user's own. `version` keeps its graphs apart in the caches."""
    from torch._inductor import config

    options = {name.replace("-", "_"): value for name, value in options.items()}
    theirs = options.get("joint_custom_pre_pass", config.joint_custom_pre_pass) or ()
    earlier = tuple(theirs) if isinstance(theirs, list | tuple) else (theirs,)
    return options | {"joint_custom_pre_pass": _pass_class()(earlier, review, version)}


@dataclasses.dataclass(frozen=True)
class _Pass:
    earlier: tuple[Any, ...]
    review: Review
    version: str

    def __call__(self, graph: Graph) -> None:
        from torch._inductor import config

        for run in self.earlier:
            run(graph)
        needed = (graph.find_nodes(op="call_function", target=op) for op in (aten.bmm.default, aten.exp.default))
        if config.pattern_matcher and all(needed):
            _normalise(graph)
            _patterns(self.review).apply(graph)

    def uuid(self) -> Any:
        """None, which switches the caches off, if a pass of the user's has none."""
        theirs = [run.uuid() if hasattr(run, "uuid") else None for run in self.earlier]
        return (self.version, *theirs) if all(theirs) else None


@functools.cache
def _pass_class() -> type[_Pass]:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    CustomGraphPass.register(_Pass)
    return _Pass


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

    def __init__(self, review: Review) -> None:
        from torch._inductor import pattern_matcher
        from torch._inductor.fx_passes.fuse_attention import _get_sfdp_patterns
        from torch._subclasses import FakeTensorMode

        self._review = review
        self._matcher = pattern_matcher.PatternMatcherPass()
        self._refused: set[Node] = set()
        self._replacement: Any = None
        with torch._guards.tracing(None), torch.inference_mode(False), FakeTensorMode():
            for name, entry in _get_sfdp_patterns():
                check = functools.partial(self._check, entry, entry["trace_fn"] is pattern_matcher.joint_fwd_bwd)
                ours = {"extra_check": check, "replace_fn": self._replacer(entry), "pass_dicts": self._matcher}
                pattern_matcher.gen_register_replacement(name, **entry | ours)

    def apply(self, graph: Graph) -> None:
        from torch._inductor.pattern_matcher import stable_topological_sort

        try:
            if self._matcher.apply(graph.owning_module):
                stable_topological_sort(graph)
            # Every pattern has the softmax's division. Under its other name it is the same code, but no match.
            for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
                if node in self._refused and node.all_input_nodes[0].target is aten.exp.default:
                    with graph.inserting_before(node):
                        hidden = graph.call_function(aten.div.Tensor_mode, node.args, {"rounding_mode": None})
                    node.replace_all_uses_with(hidden, propagate_meta=True)
                    graph.erase_node(node)
        finally:
            self._refused.clear()
            self._replacement = None

    def _check(self, entry: dict[str, Any], has_backward: bool, match: Any) -> bool:
        from torch._dynamo.utils import counters

        if not entry["extra_check"](match):
            return False
        inputs = {name: match.kwargs[name] for name in inspect.signature(entry["search_fn"]).parameters}
        found = AttentionMatch(frozenset(match.nodes), match.output_node(), inputs, entry["replace_fn"], has_backward)
        fused = counters["inductor"]["fuse_attention"]
        self._replacement = self._review(found)
        counters["inductor"]["fuse_attention"] = fused  # a replacement counts each call, even one that only inspects it
        if self._replacement is None:
            self._refused.update(match.nodes)
        return self._replacement is not None

    def _replacer(self, entry: dict[str, Any]) -> Callable[..., Any]:
        """Inductor traces it right after the check."""

        @functools.wraps(entry["replace_fn"])
        def replace(*args: Any) -> Any:
            return self._replacement(*args)

        return replace


_patterns = functools.cache(_Patterns)
