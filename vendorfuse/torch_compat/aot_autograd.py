"""AOTAutograd's graphs."""

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node


def graph_behind(tensor: torch.Tensor) -> torch.fx.Graph | None:
    """The graph into which AOTAutograd is tracing the ops on this tensor, if it is."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode() if isinstance(tensor, FunctionalTensor) else None
    return mode.tracer.graph if mode else None


def node_of(tensor: Any) -> Any:
    """In that graph. A constant has none, and is returned."""
    from torch.fx.experimental import proxy_tensor

    mode: Any = proxy_tensor.get_proxy_mode()
    inner = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
    slot = proxy_tensor.get_proxy_slot(inner, mode.tracer, None)
    return tensor if slot is None else slot.proxy.node


def is_traced_launch(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "triton_kernel_wrapper_functional"
