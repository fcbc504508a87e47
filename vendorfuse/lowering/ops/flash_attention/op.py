"""The record of attention for many queries, and the layout around its kernels."""

from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import in_order
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.config import MAX_WIDTH
from vendorfuse.lowering.ops.flash_attention import autograd, plan, reference, samples, summary
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig
from vendorfuse.lowering.ops.linear.op import why_tiles_do_not_fit
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.flash import FlashShape
from vendorfuse.lowering.targets.plans import power_of_two


def _reference(args: FlashArgs, config: FlashConfig) -> list[Tensor]:
    out = reference.attention(summary.standard(args, config), config).to(named_dtype(config.dtype, args.q.dtype))
    return [layouts.as_in_graph(in_order(out, plan.TOKENS_OUTER) if config.tokens_outer else out, config.axes)]


def _implementation(args: FlashArgs, config: FlashConfig, tag: CompileTag) -> list[Tensor]:
    args = summary.standard(args, config)
    # Sequences or heads may share them, but each has its own gradient, and TMA would read zeros past the first.
    keys, values = (shared.expand(args.q.shape[0], config.axes.heads, -1, -1) for shared in (args.keys, args.values))
    args = args._replace(keys=keys, values=values)
    if args.runs is None and (args.mask is not None or args.bias is not None):
        args = summary.summarised(args, config)
    return [layouts.as_in_graph(autograd.run(args, config, tag), config.axes)]


def _why_unsupported(args: FlashArgs, config: FlashConfig, target: Target) -> str | None:
    if max(config.axes.width, config.axes.value_width) > MAX_WIDTH:
        return f"its heads are more than {MAX_WIDTH} wide"
    return why_tiles_do_not_fit(args[:3], config, target)


def _why_sdpa_is_faster(
    target: Target, shape: FlashShape, is_triangular: bool, has_mask: bool, trains: bool
) -> str | None:
    """Or may be, with a dense mask. Tuned, the kernels are ahead of it even under a mask that hides nothing."""
    if not has_mask:
        return "with a bias and no mask to skip by, torch's own kernels are faster"
    if not target.has_tuned_flash(shape):
        # Half the work makes up for untuned tiles, but perhaps not for wide heads, or against Blackwell's cuDNN.
        is_safe = is_triangular and shape.width <= 128 and (target.family or target.name) != "sm100"
        return None if is_safe else f"its kernel has not been timed on {target.name} for such a mask and such heads"
    # At a width of 96 and with nothing to skip, they are still 14% ahead.
    if trains and not is_triangular and 3 * power_of_two(shape.width) > 4 * shape.width:
        return f"its mask may hide nothing, and its backward would pad each head from {shape.width} columns"
    return None


def _estimate(args: FlashArgs, config: FlashConfig, target: Target, trains: bool) -> float | str:
    if not target.fuses_attention:
        return f"its kernel has not been timed on {target.name}"
    if config.dtype == "float32":
        return "in float32 its kernel cannot use the tensor cores"
    if config.is_written_out or config.replaces_strided_mask:  # all the scores would be written to memory
        return 1.0
    shape = plan.shape_of(layouts.standard(args, config.axes), config)
    return _why_sdpa_is_faster(target, shape, config.mask_is_triangular, args.mask is not None, trains) or 1.0


FLASH_ATTENTION = register(
    FusedOp(
        name="flash_attention",
        kernel="attention_forward",
        args=FlashArgs,
        config=FlashConfig,
        reference=_reference,
        implementation=_implementation,
        kernel_ops=(plan.FORWARD, plan.BACKWARD),
        has_backward=True,
        why_unsupported=_why_unsupported,
        estimate=_estimate,
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
