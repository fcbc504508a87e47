"""The contents of a value that depends on none of the graph's inputs."""

import contextlib
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from vendorfuse.compiler.ir.trees import leaves
from vendorfuse.compiler.ir.value import FLOATS, Value
from vendorfuse.compiler.ir.view import AtenView, callable_of, example, is_tensor_api, storages
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.torch_compat.sizes import Size, hint
from vendorfuse.torch_compat.tensors import TorchDispatchMode, real_tensors, storage_id

MAX_BYTES = 2**31  # of all the steps to it. transformers' mask of 8 x 4096 tokens takes a third of that


class _OnlyRepeatable(TorchDispatchMode):
    """Raises before a call would draw random numbers or hand out memory as it finds it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.name() or "resize" in func.name():
            raise RuntimeError(f"{func} does not give the same result twice")
        return func(*args, **(kwargs or {}))


def is_made_by(value: Value, function: Any) -> bool:
    """A call that takes no tensor has no op."""
    return value.op is None and value.node.target is function and "out" not in value.node.kwargs


def arange_start(value: Value) -> Size | None:
    """If it counts up by one."""
    if not is_made_by(value, torch.arange) or value.dtype not in (torch.int32, torch.int64):
        return None
    numbers: list[Any] = [*map_arg(value.node.args, example)]
    if {"start", "end", "step"} & value.node.kwargs.keys() or not all(
        isinstance(n, int | torch.SymInt) for n in numbers
    ):
        return None
    return 0 if len(numbers) == 1 else numbers[0] if len(numbers) == 2 else None


def counts_from_zero(value: Value) -> bool:
    start = arange_start(walk_back(value, lambda v: v.is_reshape)[-1])
    return isinstance(start, int) and start == 0


def scalar(given: Any) -> float | None:
    """A number, or that of a tensor which was made from just one, as by `torch.full([], number)`."""
    if not isinstance(given, Value):
        return given if isinstance(given, int | float) else None
    made = walk_back(given, lambda v: v.is_exact_cast)[-1]
    if made.op == "scalar_tensor":
        return scalar(made.args["s"])
    is_made = any(is_made_by(made, function) for function in (torch.full, torch.tensor, torch.scalar_tensor))
    if not is_made or made.shape or made.requires_grad or made.dtype not in FLOATS:
        return None
    number = scalar(made.node.kwargs.get("fill_value", made.node.args[-1] if made.node.args else None))
    return None if number is None else rounded(number, made.dtype)


def rounded(number: float, dtype: torch.dtype) -> float:
    with real_tensors():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def evaluate(view: AtenView, value: Value) -> torch.Tensor | None:
    """By running the nodes that make it, on their own device. None if that cannot be done."""
    nodes = _sources(view, value) if value.fx_nodes else None
    if nodes is None:
        return None
    results: dict[Node, Any] = {}
    try:
        with real_tensors(), _OnlyRepeatable():
            for node in sorted(nodes):
                args, kwargs = map_arg(map_aggregate((node.args, node.kwargs), _off_meta), results.__getitem__)
                with contextlib.ExitStack() as stack:
                    for settings in view.autocasts[node]:
                        stack.enter_context(torch.autocast(*settings))
                    results[node] = callable_of(node)(*args, **kwargs)
    except (RuntimeError, AssertionError, IndexError):  # also if its device is absent, or has no room
        return None
    result = results[value.fx_nodes[0]]
    return None if result.is_meta else result


def _sources(view: AtenView, value: Value) -> set[Node] | None:
    """The nodes that it is computed from, with the updates in place that they have had by then."""
    found: set[Node] = set()
    waiting = [value.fx_nodes[0]]
    while waiting:
        if (node := waiting.pop()) in found:
            continue
        if not is_tensor_api(node):
            return None
        found.add(node)
        waiting += node.all_input_nodes
        waiting += (write for s in storages(node) for write in view.writes[s] if write <= value.available_after)
    tensors = (leaf for node in found for leaf in leaves(example(node)) if torch.is_tensor(leaf))
    sizes = {storage_id(tensor): hint(tensor.untyped_storage().nbytes()) for tensor in tensors}
    return found if sum(sizes.values()) <= MAX_BYTES else None


def _off_meta(argument: Any) -> Any:
    return torch.device("cpu") if isinstance(argument, torch.device) and argument.type == "meta" else argument
