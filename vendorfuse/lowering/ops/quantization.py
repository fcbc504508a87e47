"""How a quantized weight is stored, and its meaning in plain PyTorch. `kernels/linear/weights.py` reads it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan


@dataclass(frozen=True)
class Quantization(OpConfig):
    """A weight of [out, in] is (code + offset - zero) * scale. It may lack the zero points, the scales or both."""

    codes: str  # a dtype of one byte. Or "int4" or "uint4": then each byte holds two neighbours in a row
    high_first: bool = False  # which half of a byte has the earlier one
    offset: int = 0
    factor: float = 1.0  # a scale that is a constant
    block_rows: int = 1  # that share a scale and a zero point; 0 for all
    group: int = 0  # the columns that share them; 0 for all
    blocks_by_column: bool = False  # the scales and zero points lie as [in, out]
    scales_product: bool = False  # the scale is applied after the product, which is rounded first
    adds_zero: bool = False  # the weight is (code + offset) * scale + zero

    @property
    def bits(self) -> int:
        return 4 if self.codes.endswith("int4") else 8

    def blocks(self, width: int, depth: int) -> tuple[int, int]:
        """How many there are along each axis of a weight."""
        return cdiv(width, self.block_rows or width), depth // (self.group or depth)

    def linear(self, x: Tensor, weight: Tensor, scale: Any, zero: Any, bias: Tensor | None) -> Tensor:
        """Scales and zero points may have any shape, or be None. A stack of weights has one for each row of x.

        It works in place, as an LM head is large.
        """
        w = self.decoded(weight).add_(self.offset)
        if zero is not None and not self.adds_zero:
            w -= self._for_each(zero, w)
        w *= self.factor
        if self.scales_product:
            y = _linear(x, w, None) * self._for_each(scale, w)[..., 0]
            return (y if bias is None else y + bias).to(x.dtype)
        if scale is not None:
            w *= self._for_each(scale, w)
        if self.adds_zero:
            w += self._for_each(zero, w)
        return _linear(x, w, bias)

    def written_out(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The least that it costs to make a float of each code. The values mean nothing."""
        stored = as_bytes(weight)
        return stored.to(dtype) if self.bits == 8 else stored[..., None].expand(-1, -1, 2).to(dtype).flatten(1)

    def decoded(self, weight: Tensor) -> Tensor:
        """Its codes, in float32."""
        stored = as_bytes(weight)
        if self.bits == 8:
            return stored.view(getattr(torch, self.codes)).float()
        halves = [stored & 15, stored >> 4 & 15]
        codes = torch.stack(halves[::-1] if self.high_first else halves, -1).flatten(-2)
        return (codes ^ 8).float() - 8 if self.codes == "int4" else codes.float()

    def _for_each(self, values: Tensor, w: Tensor) -> Tensor:
        """A block's value for each of its weights."""
        *stack, width, depth = w.shape
        rows, groups = self.blocks(width, depth)
        matrix = values.reshape(-1, groups, rows).mT if self.blocks_by_column else values.reshape(-1, rows, groups)
        repeated = matrix.float()[:, :, None, :, None].expand(-1, -1, self.block_rows or width, -1, depth // groups)
        return repeated.reshape(*stack, -1, depth)[..., :width, :]


def _linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    if w.dim() == 2:
        return F.linear(x, w.to(x.dtype), bias)
    y = (w.to(x.dtype) @ x[..., None]).squeeze(-1)
    return y if bias is None else y + bias


def as_bytes(weight: Tensor) -> Tensor:
    """A view. Triton refuses even a pointer to fp8 on a card that cannot convert it."""
    return weight if weight.dtype in (torch.int8, torch.uint8) else weight.view(torch.uint8)


def kernel_constants(found: Quantization | None, depth: int, settings: GemmPlan, target: Target) -> dict[str, Any]:
    from vendorfuse.kernels.linear import weights

    if found is None:
        return {"CODES": None, "PACKED": 1} | dict.fromkeys(
            ("CODE_OFFSET", "CODE_FACTOR", "FORMAT", "BLOCK_ROWS", "GROUP", "RUN"), 0
        )
    flags = (
        (weights.HIGH_FIRST, found.high_first),
        (weights.SCALES_PRODUCT, found.scales_product),
        (weights.ADDS_ZERO, found.adds_zero),
        (weights.BLOCKS_BY_COLUMN, found.blocks_by_column),
        (weights.CONVERTS, found.codes == "float8_e4m3fn" and found.codes in target.converts_to),
        (weights.PERMUTES, target.runs_ptx and settings.tile.rows == 1),  # tensor cores take bytes in twos
    )
    return {
        "CODES": found.codes,
        "PACKED": 8 // found.bits,
        "CODE_OFFSET": found.offset,
        "CODE_FACTOR": found.factor,
        "FORMAT": sum(flag.value for flag, is_set in flags if is_set),
        "BLOCK_ROWS": found.block_rows,
        "GROUP": found.group or depth,
        "RUN": math.gcd(found.group, settings.depth, depth // settings.parts) if found.group else settings.depth,
    }
