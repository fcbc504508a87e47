"""What `launch` gives, from the definition."""

from typing import Any

from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.rope import definition
from vendorfuse.lowering.rope.definition import Rope


def forward(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, encoded: str, build: str) -> Tensor:
    return definition.forward(x, weight, cos, sin, eps, Rope.decode(encoded)).contiguous()


def pair(*args: Any) -> list[Tensor]:
    return [forward(*args[:4], *args[8:]), forward(*args[4:])]


def backward(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, dy: Tensor,
    eps: float, needs_dw: bool, encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    with gradients.inside_op():
        grads = gradients.by_definition(lambda x, w: [forward(x, w, cos, sin, eps, encoded, build)], [x, weight], [dy])
    return list(map(gradients.dense, grads[: 1 + needs_dw]))
