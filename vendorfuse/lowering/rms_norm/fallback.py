"""What `launch` gives, from the definition."""

from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.rms_norm import autograd, definition
from vendorfuse.lowering.rms_norm.variant import Arguments, RMSNorm


def forward(*inputs: Any) -> list[Tensor]:
    *args, keeps_statistics, encoded, _ = inputs
    variant = RMSNorm.decode(encoded)
    found = definition.forward(Arguments(*args), variant)
    if quant := variant.quant:
        found["codes"] = found["codes"].view(torch.int8)
        if quant.scales_by_column:
            found["code_scale"] = found["code_scale"].movedim(-1, 0)
    return [gradients.dense(found[name]) for name in variant.stored(keeps_statistics)]


def backward(
    h: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    scale: Tensor, mean: Tensor | None, root: Tensor | None, dys: list[Tensor], dsum: Tensor | None, eps: float,
    dx_dtype: torch.dtype, dresidual_dtype: torch.dtype | None, needs_dgate: bool, needs_dw: bool, needs_db: bool,
    encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    tensors = {"x": h.float(), "gate": gate, "weight": weight, "bias": bias}
    with gradients.inside_op():
        found = autograd.through_definition(tensors, dys, dsum, eps, RMSNorm.decode(encoded))
    wanted = {"x": True, "residual": dresidual_dtype, "gate": needs_dgate, "weight": needs_dw, "bias": needs_db}
    dtypes = {"x": dx_dtype, "residual": dresidual_dtype}
    return [gradients.dense(found[name], dtypes.get(name)) for name in wanted if wanted[name]]
