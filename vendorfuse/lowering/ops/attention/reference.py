"""Attention in plain PyTorch, for tensors in the standard layout."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.config import named_dtype, rounded
from vendorfuse.lowering.ops.attention.config import AttentionArgs, AttentionConfig, HeadConfig, Masking
from vendorfuse.lowering.ops.norm import reference as norm
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig


def attention(args: AttentionArgs, config: AttentionConfig) -> list[Tensor]:
    """Into `out`."""
    dtype, (keys, values) = named_dtype(config.dtype, args.q.dtype), args.caches
    if args.key_cache is not None:
        _write(keys, _prepared(args.k, args.k_weight, config.k, args, config), args.position, config)
        _write(values, args.v, args.position, config)
    q = _prepared(args.q, args.q_weight, config.q, args, config)
    q, keys, values = (operand.to(dtype).float() for operand in (q, keys, values))
    scores = masked(scores_of(q, keys, config.scale, config.cap), args.mask, args.bias, config.masking)
    args.out.copy_(weighted(scores, args.sinks, values, config.empty_is_zero))
    return []


def scores_of(q: Tensor, keys: Tensor, scale: float, cap: float | None) -> Tensor:
    scores = (q.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT).flatten(1, 2) * scale
    return scores if cap is None else scores.tanh() * cap


def weighted(scores: Tensor, sinks: Tensor | None, values: Tensor, empty_is_zero: bool) -> Tensor:
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    if empty_is_zero:
        is_empty = scores.amax(-1, keepdim=True) == -math.inf
        weights = scores.masked_fill(is_empty, 0.0).softmax(-1).masked_fill(is_empty, 0.0)
    else:
        weights = scores.softmax(-1)
    return (weights[..., : values.shape[2]].unflatten(1, (values.shape[1], -1)) @ values[:, :, None]).flatten(1, 2)


def allowed(mask: Tensor, masking: Masking) -> Tensor:
    """For a boolean mask. Inductor can fail on a comparison of one with a constant."""
    return ~mask if masking.inverted else mask


def masked(scores: Tensor, mask: Tensor | None, bias: Tensor | None, masking: Masking) -> Tensor:
    fill = masking.fill_value
    if mask is not None and masking.added:
        return scores + torch.where(
            allowed(mask, masking), scores.new_zeros(()) if bias is None else bias.float(), fill
        )
    if bias is not None and not masking.bias_last:
        scores = scores + bias
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask
    elif mask is not None:
        scores = torch.where(allowed(mask, masking), scores, fill)
    return scores + bias if bias is not None and masking.bias_last else scores


def _prepared(x: Tensor, weight: Any, head: HeadConfig, args: AttentionArgs, config: AttentionConfig) -> Tensor:
    at, half, x = functools.partial(rounded, head.roundings), head.half, x.float()
    if head.eps is not None:
        norm_config = NormConfig(offset=head.offset, roundings=head.roundings)
        x = norm.steps(NormArgs(x, weight=weight, eps=head.eps), norm_config)["y"]
    if not half:
        return x
    column = torch.arange(2 * half, device=x.device)
    if config.interleaved:
        partner, pair, is_first = column ^ 1, column // 2, column % 2 == 0
    else:
        partner, pair, is_first = (column + half) % (2 * half), column % half, column < half
    cos, sin = (table[:, None, :, pair if table.shape[-1] == half else column] for table in (args.cos, args.sin))
    cross = at("rotated", x[..., partner] * sin)
    turned = at("sum", at("rotated", x[..., column] * cos) + torch.where(is_first, -cross, cross))
    return torch.cat([turned, x[..., 2 * half :]], -1)


def _write(cache: Tensor, new: Tensor, position: Tensor, config: AttentionConfig) -> None:
    batch, heads, slots, width = cache.shape
    tokens = config.axes.tokens
    if config.consecutive:
        position = position + torch.arange(tokens, device=position.device)
    if config.wraps:
        position = torch.where(position < 0, position + slots, position)
    shape = batch, heads, tokens, width
    cache.scatter_(2, position.long()[:, None, :, None].expand(shape), new.to(cache.dtype).expand(shape))
