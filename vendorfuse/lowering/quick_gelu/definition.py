"""QuickGELU in plain PyTorch: its meaning, its fallback and its test oracle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vendorfuse.lowering.fused_op import Input, Probe, Variant
from vendorfuse.lowering.layout import as_rows, dim_order, permuted
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target

SLOPE = 1.702


@dataclass(frozen=True)
class QuickGELU(Variant):
    """x * sigmoid(1.702 x) in fp32, rounded once."""

    op = "quick_gelu"
    kernel = "quick_gelu"

    def why_slow(self, target: Target, tensors: Sequence[Tensor]) -> str | None:
        rows = as_rows(permuted(tensors[0], self.order or dim_order(tensors[0])), elementwise=True)
        return None if rows else "its input needs a copy: three strides do not describe it"

    def splits(self, tensors: Sequence[Tensor]) -> Iterator[Split]:
        return (Split((dim,), dim) for dim in range(tensors[0].dim()))

    def miniatures(self, tensors: Sequence[Tensor]) -> list[Probe]:
        return [Probe(QuickGELU(self.dtype), (Input((7, 1304), tensors[0].dtype),))]


def forward(x: Tensor, dtype: torch.dtype) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.sigmoid(SLOPE * wide)).to(dtype)
