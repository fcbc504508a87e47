"""A fused linear, and each of its GEMMs, in plain PyTorch."""

import torch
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
    if args.before is not None:
        y = torch.cat([args.before, y], 1)
    if args.down is not None:
        y = F.linear(y, args.down, args.down_bias)
    return y if args.residual is None else y + args.residual


def through_activation(dy: Tensor, product: Tensor, up: Tensor | None, activation: str) -> list[Tensor]:
    """The gradients of the product, and of `up` if there is one."""
    return present(
        gradients.by_reference(lambda product, up: [activated(product, activation, up)], [product, up], [dy])
    )


def gemm(args: GemmArgs, config: GemmConfig) -> list[Tensor]:
    def linear(b: Tensor, bias: Tensor | None, b2: Tensor | None) -> Tensor:
        y = F.linear(args.a, b, bias)
        return y if b2 is None else y.addmm(args.a2, b2.t(), alpha=config.scale2)

    product = linear(args.b, args.bias, args.b2)
    if config.activation is None:
        return [product if args.aux is None else product + args.aux]
    if config.backward:
        return through_activation(product, args.aux, args.aux_up, config.activation)
    up = None if args.b_up is None else linear(args.b_up, args.bias_up, args.b2_up)
    y = activated(product, config.activation, up)
    y = y if args.before is None else torch.cat([args.before, y], 1)
    return [y, *(present([product, up]) if config.save_preactivation else [])]
