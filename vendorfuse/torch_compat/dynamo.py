"""Dynamo's graphs, state and logs."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from vendorfuse.torch_compat.tensors import is_dtensor

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast


def transforms_floats(nodes: Iterable[Node]) -> bool:
    """Whether the nodes use torch.func or forward-mode AD, or call autograd.

    A vmap that touches no floats does not count: transformers builds attention masks so.
    """
    vmaps = 0
    for node in nodes:
        name = getattr(node.target, "__name__", "")
        if name in ("_vmap_increment_nesting", "_vmap_decrement_nesting"):
            vmaps += 1 if "increment" in name else -1
        elif node.target is torch.autograd.grad or name.endswith(("_increment_nesting", "_enter_dual_level")):
            return True
        elif vmaps:
            touched = tree_leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
            if any(torch.is_tensor(value) and value.is_floating_point() for value in touched):
                return True
    return False


def unseen_subclass(node: Node) -> type | None:
    """The class of an input that Dynamo traces as a plain tensor, having inlined its `__torch_function__`.

    The compiled graph is handed the subclass, on which a custom op then fails.
    """
    if not isinstance(node.meta.get("example_value"), FakeTensor) or "grapharg" not in node.meta:
        return None
    given = node.meta["grapharg"].example
    is_seen = not isinstance(given, torch.Tensor) or isinstance(given, (torch.nn.Parameter, FakeTensor))
    return None if is_seen or type(given) is torch.Tensor else type(given)


def is_module_state(node: Node) -> bool:
    """Whether this input is a parameter, or a tensor that Dynamo takes to keep its address, as a buffer does."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_static) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def converts_dtensor(node: Node) -> bool:
    """Whether the node makes, unwraps or redistributes one. Older releases hide these calls in closures."""
    name = re.sub("^prim[ _]", "", str(getattr(node.target, "__name__", node.target)))
    if name not in ("from_local", "to_local", "redistribute") or not node.op.startswith("call"):
        return False
    return any(is_dtensor(end.meta.get("example_value")) for end in (node, *node.all_input_nodes))


def checkpointed_region(node: Node) -> GraphModule | None:
    if getattr(node.target, "__name__", "") in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
        body = node.args[0]
        assert isinstance(body, Node) and node.graph.owning_module is not None
        return getattr(node.graph.owning_module, str(body.target))
    return None


def saves_only_matmuls(graph: torch.fx.Graph) -> bool:
    """Whether a checkpoint's policy or a memory budget says what to compute again. Both know matmuls by name."""
    from torch._functorch import config

    return "_checkpoint_context_fn" in getattr(graph.owning_module, "meta", ()) or config.activation_memory_budget < 1


def snapshot(gm: GraphModule) -> Callable[[], None]:
    """Return a function that undoes any edit to the graphs of gm and of its subgraphs."""
    saved = [(module, copy.deepcopy(module.graph)) for module in gm.modules() if isinstance(module, GraphModule)]
    for module, graph in saved:
        for old, new in zip(module.graph.nodes, graph.nodes):
            if hasattr(old, "_dynamo_source"):
                new._dynamo_source = old._dynamo_source

    def restore() -> None:
        for module, graph in saved:
            module.graph = graph

    return restore


def is_dynamo_signal(error: BaseException) -> bool:
    """Dynamo steers itself with these exceptions: they are not failures."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, (RestartAnalysis, SkipFrame))


def forget_specialised_floats() -> None:
    """Dynamo would otherwise make a float that one compile guarded on a constant in all later ones.

    Not between the pieces into which DDP splits a graph: each would restart the compile for the others' floats.
    """
    from torch._dynamo.symbolic_convert import TensorifyState

    if not torch.nn.parallel.DistributedDataParallel._get_active_ddp_module():
        TensorifyState.clear()


def is_recompiling_often() -> bool:
    """Whether the code being compiled has used half of its recompiles."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    count = compile_id.frame_compile_id if compile_id else None
    return (count or 0) >= torch._dynamo.config.recompile_limit // 2


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module or function that `torch.compile` was given, if it was."""
    return getattr(model, "_orig_mod", getattr(model, "_torchdynamo_orig_callable", model))


def break_after(gm: GraphModule) -> list[tuple[str, str]]:
    """(Dynamo's message, file:line) of the graph break that ended this graph, if one did."""
    cause: Any = getattr(gm, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return []
    return [(cause.reason, f"{frame.filename}:{frame.lineno}") for frame in cause.user_stack[-1:]]


def is_tracing_to_file() -> bool:
    """Whether TORCH_TRACE is being written."""
    from torch._logging._internal import LazyTraceHandler, trace_log

    return any(isinstance(handler, LazyTraceHandler) for handler in trace_log.handlers)


def trace_artifact(name: str, encoding: str, payload: Callable[[], str]) -> None:
    """A file of its own in tlparse's page for the current compile."""
    torch._logging.trace_structured("artifact", lambda: {"name": name, "encoding": encoding}, payload_fn=payload)
