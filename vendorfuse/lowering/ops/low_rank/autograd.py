"""Adapted linears as one differentiable function, on matrices. An adapter's second product joins the base GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.args import needs_gradient
from vendorfuse.lowering.ops.linear import blas, plan
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.linear.reference import through_activation
from vendorfuse.lowering.ops.low_rank.config import AdaptedLinear, LowRankArgs, LowRankConfig, by_name, reference
from vendorfuse.lowering.ops.low_rank.product import as_bfloat16, narrow_product
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.tensors import without_autocast

RANK_ALIGNMENT = 8  # TMA needs rows of a multiple of 16 bytes


def run(args: LowRankArgs, config: LowRankConfig, tag: CompileTag) -> list[Tensor]:
    if needs_gradient(args):
        return list(_Function.apply(*args, config, tag))
    return _forward(args, _projections(args, tag), config, tag, saves=False)


def _projections(args: LowRankArgs, tag: CompileTag) -> list[Tensor]:
    """Each adapter's h. Those that are not given read x once between them."""
    own = [linear.a for linear in args.linears if linear.h is None]
    found = iter(narrow_product(args.x, _joined(own, 0).t(), 1.0, tag).split(list(map(len, own)), 1) if own else ())
    return [next(found) if linear.h is None else linear.h for linear in args.linears]


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _finite(high: Tensor) -> Tensor:
    """To multiply a low term by, which may be zero."""
    return torch.where(high.isfinite(), high, 0)


def _with_low_rank(
    args: GemmArgs, hs: Sequence[Tensor], bs: Sequence[Tensor], scale: float, config: LowRankConfig, tag: CompileTag,
    **options: Any,
) -> list[Tensor]:  # fmt: skip
    """The GEMM, with scale * h @ b.T added to each of its products."""
    if args.a.dtype == torch.bfloat16:  # which has the range for it, and then the Gluon GEMM can take the term
        hs, scale = [h * scale for h in hs], 1.0
    if hs[0].dtype != args.a.dtype:  # (high + low) * (high + low), but for the product of the two lows
        hs = [torch.cat([high, low, _finite(high)], 1) for high, low in (as_bfloat16(h, 2) for h in hs)]
        bs = [torch.cat([high, _finite(high), low], 1) for high, low in (as_bfloat16(b, 2) for b in bs)]
    ranks = [b.shape[1] for b in bs]
    padding = -sum(ranks) % RANK_ALIGNMENT
    h = F.pad(_joined(hs, 1), (0, padding))
    # A gate and its `up` read one matrix of both their h, so each b has zeros for the other's.
    b, *up = (F.pad(b, (sum(ranks[:i]), sum(ranks[i + 1 :]) + padding)) for i, b in enumerate(bs))
    own = GemmConfig(tf32=config.tf32, blas_if_slower=config.blas_if_slower, scale2=scale, **options)
    return plan.gemm(args._replace(a2=h, b2=b, b2_up=up[0] if up else None), own, tag)


def _forward(args: LowRankArgs, hs: list[Tensor], config: LowRankConfig, tag: CompileTag, saves: bool) -> list[Tensor]:
    """If it `saves`, an activation's result is followed by its inputs."""
    linears, common = args.linears, (config.scale, config, tag)
    if config.activation:
        gemm = GemmArgs(args.x, args.weight0, args.weight1, args.bias0, args.bias1)
        bs = [linear.b for linear in linears]
        return _with_low_rank(gemm, hs, bs, *common, activation=config.activation, save_preactivation=saves)
    gemms = [GemmArgs(args.x, linear.weight, bias=linear.bias, aux=args.residual) for linear in linears]
    return [_with_low_rank(gemm, [h], [linear.b], *common)[0] for gemm, linear, h in zip(gemms, linears, hs)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        args, (config, tag) = LowRankArgs(*inputs[:-2]), inputs[-2:]
        ctx.state = LowRankArgs(*ctx.needs_input_grad[:-2]), config, tag
        hs = _projections(args, tag)
        ys = _forward(args, hs, config, tag, saves=True)
        count = 1 if config.activation else len(ys)
        ctx.save_for_backward(*args._replace(residual=None), *hs, *ys[count:])
        ctx.set_materialize_grads(False)
        return tuple(ys[:count])

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Tensor | None, ...]:
        if all(dy is None for dy in dys):
            return (None,) * len(ctx.needs_input_grad)
        (needed, config, tag), saved = ctx.state, list(ctx.saved_tensors)
        args, kept = LowRankArgs(*saved[: len(needed)]), saved[len(needed) :]
        hs, products = kept[: len(args.linears)], kept[len(args.linears) :]
        with without_autocast(args.x.device):
            if gradients.need_reference(*dys):
                found = LowRankArgs(*gradients.by_reference(lambda *t: reference(LowRankArgs(*t), config), args, dys))
            else:
                product, up = layout.padded(products, 2)
                grads = dys if product is None else through_activation(dys[0], product, up, config.activation)
                found = _backward(grads, args, needed, hs, config, tag)
        return gradients.only_needed(found._replace(residual=dys[0]), needed)


def _backward(
    dys: Sequence[Any], args: LowRankArgs, needed: LowRankArgs, hs: list[Tensor], config: LowRankConfig,
    tag: CompileTag,
) -> LowRankArgs:  # fmt: skip
    """The gradients of all but the residual, given each linear's. One that has none gives its weights none."""
    found = [
        AdaptedLinear(
            weight=dy.t() @ args.x if needs.weight else None,
            bias=dy.sum(0) if needs.bias else None,
            a=None,
            h=narrow_product(dy, linear.b, config.scale, tag),
            b=narrow_product(dy.t(), h, config.scale, tag) if needs.b else None,
        )
        if dy is not None
        else AdaptedLinear(None, None, None, None, None)
        for dy, linear, needs, h in zip(dys, args.linears, needed.linears, hs)
    ]
    used = {i: linear for i, linear in enumerate(args.linears) if dys[i] is not None}
    own = {i: linear.a for i, linear in used.items() if linear.h is None}
    dh = _joined([found[i].h for i in own], 1) if own else None
    if dh is not None and any(needed.linears[i].a for i in own):
        for i, da in zip(own, narrow_product(args.x.t(), dh, 1.0, tag).t().split(list(map(len, own.values())))):
            found[i] = found[i]._replace(a=da)

    dx, up_x = None, dys[1] @ args.weight1 if needed.up_x else None
    if needed.x:
        (dy, weight), *others = ((dys[i], linear.weight) for i, linear in used.items())
        if dh is None:
            dx = dy @ weight
        else:
            a = _joined(list(own.values()), 0)
            (dx,) = _with_low_rank(GemmArgs(dy, weight.t()), [dh], [a.t()], 1.0, config, tag)
        for dy, weight in others if args.up_x is None else ():
            dx = blas.accumulated(dx, dy, weight, tag)
    return LowRankArgs(dx, **by_name(found), up_x=up_x)
