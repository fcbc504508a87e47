"""The record of a few rows' linears, and the layout around their kernel."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import as_matrix, is_aligned
from vendorfuse.lowering.op import Autotuning, FusedOp, call
from vendorfuse.lowering.ops.gemv import plan, samples
from vendorfuse.lowering.ops.gemv.config import GemvArgs, GemvConfig, reference
from vendorfuse.lowering.ops.linear.op import why_tiles_do_not_fit
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint, is_static, statically_known_true


def _on_matrices(run: Callable[..., list[Tensor]], args: GemvArgs, config: GemvConfig, *tag: object) -> list[Tensor]:
    results = run(_laid_out(config.unpacked(args)), config, *tag)
    return [result.view(*args.x.shape[:-1], result.shape[-1]) for result in results]


def _laid_out(args: GemvArgs) -> GemvArgs:
    """Matrices with a last stride of 1, and contiguous vectors."""
    found = {name: t for name, t in args._asdict().items() if torch.is_tensor(t) and name != "pdl_dependency"}
    rows, depth = as_matrix(args.x).shape
    for name, tensor in found.items():
        if name == "addend":
            found[name] = tensor.reshape(rows, args.weight0.shape[0]).contiguous()
        elif name in ("x", "residual", "weight0", "weight1", "weight2", "up"):
            found[name] = as_matrix(tensor if statically_known_true(tensor.stride(-1) == 1) else tensor.contiguous())
        else:
            found[name] = tensor.flatten().expand(-1 if "bias" in name and "norm" not in name else depth).contiguous()
    return args._replace(**found)


def _estimate(args: GemvArgs, config: GemvConfig, target: Target, trains: bool) -> float | str:
    args = config.unpacked(args)
    shape = config.shape(args)
    if shape.rows > 1 and named_dtype(config.dtype, args.x.dtype) == torch.float32:
        return "its kernel has not been timed on several rows of float32"
    if args.addend is not None and not all(map(is_static, args.x.shape)):
        return "with a dynamic row count the add is better left to what reads it"  # at more rows it would be a pass
    if not all(is_aligned(weight) and hint(weight.stride(0)) % 16 == 0 for weight in args.weights):
        return "its weights' rows do not start at multiples of 16 elements, so its loads would be narrow"
    return target.why_few_rows_lose(shape) or 1.0


def _baseline(args: GemvArgs, config: GemvConfig, tag: CompileTag) -> list[Tensor]:
    """Our norm kernel, the BLAS, and one launch for the activation. The next norm would take the add."""
    args, dtype = config.unpacked(args), named_dtype(config.dtype, args.x.dtype)
    x = (call(args.of_norm, config.norm, tag)[0] if config.norm else args.x).to(dtype)
    ys = [F.linear(x, weight.to(dtype)) for weight in args.weights]
    if not config.activation:
        return ys
    return [ys[0].relu() if args.up is None else ys[0] * ys[-1]]


GEMV = register(
    FusedOp(
        name="gemv",
        kernel="linear_decode",
        args=GemvArgs,
        config=GemvConfig,
        reference=functools.partial(_on_matrices, reference),
        implementation=functools.partial(_on_matrices, plan.GEMV),
        kernel_ops=(plan.GEMV,),
        why_unsupported=why_tiles_do_not_fit,
        estimate=_estimate,
        autotuning=Autotuning(_baseline, on_proven_targets=False),  # a timing would miss what overlapping launches gain
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
