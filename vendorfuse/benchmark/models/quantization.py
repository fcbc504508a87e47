"""Weight-only quantisation, through torchao or spelled in plain PyTorch."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vendorfuse.benchmark.models.packages import imported

GROUP = 128  # of int4 weights that share a scale
_UNPACKED = ("Int8Tensor", "Float8Tensor")  # torchao's, with one weight in each element


class QuantizedLinear(nn.Module):
    """Holds `qweight` and `scales`. Models read a linear's `weight` for its dtype, so that stays a float."""

    qweight: Tensor
    scales: Tensor

    def __init__(self, qweight: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("qweight", qweight)
        self.register_buffer("scales", scales)
        self.bias = bias


class Int8Linear(QuantizedLinear):
    """As in gpt-fast: a cast of the weight, and a scale for each row after the product."""

    def __init__(self, linear: nn.Linear) -> None:
        values, scales = _rounded(linear.weight, largest=127)
        super().__init__(values.to(torch.int8), scales, linear.bias)

    @property
    def weight(self) -> Tensor:
        return self.qweight.to(self.scales.dtype) * self.scales[:, None]

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.qweight.to(x.dtype)) * self.scales
        return y if self.bias is None else y + self.bias


class Int4Linear(QuantizedLinear):
    """Two weights in a byte, the first in its low half, each with 8 added."""

    def __init__(self, linear: nn.Linear) -> None:
        values, scales = _rounded(linear.weight.unflatten(1, (-1, GROUP)), largest=7)
        nibbles = (values.flatten(1) + 8).to(torch.uint8)
        super().__init__(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales, linear.bias)

    @property
    def weight(self) -> Tensor:
        rows = self.qweight.shape[0]
        nibbles = torch.stack([self.qweight & 15, self.qweight >> 4], -1).view(rows, -1, GROUP)
        return ((nibbles.to(self.scales.dtype) - 8) * self.scales[..., None]).view(rows, -1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


PLAIN = {"int8-cast": Int8Linear, "int4-packed": Int4Linear}


def _rounded(weight: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Whole numbers up to `largest`, and a scale for each run along the last dim."""
    weight = weight.detach()
    scales = (weight.abs().amax(-1) / largest).clamp(min=torch.finfo(weight.dtype).tiny)
    return (weight.float() / scales[..., None]).round().clamp(-largest, largest), scales


def quantize(model: nn.Module, linears: Collection[nn.Linear], kind: str) -> None:
    """In place. As in torchao, int4 passes over a linear whose width is not a whole number of groups."""
    group = GROUP if kind.startswith("int4") else 1
    chosen = {linear for linear in linears if linear.in_features % group == 0 and linear is not model}
    if not chosen:
        raise LookupError("it holds no nn.Linear" + (f" whose width is a multiple of {group}" if group > 1 else ""))
    if kind not in PLAIN:
        ao = imported("torchao.quantization")
        ao.quantize_(model, _torchao_config(ao, kind), filter_fn=lambda module, _: module in chosen)
        return
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in chosen:
            model.set_submodule(name, PLAIN[kind](module).train(module.training))


def _torchao_config(ao: Any, kind: str) -> Any:
    """By default a config turns on `coordinate_descent_tuning` for the whole process, and so for every contender."""
    if kind == "int4":  # the layout of torch's own kernel; the default one needs the package mslk
        return ao.Int4WeightOnlyConfig(GROUP, int4_packing_format="tile_packed_to_4d", set_inductor_config=False)
    return (ao.Int8WeightOnlyConfig if kind == "int8" else ao.Float8WeightOnlyConfig)(set_inductor_config=False)


def dequantized(tensor: Any) -> Tensor:
    """The floats that one of torchao's tensors stands for, which `to` does not give. Any other tensor stays."""
    if not type(tensor).__module__.startswith("torchao."):
        return tensor
    if type(tensor).__name__ in _UNPACKED:
        return tensor.dequantize(torch.float32)
    # A packed layout has no `dequantize`, and only its kernel can read it.
    return F.linear(torch.eye(tensor.shape[1], dtype=tensor.dtype, device=tensor.device), tensor).T.contiguous()
