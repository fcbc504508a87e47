"""A fused linear, and each of its GEMMs, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.ops.activations import activated
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig, LinearArgs, LinearConfig


def forward(args: LinearArgs, config: LinearConfig) -> Tensor:
    """For the arguments as `LinearConfig.matrices` gives them."""
    y, up = F.linear(args.x, args.weight, args.bias), None
    if config.gate_half is not None:
        halves = y.chunk(2, -1)
        y, up = halves[config.gate_half], halves[1 - config.gate_half]
    elif args.up is not None:
        up = F.linear(args.x if args.up_x is None else args.up_x, args.up, args.up_bias)
    if config.activation:
        y = activated(y, config.activation, up)
    if args.down is not None:
        y = F.linear(y, args.down, args.down_bias)
    return y if args.residual is None else y + args.residual


def through_activation(dy: Tensor, product: Tensor, up: Tensor | None, activation: str) -> list[Tensor]:
    """The gradients of the product, and of `up` if there is one."""
    return present(
        gradients.by_reference(lambda product, up: [activated(product, activation, up)], [product, up], [dy])
    )


def gemm(args: GemmArgs, config: GemmConfig) -> list[Tensor]:
    product = F.linear(args.a, args.b, args.bias)
    if config.activation is None:
        return [product + args.aux]
    if config.backward:
        return through_activation(product, args.aux, args.aux_up, config.activation)
    up = None if args.b_up is None else F.linear(args.a, args.b_up, args.bias_up)
    return [activated(product, config.activation, up), *(present([product, up]) if config.save_preactivation else [])]
