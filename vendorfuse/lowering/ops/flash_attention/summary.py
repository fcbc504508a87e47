"""A mask's summary, from which the kernels know the tiles to skip. In the standard layout, it is:

    mask, bias                           stored, with padded rows, unless the mask follows from the runs
    runs      [batch, heads, 3, tokens]  the first key that counts, the one after the last, and how many are unmasked
    key_runs  [batch, heads, 3, slots]   the same of each key's queries
    live      [batch, heads, slots]      whether any query sees the key, if the mask follows from the runs
    shifts    [batch, heads, tokens]     the row's highest mask, if that is far from zero

These are torch's own ops, so Inductor fuses them with whatever builds the mask, and need not store that.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.live_keys import first_and_last, gap_of
from vendorfuse.lowering.ops.attention.reference import allowed, masked
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig, padded_length
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.torch_compat.inductor import in_memory
from vendorfuse.torch_compat.sizes import statically_known_true

MAX_UNSHIFTED = 2.0**10  # leaves a float32 sum with it four decimals


@dataclass(frozen=True)
class SummaryConfig(OpConfig):
    attention: FlashConfig


def summarised(args: FlashArgs, config: FlashConfig) -> FlashArgs:
    """For the standard layout."""
    tokens, slots = args.q.shape[2], args.keys.shape[2]
    mask: Any
    if config.mask_is_runs:
        mask, bias = layouts.unexpanded(args.mask), None
    else:
        args = args._replace(mask=_stored(args.mask, slots), bias=_stored(args.bias, slots))
        mask, bias = (term if term is None else term.detach()[..., :slots] for term in (args.mask, args.bias))
    is_simple = config.mask_is_runs or not _is_shifted(mask, bias, config)
    counts, unmasked, shifts = _by_mask(mask, config) if is_simple else _by_value(mask, bias, config)

    counts, unmasked = (each.expand(*counts.shape[:2], tokens, slots) for each in (counts, unmasked))
    if config.mask_is_runs:
        args = args._replace(mask=None, live=unmasked.any(-2))
    if shifts is not None:
        args = args._replace(shifts=shifts.squeeze(-1).expand(counts.shape[:-1]).contiguous())
    return args._replace(runs=_runs(counts, unmasked), key_runs=_runs(counts.mT, unmasked.mT))


def _by_mask(mask: Tensor, config: FlashConfig) -> tuple[Tensor, Tensor, Tensor | None]:
    """For a boolean mask that hides a key for good. In few ops, since Inductor stores the result of many."""
    unmasked, fill = allowed(mask, config.masking), config.masking.fill
    if fill is None and not config.is_written_out:
        return unmasked, unmasked, None
    # In a row with no key, all of them count: as the mean of the values, or as NaN in all their gradients.
    is_empty = ~unmasked.any(-1, keepdim=True)
    return unmasked | is_empty, unmasked, None if fill is None else is_empty.float() * fill


def _by_value(mask: Any, bias: Any, config: FlashConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Which keys count, which of those the mask leaves as they are, and the shifts."""
    terms = masked((bias if mask is None else mask).new_zeros(1, dtype=torch.float32), mask, bias, config.masking)
    peak = terms.amax(-1, keepdim=True)
    counts = ~(terms < peak - gap_of(config.dtype, mask, bias))
    if not config.is_written_out:
        counts = counts & (peak != -math.inf)
    shifts = torch.where((peak.abs() > MAX_UNSHIFTED) & peak.isfinite(), peak, 0.0)
    unmasked = counts & (shifts == 0)
    if mask is not None:
        unmasked = unmasked & (allowed(mask, config.masking) if mask.dtype == torch.bool else mask == 0)
    return counts, unmasked, shifts


def _is_shifted(mask: Any, bias: Any, config: FlashConfig) -> bool:
    return bias is not None or mask.dtype != torch.bool or config.masking.fill is not None


def _runs(counts: Tensor, unmasked: Tensor) -> Tensor:
    first, last = first_and_last(counts, (-1,))
    return torch.stack([first, last, unmasked.sum(-1, dtype=torch.int32)], -2).contiguous()


def _stored(term: Tensor | None, slots: Any) -> Tensor | None:
    """Inductor would compute a view of it again for each reader."""
    if term is None:
        return None
    term = (term if term.requires_grad else layouts.unexpanded(term)).expand(-1, -1, -1, slots)
    if not statically_known_true(padded_length(slots) == slots):
        term = F.pad(term, (0, padded_length(slots) - slots))
    return term.contiguous() if term.requires_grad else in_memory(term.contiguous())


def standard(args: FlashArgs, config: FlashConfig) -> FlashArgs:
    """From the graph's layouts."""
    terms = {"mask": args.mask, "bias": args.bias}
    if args.runs is not None:
        given = {} if config.mask_is_runs else terms
        return layouts.standard(args._replace(mask=None, bias=None), config.axes)._replace(**given)
    for name, term in terms.items():
        if config.rounds_terms and term is not None and term.is_floating_point():
            terms[name] = term.to(named_dtype(config.dtype, term.dtype))
    return layouts.standard(args._replace(**terms), config.axes)


def names(args: FlashArgs, config: FlashConfig) -> list[str]:
    """Of the arguments that the op's results stand for."""
    is_given = {
        "mask": args.mask is not None and not config.mask_is_runs,
        "bias": args.bias is not None,
        "live": config.mask_is_runs,
        "shifts": _is_shifted(args.mask, args.bias, config),
    }
    return [*(name for name in is_given if is_given[name]), "runs", "key_runs"]


def _reference(args: FlashArgs, config: SummaryConfig) -> list[Tensor]:
    """Of q and the keys it reads only the lengths."""
    found = summarised(standard(args, config.attention), config.attention)
    return [getattr(found, name) for name in names(args, config.attention)]


SUMMARY = register(
    FusedOp(name="mask_summary", kernel="amax", args=FlashArgs, config=SummaryConfig, reference=_reference)
)
