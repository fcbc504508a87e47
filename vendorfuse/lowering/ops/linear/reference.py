"""A fused linear in plain PyTorch: its meaning, its fallback and its test oracle."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.linear.variant import Arguments, Epilogue, Operands
from vendorfuse.lowering.quick_gelu import SLOPE

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": lambda x: x * torch.sigmoid(SLOPE * x),
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def forward(args: Arguments, activation: str | None, gate_half: int | None = None) -> Tensor:
    """For the arguments as `Linear.matrices` gives them."""
    y, up = F.linear(args.x, args.weight, args.bias), None
    if gate_half is not None:
        halves = y.chunk(2, -1)
        y, up = halves[gate_half], halves[1 - gate_half]
    elif args.up is not None:
        up = F.linear(args.x if args.up_x is None else args.up_x, args.up, args.up_bias)
    if activation:
        y = activated(y, up, activation)
    if args.down is not None:
        y = F.linear(y, args.down, args.down_bias)
    return y if args.residual is None else y + args.residual


def activated(product: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """In fp32, rounded once."""
    y = ACTIVATIONS[activation](product.to(torch.promote_types(product.dtype, torch.float32)))
    return (y if up is None else y * up).to(product.dtype)


def through_activation(dy: Tensor, product: Tensor, up: Tensor | None, activation: str) -> list[Tensor]:
    """The gradients of the product, and of `up` if there is one."""
    found = gradients.by_definition(lambda *both: [activated(both[0], both[1], activation)], [product, up], [dy])
    return [gradient for gradient in found if gradient is not None]


def gemm(operands: Operands, epilogue: Epilogue) -> list[Tensor]:
    """What one launch computes."""
    product = F.linear(operands.a, operands.b, operands.bias)
    if epilogue.activation is None:
        return [product + operands.given]
    if epilogue.backward:
        return through_activation(product, operands.given, operands.given_up, epilogue.activation)
    up = None if operands.b_up is None else F.linear(operands.a, operands.b_up, operands.bias_up)
    kept = [tensor for tensor in (product, up) if epilogue.keeps and tensor is not None]
    return [activated(product, up, epilogue.activation), *kept]
