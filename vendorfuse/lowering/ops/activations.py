"""The activations that a linear's epilogue can apply. `kernels/common/activations.py` has each one's kernel code."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

QUICK_GELU_SLOPE = 1.702
_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_SLOPE


@dataclass(frozen=True)
class ActivationFunction:
    reference: Callable[[Tensor], Tensor]
    aten_op: str | None = None  # torch's own call of it,
    aten_args: Mapping[str, Any] = field(default_factory=dict)  # with these arguments
    logistic: tuple[float, float] | None = None  # (a, b), if it is x * sigmoid(a x + b x^3), in any spelling


ACTIVATIONS = {
    "quick_gelu": ActivationFunction(lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x)),  # it has a pattern of its own
    "silu": ActivationFunction(F.silu, "silu", logistic=(1.0, 0.0)),
    "relu": ActivationFunction(F.relu, "relu"),
    "gelu": ActivationFunction(F.gelu, "gelu", {"approximate": "none"}),
    "gelu_tanh": ActivationFunction(
        lambda x: x * torch.sigmoid(x * (_GELU_SLOPE + _GELU_CUBIC * x * x)),  # 1 + tanh cancels in the negative tail
        "gelu",
        {"approximate": "tanh"},
        logistic=(_GELU_SLOPE, _GELU_CUBIC),
    ),
}


def activated(x: Tensor, activation: str, up: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """activation(x) * up in fp32, rounded once."""
    y = ACTIVATIONS[activation].reference(x.to(torch.promote_types(x.dtype, torch.float32)))
    return (y if up is None else y * up).to(dtype or x.dtype)
