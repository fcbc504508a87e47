"""A linear that the vendor's BLAS adds into the residual's memory. For inference, where nothing reads that later."""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from vendorfuse.lowering.op import Autotuning, FusedOp
from vendorfuse.lowering.ops.linear import blas, hopper
from vendorfuse.lowering.ops.linear.config import LinearArgs, LinearConfig
from vendorfuse.lowering.ops.linear.op import LINEAR, baseline, on_matrices
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint

# H200: it pays at 8192 x 768. At 2048 x 2048 a step without CUDA graphs waits for the host, and loses.
MIN_ELEMENTS = 8192 * 768


@dataclass(frozen=True)
class AccumulateConfig(LinearConfig):
    pass


def _accumulated(args: LinearArgs, config: AccumulateConfig, tag: CompileTag) -> Tensor:
    return blas.accumulated(args.residual, args.x, args.weight.t(), tag)


def _in_place(args: LinearArgs, config: AccumulateConfig, tag: CompileTag) -> Tensor:
    return args.residual.addmm_(args.x, args.weight.t())


def _estimate(args: LinearArgs, config: AccumulateConfig, target: Target, trains: bool) -> float | str:
    """On an H200 it costs the GEMM 0% to 13%, at most what one pass would, and saves the next norm two passes."""
    elements = math.prod(map(hint, args.residual.shape))
    if elements < MIN_ELEMENTS:
        return "it is too small for the bytes saved to pay for the host's time"
    gemm, one_pass = hopper.blas_us(elements, hint(args.x.shape[-1])), hopper.pass_us(elements)
    return (gemm + 2 * one_pass) / (gemm + min(one_pass, 0.13 * gemm) / 2)


LINEAR_ACCUMULATE = register(
    FusedOp(
        name="linear_accumulate",
        kernel="blas_accumulate",
        args=LinearArgs,
        config=AccumulateConfig,
        reference=LINEAR.reference,
        implementation=functools.partial(on_matrices, _accumulated),
        kernel_ops=(blas.ACCUMULATE,),
        why_unsupported=LINEAR.why_unsupported,
        estimate=_estimate,
        autotuning=Autotuning(baseline, as_compiled=functools.partial(on_matrices, _in_place)),
        splits=LINEAR.splits,
        self_check_samples=lambda args, config, target: [],  # no kernel of ours runs
    )
)
