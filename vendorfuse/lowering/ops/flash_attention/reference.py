"""The kernel ops in plain PyTorch, for tensors in the standard layout."""

import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.ops.attention.reference import masked, scores_of, weighted
from vendorfuse.lowering.ops.flash_attention.config import BackwardArgs, FlashArgs, FlashConfig, padded_length

LOG2_E = 1 / math.log(2)


def attention(args: FlashArgs, config: FlashConfig) -> Tensor:
    """In float32."""
    return _attend(args, config, _scores(args, config))


def forward(args: FlashArgs, config: FlashConfig) -> list[Tensor]:
    scores = _scores(args, config)
    out = _attend(args, config, scores)
    if not config.saves:
        return [out]
    lse = _shifted(scores, args).logsumexp(-1) * LOG2_E
    if args.sinks is not None:
        lse = torch.logaddexp2(lse, sinks_in_base_2(args))
    rest = out - out.to(args.q.dtype)
    return [out, rest, lse if config.is_written_out else lse.masked_fill(lse == -math.inf, math.inf)]


def backward(args: BackwardArgs, config: FlashConfig) -> list[Any]:
    def run(q: Tensor, keys: Tensor, values: Tensor, added: Tensor) -> list[Tensor]:
        own = args._replace(q=q, keys=keys, values=values)
        return [_attend(own, config, _scores(own, config) + added[..., : keys.shape[2]])]

    zeros = args.q.new_zeros((*args.q.shape[:3], padded_length(args.keys.shape[2])), dtype=torch.float32)
    in_parts = (tensor.float().repeat_interleave(config.parts, 1) for tensor in (args.keys, args.values))
    *found, dscores = gradients.by_reference(run, [args.q.float(), *in_parts, zeros], [args.dout.float()])
    delta = ((args.out.float() + args.rest) * args.dout).sum(-1)
    return [*found, delta, *([dscores] if config.scores_gradient else [])]


def sinks_in_base_2(args: FlashArgs | BackwardArgs) -> Tensor:
    """On the scale of `lse`."""
    return _shifted(args.sinks.float()[:, None, None], args).squeeze(-1).clamp(max=1e38) * LOG2_E


def _shifted(scores: Tensor, args: FlashArgs | BackwardArgs) -> Tensor:
    return scores if args.shifts is None else scores - args.shifts[..., None]


def _rounded(operand: Tensor, config: FlashConfig) -> Tensor:
    """To the products' dtype. Its gradient is not rounded."""
    wide = operand.float()
    narrow = operand.detach().to(named_dtype(config.dtype, operand.dtype))
    return wide if narrow.dtype == operand.dtype else wide - wide.detach() + narrow


def _scores(args: Any, config: FlashConfig) -> Tensor:
    scores = scores_of(_rounded(args.q, config), _rounded(args.keys, config), config.scale, config.cap)
    mask, bias = (term if term is None else term[..., : scores.shape[-1]] for term in (args.mask, args.bias))
    if args.live is not None:
        first, last, unmasked = args.runs[..., None].unbind(2)
        slot = torch.arange(args.keys.shape[2], device=args.q.device)
        mask = (slot >= first) & (slot < last) & (unmasked > 0) & args.live[:, :, None]
        mask = ~mask if config.masking.inverted else mask
    return masked(scores, mask, bias, config.masking)


def _attend(args: Any, config: FlashConfig, scores: Tensor) -> Tensor:
    return weighted(scores, args.sinks, _rounded(args.values, config), empty_is_zero=not config.is_written_out)
