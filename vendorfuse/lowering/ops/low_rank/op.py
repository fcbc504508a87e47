"""The record of linears with low-rank adapters."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import same_shape
from vendorfuse.lowering.op import Autotuning, FusedOp
from vendorfuse.lowering.ops.linear import blas, gluon, plan
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.linear.op import ADD_IS_FUSED_LATER, on_matrices, why_tiles_do_not_fit
from vendorfuse.lowering.ops.low_rank import autograd, product, samples
from vendorfuse.lowering.ops.low_rank.config import LowRankArgs, LowRankConfig, reference
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint, is_static

MIN_ELEMENTS = 2**21  # of x or of the results. With fewer, launches cost more than passes


def _why_unsupported(args: LowRankArgs, config: LowRankConfig, target: Target) -> str | None:
    dtype = named_dtype(config.dtype, args.x.dtype)
    if dtype == torch.float16 and named_dtype(config.adapter_dtype, dtype) != dtype:
        return "its adapter computes in float32, whose range a float16 GEMM does not have"
    return why_tiles_do_not_fit(args, config, target)


def _estimate(args: LowRankArgs, config: LowRankConfig, target: Target, trains: bool) -> float | str:
    args = config.matrices(args)
    rows, depth = map(hint, args.x.shape)
    if args.x.dtype == torch.float32:
        return "in float32 the passes that it saves are too small a part of the work"
    if rows * max(depth, sum(hint(linear.weight.shape[0]) for linear in args.linears)) < MIN_ELEMENTS:
        return "it is too small for the bytes saved to pay for its launches"
    if args.residual is not None and (trains or not is_static(args.x.shape[0])):
        return ADD_IS_FUSED_LATER
    if config.activation or args.residual is not None:  # without our own GEMM, the match that ends earlier is better
        gemm = GemmArgs(args.x, args.weight0, args.weight1, aux=args.residual)
        return gluon.estimate(target, gemm, GemmConfig(config.activation, save_preactivation=trains))
    return 1.0


def _baseline(args: LowRankArgs, config: LowRankConfig, tag: CompileTag) -> list[Tensor]:
    """The BLAS alone, as what reads a result would do the add."""
    args, found = config.matrices(args), []
    x = args.x.to(args.b0.dtype)
    for linear in args.linears:
        h = F.linear(x, linear.a) if linear.h is None else linear.h
        found += [F.linear(args.x, linear.weight, linear.bias), F.linear(h, linear.b)]
    return found


def _splits(args: LowRankArgs, config: LowRankConfig) -> Iterator[Split]:
    """Between rows."""
    by_row = {name: getattr(args, name) for name in ("x", "h0", "h1", "h2", "residual", "up_x")}
    if all(t is None or same_shape(t.shape[:-1], args.x.shape[:-1]) for t in by_row.values()):
        for dim in range(args.x.dim() - 1):
            yield Split(LowRankArgs(weight0=None, **dict.fromkeys(by_row, dim)), dim)


LOW_RANK = register(
    FusedOp(
        name="low_rank",
        kernel="low_rank_product",
        args=LowRankArgs,
        config=LowRankConfig,
        reference=functools.partial(on_matrices, reference),
        implementation=functools.partial(on_matrices, autograd.run),
        kernel_ops=(plan.GEMM, product.PRODUCT, blas.ACCUMULATE),
        has_backward=True,
        why_unsupported=_why_unsupported,
        estimate=_estimate,
        autotuning=Autotuning(
            _baseline, for_any_size=lambda config: replace(config, blas_if_slower=True), with_any_blas=True
        ),
        splits=_splits,
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
