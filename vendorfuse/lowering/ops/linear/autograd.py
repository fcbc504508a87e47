"""A fused linear's GEMMs as one differentiable function, on matrices. The plain ones stay with the vendor's BLAS."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.args import needs_gradient
from vendorfuse.lowering.ops.linear import blas, plan, reference
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig, LinearArgs, LinearConfig
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.tensors import without_autocast


class _Hidden(NamedTuple):
    """The activation's result and its inputs."""

    activated: Any = None
    product: Any = None
    up: Any = None


def run(args: LinearArgs, config: LinearConfig, tag: CompileTag) -> Tensor:
    return _Function.apply(*args, config, tag) if needs_gradient(args) else _forward(args, config, tag, saves=False)[0]


def _gemm(args: GemmArgs, config: LinearConfig, tag: CompileTag, **options: Any) -> list[Tensor]:
    own = GemmConfig(tf32=config.tf32, blas_if_slower=config.blas_if_slower, block_m_256=config.block_m_256, **options)
    return plan.gemm(args, own, tag)


def _forward(args: LinearArgs, config: LinearConfig, tag: CompileTag, saves: bool) -> tuple[Tensor, _Hidden]:
    args = config.unpacked(args)
    x, weight, bias, hidden = args.x, args.weight, args.bias, _Hidden()
    if config.activation:
        first = GemmArgs(x, weight, args.up, bias, args.up_bias, before=args.before)
        stores = saves and config.needs_preactivation(args)
        hidden = _Hidden(*_gemm(first, config, tag, activation=config.activation, save_preactivation=stores))
        if saves and not stores:
            hidden = hidden._replace(product=hidden.activated)
        x, weight, bias = hidden.activated, args.down, args.down_bias
    if args.residual is not None:
        return _gemm(GemmArgs(x, weight, bias=bias, aux=args.residual), config, tag)[0], hidden
    return x if weight is None else F.linear(x, weight, bias), hidden


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        args, (config, tag) = LinearArgs(*inputs[:-2]), inputs[-2:]
        needed = LinearArgs(*ctx.needs_input_grad[:-2])
        ctx.state = needed, config, tag
        y, hidden = _forward(
            args, config, tag, saves=any([needed.x, needed.weight, needed.bias, needed.up, needed.up_bias])
        )
        ctx.save_for_backward(
            *args._replace(residual=None), *(hidden if needed.down else hidden._replace(activated=None))
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, activated, product, up = ctx.saved_tensors
        needed, config, tag = ctx.state

        def forward(*own: Tensor | None) -> list[Tensor]:
            return [reference.forward(LinearArgs(*own), config)]

        with without_autocast(dy.device):
            if gradients.need_reference(dy):
                found = LinearArgs(*gradients.by_reference(forward, inputs, [dy]))
            else:
                found = _backward(dy, LinearArgs(*inputs), needed, _Hidden(activated, product, up), config, tag)
        return gradients.only_needed(found._replace(residual=dy), needed)


def _backward(
    dy: Tensor, args: LinearArgs, needed: LinearArgs, hidden: _Hidden, config: LinearConfig, tag: CompileTag
) -> LinearArgs:
    """The gradients of all but the residual."""

    def of_parameters(grad: Any, x: Any, weight: str, bias: str) -> dict[str, Tensor | None]:
        return {
            weight: grad.t() @ x if getattr(needed, weight) else None,
            bias: grad.sum(0) if getattr(needed, bias) else None,
        }

    found, grads = of_parameters(dy, hidden.activated, "down", "down_bias"), [dy]
    if hidden.product is not None and args.down is not None:
        through_down = GemmArgs(dy, args.down.t(), aux=hidden.product, aux_up=hidden.up)
        grads = _gemm(through_down, config, tag, activation=config.activation, backward=True)
    elif hidden.product is not None and config.activation:
        grads = reference.through_activation(dy, hidden.product, hidden.up, config.activation)
    if config.gate_half is not None and hidden.product is not None:  # one GEMM, as in eager, sums both halves in fp32
        grads = [torch.cat(grads if config.gate_half == 0 else grads[::-1], -1)]
    found |= of_parameters(grads[0], args.x, "weight", "bias") | of_parameters(grads[-1], args.x, "up", "up_bias")
    dx = grads[0] @ args.weight if needed.x else None
    found["up_x"] = grads[-1] @ args.up if needed.up_x else None
    if dx is not None and args.up is not None and args.up_x is None:
        dx = blas.accumulated(dx, grads[1], args.up, tag)
    return LinearArgs(dx, **found)
