"""What `launch` gives, from the definition."""

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.quick_gelu import definition


def allocating(x: Tensor, dy: Tensor | None, dtype: torch.dtype, build: str) -> Tensor:
    if dy is None:
        return definition.forward(x, dtype).contiguous()
    with gradients.inside_op():
        (dx,) = gradients.by_definition(lambda x: [definition.forward(x, dy.dtype)], [x], [dy])
    return gradients.dense(dx, dtype)


def into(x: Tensor, out: Tensor, build: str) -> None:
    out.copy_(definition.forward(x, out.dtype))
