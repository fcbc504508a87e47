"""The record of a few rows' linears, and the layout around their kernel."""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import alignment, is_aligned
from vendorfuse.lowering.op import Autotuning, FusedOp, Search, call
from vendorfuse.lowering.ops.gemv import plan, samples
from vendorfuse.lowering.ops.gemv.config import (
    ADAPTERS,
    FEW_ROWS,
    GemvArgs,
    GemvConfig,
    reference,
    row_class,
)
from vendorfuse.lowering.ops.linear.op import ADD_IS_FUSED_LATER, on_matrices, why_tiles_do_not_fit
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.samples import Sample
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint, is_static


def _why_never(args: GemvArgs, config: GemvConfig) -> str | None:
    """What no timing could change, or would not see."""
    args = config.unpacked(args)
    if config.shape(args).rows > 1 and named_dtype(config.dtype, args.x.dtype) == torch.float32:
        return "its kernel has not been timed on several rows of float32"
    if args.addend is not None and not all(map(is_static, args.x.shape)):
        return f"with a dynamic row count, {ADD_IS_FUSED_LATER}"  # at more rows it would be a pass
    outer = int(args.by_column)
    pitches = [(hint(weight.stride(outer)), hint(weight.shape[1 - outer])) for weight in args.weights]
    if not all(map(is_aligned, args.weights)) or any(alignment(pitch) < alignment(size) for pitch, size in pitches):
        return "its weights' rows do not start at multiples of 16 bytes, so its loads would be narrow"
    return None


def _has_rule(args: GemvArgs, config: GemvConfig, target: Target) -> bool:
    return not config.adapter_dtype and target.decodes_by_rule(config.shape(config.unpacked(args)))


def _estimate(args: GemvArgs, config: GemvConfig, target: Target, trains: bool) -> float | str:
    """Where nothing may be timed, the rule is trusted a little past the shapes that it was measured at."""
    if reason := _why_never(args, config):
        return reason
    shape = config.shape(config.unpacked(args))
    if config.needs_kernel:
        return "only a timing on the card can choose it for quantized or adapted weights"
    if not target.decodes_by_rule(shape) and (shape.rows > FEW_ROWS or shape.by_column or shape.depth % 16):
        return "its kernel has not been timed at this shape"
    return target.why_few_rows_lose(shape) or 1.0


def _candidates(sample: Sample, target: Target) -> list[dict[str, int]]:
    args = sample.tensors(lambda spec: torch.empty(spec.shape, dtype=spec.dtype, device="meta"), backward=False)
    assert isinstance(sample.config, GemvConfig)
    shape = sample.config.shape(sample.config.unpacked(args))
    rows = row_class(shape.rows)
    return [{"max_rows": rows, "candidate": i} for i in range(len(target.decode_candidates(replace(shape, rows=rows))))]


def _baseline(args: GemvArgs, config: GemvConfig, tag: CompileTag) -> list[Tensor]:
    """Our norm kernel, the BLAS, and one launch for the activation. The next norm would take the add.

    Inductor writes a quantized weight out first, in one pass.
    """
    args, dtype = config.unpacked(args), named_dtype(config.dtype, args.x.dtype)
    x = (call(args.of_norm, config.norm, tag)[0] if config.norm else args.x).to(dtype)
    written_out = config.quantization.written_out if config.quantization else Tensor.to
    ys = [F.linear(x, written_out(weight, dtype)) for weight in args.weights]
    for a, b in ((getattr(args, a), getattr(args, b)) for a, b in ADAPTERS.values()):
        if a is not None:
            own = named_dtype(config.adapter_dtype, dtype)
            F.linear(F.linear(x.to(own), a.to(own)), b.to(own))
    if not config.activation:
        return ys
    return [ys[0].relu() if args.up is None else ys[0] * ys[-1]]


GEMV = register(
    FusedOp(
        name="gemv",
        kernel="linear_decode",
        args=GemvArgs,
        config=GemvConfig,
        reference=functools.partial(on_matrices, reference),
        implementation=functools.partial(on_matrices, plan.GEMV),
        kernel_ops=(plan.GEMV,),
        why_unsupported=why_tiles_do_not_fit,
        estimate=_estimate,
        autotuning=Autotuning(
            _baseline,
            on_proven_targets=False,  # a timing of one call would miss what overlapping launches gain
            search=Search(_why_never, _has_rule, samples.for_timing, _candidates),
        ),
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
