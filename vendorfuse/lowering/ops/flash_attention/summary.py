"""A mask's summary, from which the kernels know the tiles to skip. In the standard layout, it is:

    runs      [batch, heads, 3, tokens]  the first key that counts, the one after the last, and how many are unmasked
    key_runs  [batch, heads, 3, slots]   the same of each key's queries
    live      [batch, heads, slots]      whether any query sees the key, if the mask follows from the runs
    shifts    [batch, heads, tokens]     the row's highest mask, if that is far from zero

These are torch's own ops, so Inductor fuses them with whatever builds the mask, and need not store that.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.live_keys import gap_of
from vendorfuse.lowering.ops.attention.reference import allowed, masked
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.torch_compat.inductor import in_memory

MAX_UNSHIFTED = 2.0**10  # leaves a float32 sum with it four decimals


@dataclass(frozen=True)
class SummaryConfig(OpConfig):
    attention: FlashConfig


def summarised(args: FlashArgs, config: FlashConfig) -> FlashArgs:
    """For the standard layout."""
    mask, bias = (term if term is None else layouts.unexpanded(term.detach()) for term in (args.mask, args.bias))
    terms = masked(args.q.new_zeros(1, dtype=torch.float32), mask, bias, config.masking)
    shape = *terms.shape[:2], args.q.shape[2], args.keys.shape[2]
    if mask is None:
        unmasked = torch.ones_like(terms, dtype=torch.bool)
    else:
        unmasked = allowed(mask, config.masking) if mask.dtype == torch.bool else mask == 0
    if config.mask_is_runs:
        args = args._replace(live=unmasked.expand(shape).any(-2))

    if not _is_shifted(args, config):
        # Written out, a row with no key is NaN, and so are the gradients of all the values.
        counts = unmasked | ~unmasked.any(-1, keepdim=True) if config.is_written_out else unmasked
    else:
        peak = terms.amax(-1, keepdim=True)
        counts = ~(terms < peak - gap_of(config.dtype, mask, bias))
        if not config.is_written_out:
            counts = counts & (peak != -math.inf)
        shifts = torch.where((peak.abs() > MAX_UNSHIFTED) & peak.isfinite(), peak, 0.0)
        unmasked = unmasked & counts & (shifts == 0)
        args = args._replace(shifts=shifts.squeeze(-1).expand(shape[:-1]).contiguous())
    counts, unmasked = counts.expand(shape), unmasked.expand(shape)
    return args._replace(runs=_runs(counts, unmasked), key_runs=_runs(counts.mT, unmasked.mT))


def _is_shifted(args: FlashArgs, config: FlashConfig) -> bool:
    return args.bias is not None or args.mask.dtype != torch.bool or config.masking.fill is not None


def _runs(counts: Tensor, unmasked: Tensor) -> Tensor:
    length = counts.shape[-1]
    at = torch.arange(length, dtype=torch.int32, device=counts.device)
    first, last = torch.where(counts, at, length).amin(-1), torch.where(counts, at + 1, 0).amax(-1)
    return torch.stack([first, last, unmasked.sum(-1, dtype=torch.int32)], -2).contiguous()


def with_rounded_terms(args: FlashArgs, config: FlashConfig) -> FlashArgs:
    terms = {name: getattr(args, name) for name in ("mask", "bias") if config.rounds_terms}
    floats = {name: term for name, term in terms.items() if term is not None and term.is_floating_point()}
    return args._replace(**{name: term.to(named_dtype(config.dtype, term.dtype)) for name, term in floats.items()})


def _stored(term: Tensor) -> Tensor:
    """Inductor would compute a view of it again for each reader."""
    if term.requires_grad:
        return term.contiguous()
    return in_memory(layouts.unexpanded(term).contiguous()).expand(term.shape)


def names(args: FlashArgs, config: FlashConfig) -> list[str]:
    """Of the arguments that the op's results stand for."""
    is_given = {
        "mask": args.mask is not None and not config.mask_is_runs,
        "bias": args.bias is not None,
        "live": config.mask_is_runs,
        "shifts": _is_shifted(args, config),
    }
    return [*(name for name in is_given if is_given[name]), "runs", "key_runs"]


def _reference(args: FlashArgs, config: SummaryConfig) -> list[Tensor]:
    """Of q and the keys it reads only the lengths."""
    wanted, args = names(args, config.attention), with_rounded_terms(args, config.attention)
    stored = {name: _stored(getattr(args, name)) for name in ("mask", "bias") if name in wanted}
    found = summarised(layouts.standard(args._replace(**stored), config.attention.axes), config.attention)
    return present(stored.get(name, getattr(found, name)) for name in wanted)


SUMMARY = register(
    FusedOp(name="mask_summary", kernel="amax", args=FlashArgs, config=SummaryConfig, reference=_reference)
)
