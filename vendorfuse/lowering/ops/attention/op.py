"""The record of attention, and the layout around its kernels."""

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.layout import alignment, contiguous, is_aligned, same_shape, with_dense_rows
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.attention import layouts, live_keys, plan, reference, samples
from vendorfuse.lowering.ops.attention.config import AttentionArgs, AttentionConfig
from vendorfuse.lowering.ops.linear.op import why_tiles_do_not_fit
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint

MAX_UNMASKED_BYTES = 50e6  # on an H200, cuDNN is level with us at 34 MB, and up to 14% faster at 67


def _standard(args: AttentionArgs, config: AttentionConfig) -> AttentionArgs:
    """With room for the result."""
    if args.cos is not None and args.cos.is_complex():
        cos, sin = torch.view_as_real(args.cos.resolve_conj()).unbind(-1)
        args = args._replace(cos=cos, sin=sin)
    args, axes = layouts.standard(args, config.axes), config.axes
    shape, order = (*args.q.shape[:3], axes.value_width), (0, 2, 1, 3) if config.tokens_outer else (0, 1, 2, 3)
    dtype = named_dtype(config.dtype, args.q.dtype)
    return args._replace(out=torch.empty_permuted(shape, order, dtype=dtype, device=args.q.device))


def _reference(args: AttentionArgs, config: AttentionConfig) -> list[Tensor]:
    args = _standard(args, config)
    reference.attention(args, config)
    return [layouts.as_in_graph(args.out, config.axes)]


def _implementation(args: AttentionArgs, config: AttentionConfig, tag: CompileTag) -> list[Tensor]:
    args = _standard(args, config)
    with_rows = "q", "k", "v", "keys", "values"
    args = args._replace(**{name: with_dense_rows(getattr(args, name)) for name in with_rows})
    args = args._replace(**{name: contiguous(getattr(args, name)) for name in ("q_weight", "k_weight", "sinks")})
    if args.cos is not None and not same_shape(args.cos.stride(), args.sin.stride()):
        args = args._replace(cos=args.cos.contiguous(), sin=args.sin.contiguous())
    if args.first is None and has_live_keys(args, config):
        first, last = live_keys.bounds(args.mask, args.bias, config.masking, config.dtype)
        args = args._replace(first=first, last=last)
    plan.DECODE(args, config, tag)
    return [layouts.as_in_graph(args.out, config.axes)]


def has_live_keys(args: AttentionArgs, config: AttentionConfig) -> bool:
    """Whether it has a mask that tells the slots apart."""
    return args.mask is not None and "s" in dict(config.axes.layouts)["mask"]


def _estimate(args: AttentionArgs, config: AttentionConfig, target: Target, trains: bool) -> float | str:
    if not target.fuses_attention:
        return f"its kernel has not been timed on {target.name}"
    caches = _standard(args, config).caches
    if "float32" in config.dtype or any(cache.dtype == torch.float32 for cache in caches):
        return "in float32 its kernel cannot use the tensor cores"
    if not all(is_aligned(cache) and alignment(hint(cache.shape[3]), hint(cache.stride(2))) == 8 for cache in caches):
        return "its keys or values do not start at multiples of 16 bytes, so its loads would be narrow"
    is_plain_sdpa = config.empty_is_zero and args.mask is None and args.key_cache is None
    is_long = sum(hint(cache.numel()) * cache.itemsize for cache in caches) > MAX_UNMASKED_BYTES
    if is_plain_sdpa and is_long and config.axes.width <= 128:
        return "with no mask and so many keys, torch's own kernels are faster"
    return 1.0


ATTENTION = register(
    FusedOp(
        name="attention",
        kernel="attention_decode",
        args=AttentionArgs,
        config=AttentionConfig,
        reference=_reference,
        implementation=_implementation,
        kernel_ops=(plan.DECODE,),
        why_unsupported=why_tiles_do_not_fit,
        estimate=_estimate,
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
