"""A per-head RMSNorm and the rotary embedding in plain PyTorch: their meaning, fallback and test oracle."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.fused_op import Input, Probe, Roundings, Variant, few_rows, named_dtype, rounded
from vendorfuse.lowering.rms_norm import Arguments, RMSNorm
from vendorfuse.lowering.rms_norm import definition as norm
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat import hint

WIDEST_HEAD = 1024


@dataclass(frozen=True)
class Rope(Variant):
    """With n = rms_norm(x), whose first two stretches of `half` columns are n1 and n2:

    y = cat(n1 * cos - n2 * sin, n2 * cos + n1 * sin, the rest of n).
    The tables have `half` columns, or `half` for each of the two.
    """

    op = "rope"
    kernel = "rope_forward"

    half: int = 0
    permutation: tuple[int, ...] | None = None  # of x's dims, between the norm and the rotation
    offset: float = 0.0
    roundings: Roundings = ()

    def why_slow(self, target: Target, tensors: Sequence[Tensor]) -> str | None:
        return None if hint(tensors[0].stride(-1)) == 1 else "the normalised axis is not innermost in memory"

    def why_too_large(self, target: Target, tensors: Sequence[Any]) -> str | None:
        *leading, width = tensors[0].shape
        return target.why_too_many(math.prod(leading), held=width)

    def splits(self, tensors: Sequence[Any]) -> Iterator[Split]:
        rank = tensors[0].dim()
        for dim, source in enumerate((self.permutation or range(rank))[:-1]):
            yield Split((source, None, dim - rank, dim - rank), dim)

    def miniatures(self, tensors: Sequence[Any]) -> list[Probe]:
        x, weight, *tables = tensors[:4]
        width = hint(x.shape[-1])
        tokens = few_rows(4 * width)
        arguments = (
            Input((tokens, 4, width), x.dtype), None if weight is None else Input((width,), weight.dtype),
            *(Input((tokens, 1, hint(table.shape[-1])), table.dtype, trained=False) for table in tables), 1e-6,
        )  # fmt: skip
        return [Probe(replace(self, order=None, permutation=None), arguments)]


def forward(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, variant: Rope) -> Tensor:
    """For an x that is already permuted."""
    at = functools.partial(rounded, variant.roundings, "rotated")
    wide, half = x.to(torch.promote_types(x.dtype, torch.float32)), variant.half
    n = norm.forward(
        Arguments(wide, weight=weight, eps=eps), RMSNorm(offset=variant.offset, roundings=variant.roundings)
    )
    n1, n2, rest = n["y"].split([half, half, x.shape[-1] - 2 * half], -1)
    first = at(n1 * cos[..., :half]) - at(n2 * sin[..., :half])
    second = at(n2 * cos[..., -half:]) + at(n1 * sin[..., -half:])
    return torch.cat([first, second, rest], -1).to(named_dtype(variant.dtype, x.dtype))
