"""Autograd's nodes, and the tensors that they save."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

next_autograd_node = torch._C._autograd._get_sequence_nr  # its number, in this thread


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Each goes up with every update in place."""
    return [tensor._version for tensor in tensors]


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def compiled_backward(outputs: Iterable[Any], start: int) -> Any:
    """The node that AOTAutograd has made for these outputs since node number `start`. Views may stand before it."""
    for output in outputs:
        node = getattr(output, "grad_fn", None)
        while node is not None and node._sequence_nr() >= start:
            if type(node).__name__ == "CompiledFunctionBackward":
                return node
            node = node.next_functions[0][0] if node.next_functions else None
    return None


def before_unpacking(node: Any, check: Callable[[], None]) -> None:
    """Call `check` whenever the node reads its saved tensors. It is freed with them, which a node's hook is not."""

    def unpack(tensor: Tensor) -> Tensor:
        check()
        return tensor

    node._raw_saved_tensors[0].register_hooks(Tensor.detach, unpack)
