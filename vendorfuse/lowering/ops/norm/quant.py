"""Quantizing a norm's result to int8 or fp8: the recipe, and what it means in plain PyTorch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vendorfuse.lowering.config import OpConfig, dtype_name
from vendorfuse.torch_compat.tensors import cast_saturates

DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
GROUP_SIZES = (16, 32, 64, 128, 256, 512)  # that the kernel takes
MAX_STEPS = 14  # the kernel takes two more, for the overflow
SMALLEST_SCALE = 1e-30  # of the functional API, so that a row of zeros stays finite

Steps = tuple[tuple[str, float], ...]  # (name, constant), applied in turn to each element

STEPS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "mul": torch.mul,
    "div": torch.div,
    "add": torch.add,
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "reciprocal": lambda x, _: x.reciprocal(),
    "round": lambda x, _: x.round(),
    "floor": lambda x, _: x.floor(),
    "trunc": lambda x, _: x.trunc(),
    "float16": lambda x, _: x.half().to(x.dtype),
    "bfloat16": lambda x, _: x.bfloat16().to(x.dtype),
}
_SCALING = ("mul", "div", "add", "reciprocal")
_LAST_FINITE = {"float8_e4m3fn": 464.0, "float8_e4m3fnuz": 248.0 - 2**-16}  # that round to the largest code


@dataclass(frozen=True)
class QuantConfig(OpConfig):
    """quantized = cast(value_steps(y / factor_steps(amax))), and the stored scale is scale_steps(amax).

    amax is max |y| if `dynamic`, else the static scale, and 1 without one.
    """

    dtype: str
    value_steps: Steps
    factor_steps: Steps = ()
    divides: bool = True  # else y is multiplied by the factor
    dynamic: bool = False
    shares_ties: bool = True  # the gradient of amax, as `amax` does; `max` sends it to one of them
    group: int = 0  # columns that share an amax; 0 for a whole row
    scale_steps: Steps = ()
    scale_dtype: str | None = None  # the scale is returned, if this is set
    scales_by_column: bool = False  # the groups' scales of one row lie a whole column apart
    smooth_divides: bool = False
    keep_unquantized: bool = False

    @property
    def results(self) -> list[str]:
        is_returned = {"quantized": True, "quant_scale": self.scale_dtype, "y": self.keep_unquantized}
        return [name for name in is_returned if is_returned[name]]

    @property
    def may_overflow(self) -> bool:
        """Whether the cast to fp8 may see a value that is too large for it."""
        if self.dtype == "int8":
            return False
        last = itertools.takewhile(lambda step: step[0] not in _SCALING, reversed(self.value_steps))
        largest = torch.finfo(getattr(torch, self.dtype)).max
        return not {"clamp_min", "clamp_max"} <= {name for name, limit in last if abs(limit) <= largest}

    @property
    def overflow_steps(self) -> Steps:
        """What torch's cast does with such a value, as steps for the kernel."""
        if not self.may_overflow:
            return ()
        dtype = getattr(torch, self.dtype)
        return saturation(dtype) if cast_saturates(dtype) else (("nan_above", _LAST_FINITE[self.dtype]),)


def saturation(dtype: torch.dtype) -> Steps:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return ("clamp_min", limits.min), ("clamp_max", limits.max)


def to_nearest(dtype: torch.dtype, dynamic: bool = True, group: int = 0, keep_unquantized: bool = False) -> QuantConfig:
    """The functional API's recipe. Its scales are laid out as `torch._scaled_mm` wants them."""
    limits = saturation(dtype)
    scale = (("div", limits[1][1]), ("clamp_min", SMALLEST_SCALE)) if dynamic else ()
    return QuantConfig(
        dtype_name(dtype), (*limits, ("round", 0)) if dtype == torch.int8 else limits, scale,
        dynamic=dynamic, group=group, scale_steps=scale, scale_dtype="float32" if dynamic else None,
        scales_by_column=bool(group), keep_unquantized=keep_unquantized,
    )  # fmt: skip


def quantize(y: Tensor, static_scale: Tensor | None, quant: QuantConfig) -> dict[str, Tensor]:
    """The quantized values and, if it is wanted, the scale: one for each group, in the last dim."""
    groups = y.unflatten(-1, (y.shape[-1] // quant.group, quant.group)) if quant.group else y.unsqueeze(-2)
    if quant.dynamic:
        amax = groups.abs().amax(-1, True) if quant.shares_ties else groups.abs().max(-1, True).values
    else:
        amax = y.new_ones(()) if static_scale is None else static_scale.to(y.dtype).reshape(())
    factor = _run(quant.factor_steps, amax)
    quantized = _run(quant.value_steps, groups / factor if quant.divides else groups * factor)
    results = {"quantized": quantized.to(getattr(torch, quant.dtype)).flatten(-2)}
    if quant.scale_dtype:
        scale = _run(quant.scale_steps, amax).squeeze(-1).to(getattr(torch, quant.scale_dtype))
        results["quant_scale"] = scale.movedim(-1, 0).contiguous().movedim(0, -1) if quant.scales_by_column else scale
    return results


def _run(steps: Steps, x: Tensor) -> Tensor:
    for name, constant in steps:
        x = STEPS[name](x, constant)
    return x
