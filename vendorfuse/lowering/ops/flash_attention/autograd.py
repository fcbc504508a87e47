"""The two kernel ops as one differentiable function, for tensors in the standard layout."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.args import needs_gradient
from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import contiguous, with_dense_rows
from vendorfuse.lowering.ops.attention.reference import allowed
from vendorfuse.lowering.ops.flash_attention import plan, reference
from vendorfuse.lowering.ops.flash_attention.config import BackwardArgs, FlashArgs, FlashConfig
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.tensors import without_autocast


def run(args: FlashArgs, config: FlashConfig, tag: CompileTag) -> Tensor:
    if needs_gradient(args):
        return _Function.apply(*args, config, tag)
    return plan.FORWARD(_for_kernels(args, config)._replace(key_runs=None), config, tag)[0]


def _for_kernels(args: FlashArgs, config: FlashConfig) -> FlashArgs:
    operands = (with_dense_rows(tensor.to(named_dtype(config.dtype, tensor.dtype))) for tensor in args[:3])
    return FlashArgs(*operands, *map(contiguous, args[3:]))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        given, (config, tag) = FlashArgs(*inputs[:-2]), inputs[-2:]
        args = _for_kernels(given, config)._replace(key_runs=None)
        out, rest, lse = plan.FORWARD(args, replace(config, saves=True), tag)
        ctx.state = FlashArgs(*ctx.needs_input_grad[:-2]), config, tag
        ctx.save_for_backward(*given, out, rest, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, rest, lse = ctx.saved_tensors
        needed, config, tag = ctx.state
        args = FlashArgs(*inputs)
        with without_autocast(dout.device):
            if gradients.need_reference(dout):
                found = _by_reference(args, needed, dout, config)
            else:
                found = _backward(args, needed, (out, rest, lse), with_dense_rows(dout), config, tag)
        return *(found[name] if is_needed else None for name, is_needed in needed._asdict().items()), None, None


def _by_reference(args: FlashArgs, needed: FlashArgs, dout: Tensor, config: FlashConfig) -> dict[str, Any]:
    names = [name for name, is_needed in needed._asdict().items() if is_needed]

    def forward(*own: Tensor) -> list[Tensor]:
        return [reference.attention(args._replace(**dict(zip(names, own))), config).to(dout.dtype)]

    return dict(zip(names, gradients.by_reference(forward, [getattr(args, name) for name in names], [dout])))


def _backward(
    args: FlashArgs, needed: FlashArgs, saved: tuple[Tensor, ...], dout: Tensor, config: FlashConfig, tag: CompileTag
) -> dict[str, Any]:
    terms = {name: getattr(args, name) for name in ("mask", "bias") if getattr(needed, name)}
    parts = plan.backward_parts(tag.target_on(dout.device), plan.shape_of(args, config))
    # Under autocast, eager sums the gradients of a head's repeats in float32.
    is_wide = parts > 1 or (config.axes.group > 1 and not args.keys.dtype == args.values.dtype == dout.dtype)
    own = replace(config, parts=parts, wide_gradients=is_wide, scores_gradient=bool(terms))
    given = BackwardArgs._make([*_for_kernels(args, config), *saved, dout])
    dq, dkeys, dvalues, delta, *dscores = plan.BACKWARD(given, own, tag)

    if parts > 1:
        dkeys, dvalues = (grad.unflatten(1, (-1, parts)).sum(2) for grad in (dkeys, dvalues))
    found = {"q": dq, "keys": dkeys, "values": dvalues}
    for name, term in terms.items():
        grad = dscores[0]
        if name == "bias" and args.mask is not None and args.mask.dtype == torch.bool and not config.masking.bias_last:
            grad = torch.where(allowed(args.mask, config.masking), grad, 0.0)
        found[name] = grad.sum_to_size(term.shape)
    if needed.sinks:
        found["sinks"] = -(torch.exp2(reference.sinks_in_base_2(args) - given.lse) * delta).sum((0, 2))
    return {name: grad.to(getattr(args, name).dtype) for name, grad in found.items()}
