"""`torch.ops.vendorfuse.linear`: layout and autograd around the GEMMs. The plain ones stay with the vendor's BLAS."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.availability import kernels_apply
from vendorfuse.lowering.fused_op import composite_op
from vendorfuse.lowering.linear import definition
from vendorfuse.lowering.linear.variant import Accumulation, Arguments, Epilogue, Linear, Operands
from vendorfuse.torch_compat import below_autograd, known, offer_shortcut, shares_storage, without_dynamo


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The variant has the dtype that autocast chose where the graph multiplied."""
    is_available = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_available else contextlib.nullcontext()


def _blas_accumulate(total: Tensor, start: Tensor, a: Tensor, b: Tensor) -> None:
    """total = start + a @ b. An op, as Inductor would make `addmm_` copy. `custom_op` would double the host's time."""
    # Inductor may have dropped a copy that kept them apart.
    if shares_storage(total, a) or shares_storage(total, b):
        a, b = a.clone(), b.clone()
    with below_autograd():
        if total.data_ptr() != start.data_ptr():  # where Inductor puts the copy back, it forgets a view's offset
            total.copy_(start)
        total.addmm_(a, b)


_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_LIBRARY.define(
    "blas_accumulate(Tensor(a!) total, Tensor start, Tensor a, Tensor b) -> ()", tags=[torch.Tag.needs_exact_strides]
)
_LIBRARY.impl("blas_accumulate", without_dynamo(_blas_accumulate), "CompositeExplicitAutograd")
torch.library.register_fake("vendorfuse::blas_accumulate", lambda *_: None, lib=_LIBRARY)
offer_shortcut(torch.ops.vendorfuse.blas_accumulate.default, lambda _: _blas_accumulate)


def _accumulated(start: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """start + a @ b. Inductor drops the copy if nothing else reads `start` later."""
    start = start.contiguous()
    total = start.clone()
    torch.ops.vendorfuse.blas_accumulate(total, start, a, b)
    return total


def _gemm(operands: Operands, variant: Linear, build: str, **settings: Any) -> list[Tensor]:
    a, b, b_up, *rest = operands
    if b_up is not None and not all(known(x == y) for x, y in zip(b.stride(), b_up.stride())):
        b, b_up = b.contiguous(), b_up.contiguous()
    a = a if known(a.stride(1) == 1) else a.contiguous()
    epilogue = Epilogue(tf32=variant.tf32, by_size=variant.by_size, tall=variant.tall, **settings)
    return torch.ops.vendorfuse.linear_gemm(a, b, b_up, *map(layout.contiguous, rest), epilogue.encode(), build)


def _forward(args: Arguments, variant: Linear, build: str, keeps: bool) -> tuple[Tensor, list[Tensor]]:
    """The result, and the activation's: itself, then its products if they are kept."""
    args = variant.unpacked(args)
    x, weight, bias, inner = args.x, args.weight, args.bias, []
    if variant.activation:
        operands = Operands(x, weight, args.up, bias, args.up_bias)
        is_stored = keeps and variant.needs_products(args)
        inner = _gemm(operands, variant, build, activation=variant.activation, keeps=is_stored)
        if keeps and not is_stored:
            inner.append(inner[0])
        x, weight, bias = inner[0], args.down, args.down_bias
    if args.residual is not None:
        return _gemm(Operands(x, weight, bias=bias, given=args.residual), variant, build)[0], inner
    return x if weight is None else F.linear(x, weight, bias), inner


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        args, (variant, build) = Arguments(*inputs[:-2]), inputs[-2:]
        ctx.settings = variant, build
        ctx.needed = Arguments(*ctx.needs_input_grad[:-2])
        y, inner = _forward(args, variant, build, keeps=any(ctx.needed[:5]))
        activated, product, up = [*inner, None, None, None][:3]
        ctx.save_for_backward(*args._replace(residual=None), activated if ctx.needed.down else None, product, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, activated, product, up = ctx.saved_tensors
        variant, build = ctx.settings

        def forward(*own: Tensor | None) -> list[Tensor]:
            return [definition.forward(Arguments(*own), variant.activation, variant.gate_half)]

        with without_autocast(dy.device):
            if gradients.need_definition(dy):
                found = Arguments(*gradients.by_definition(forward, inputs, [dy]))
            else:
                found = _backward(dy, Arguments(*inputs), ctx.needed, activated, product, up, variant, build)
        found = found._replace(residual=dy)
        return *(grad if is_needed else None for grad, is_needed in zip(found, ctx.needed)), None, None


def _backward(
    dy: Tensor, args: Arguments, needed: Arguments, activated: Tensor | None, product: Tensor | None, up: Tensor | None,
    variant: Linear, build: str,
) -> Arguments:  # fmt: skip
    """The gradients of all but the residual."""

    def of_parameters(grad: Any, x: Any, weight: bool, bias: bool) -> list[Tensor | None]:
        return [grad.t() @ x if weight else None, grad.sum(0) if bias else None]

    last = of_parameters(dy, activated, needed.down, needed.down_bias)
    grads = [dy]
    if product is not None and args.down is not None:
        operands = Operands(dy, args.down.t(), given=product, given_up=up)
        grads = _gemm(operands, variant, build, activation=variant.activation, backward=True)
    elif product is not None and variant.activation:
        grads = definition.through_activation(dy, product, up, variant.activation)
    if variant.gate_half is not None and product is not None:  # one GEMM, as in eager, sums over both halves in fp32
        grads = [torch.cat(grads if variant.gate_half == 0 else grads[::-1], -1)]
    first = of_parameters(grads[0], args.x, needed.weight, needed.bias)
    second = of_parameters(grads[-1], args.x, needed.up, needed.up_bias)
    dx = grads[0] @ args.weight if needed.x else None
    dup_x = grads[-1] @ args.up if needed.up_x else None
    if dx is not None and args.up is not None and args.up_x is None:
        dx = _accumulated(dx, grads[1], args.up)
    return Arguments._make([dx, *first, *second, *last, None, dup_x])


@composite_op("linear", "Tensor x, Tensor weight, " + ", ".join(f"Tensor? {name}" for name in Arguments._fields[2:]))
def linear(*inputs: Any) -> list[Tensor]:
    given, (encoded, build) = Arguments(*inputs[:-2]), inputs[-2:]
    variant = Linear.decode(encoded)
    with without_autocast(given.x.device):
        args = variant.matrices(given)
        training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in args)
        if any(t is not None and known(t.numel() == 0) for t in args) or not kernels_apply(variant, build, *given):
            y = definition.forward(args, variant.activation, variant.gate_half)
        elif training:
            y = _Kernels.apply(*args, variant, build)
        elif isinstance(variant, Accumulation):
            y = _accumulated(args.residual, args.x, args.weight.t())
        else:
            y, _ = _forward(args, variant, build, keeps=False)
    return [y.view(*given.x.shape[:-1], y.shape[-1])]
