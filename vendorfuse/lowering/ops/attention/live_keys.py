"""For each sequence, the first slot that a mask lets count and the one after the last. Attention reads no others.

These are torch's own ops, so Inductor fuses them with whatever builds the mask.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Float, Mask
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.config import Axes, Masking
from vendorfuse.lowering.ops.attention.reference import allowed, masked
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.torch_compat.inductor import in_memory
from vendorfuse.torch_compat.sizes import is_static

# A key is hidden if its mask lies this far below its row's highest, which is beyond any score. -1e9 does.
GAP = 2.0**29
FLOAT16_GAP = 60000.0  # its lowest number is -65504
NOWHERE = 2**30  # where an empty run starts


class LiveKeysArgs(NamedTuple):
    mask: Mask
    bias: Float = None


@dataclass(frozen=True)
class LiveKeysConfig(OpConfig):
    axes: Axes
    masking: Masking
    dtype: str


def gap_of(dtype: str, *terms: Any) -> float:
    """For scores of this dtype, under this mask and bias."""
    return FLOAT16_GAP if dtype == "float16" or any(term.dtype == torch.float16 for term in present(terms)) else GAP


def bounds(mask: Tensor, bias: Tensor | None, masking: Masking, dtype: str) -> list[Tensor]:
    """For the standard layout. A row that is filled throughout with one finite number weighs all its keys alike."""
    if mask.dtype == torch.bool and masking.fill is None and bias is None:
        is_live = allowed(mask, masking)
    else:
        terms = masked(mask.new_zeros(1, dtype=torch.float32), mask, bias, masking)
        is_live = ~((terms < terms.amax(-1, keepdim=True) - gap_of(dtype, mask, bias)) | (terms == -math.inf))
    return first_and_last(is_live, (1, 2, 3))


def first_and_last(counts: Tensor, dims: tuple[int, ...]) -> list[Tensor]:
    """Along the last dim, the first position that counts and the one after the last. `dims` are reduced."""
    # With dynamic or huge sizes Inductor computes positions in int64, and its int32 reductions of them do not build.
    is_small = all(map(is_static, counts.shape)) and counts.numel() < NOWHERE
    at = torch.arange(counts.shape[-1], dtype=torch.int32 if is_small else torch.int64, device=counts.device)
    return [torch.where(counts, at, NOWHERE).amin(dims).int(), torch.where(counts, at + 1, 0).amax(dims).int()]


def reference(args: LiveKeysArgs, config: LiveKeysConfig) -> list[Tensor]:
    """After the bounds come its arguments, stored. Inductor would compute a view of one again for each reader."""
    stored = LiveKeysArgs(*(in_memory(term.contiguous()) for term in present(args)))
    mask, bias = layouts.standard(stored, config.axes)
    return [*bounds(mask, bias, config.masking, config.dtype), *present(stored)]


LIVE_KEYS = register(
    FusedOp(name="live_keys", kernel="amax", args=LiveKeysArgs, config=LiveKeysConfig, reference=reference)
)
