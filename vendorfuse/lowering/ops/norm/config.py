"""The arguments and options of a row norm. `reference.steps` spells out what each does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vendorfuse.lowering.args import Activation, Float, Number
from vendorfuse.lowering.config import DimOrder, OpConfig, Roundings
from vendorfuse.lowering.ops.norm.quant import QuantConfig


class NormArgs(NamedTuple):
    x: Activation
    residual: Activation = None
    gate: Activation = None  # never together with a residual
    weight: Float = None
    bias: Float = None
    branch_weight: Float = None
    smooth: Float = None
    static_scale: Float = None
    # A modulation's. Each has x's last dim, and broadcasts along the others.
    mod_gate: Activation = None  # of x, before the add
    x2: Activation = None  # a second branch, which joins the residual before x does
    mod_gate2: Activation = None
    mod_scale: Activation = None
    mod_shift: Activation = None
    mod_scale2: Activation = None  # for y2, a second result of the same norm
    mod_shift2: Activation = None
    eps: Number = 0.0


MODULATION_ARGS = ("mod_gate", "x2", "mod_gate2", "mod_scale", "mod_shift", "mod_scale2", "mod_shift2")


@dataclass(frozen=True)
class ModulationConfig(OpConfig):
    """y * (mod_scale + offset) + mod_shift, with h = x * mod_gate + residual.

    Its norm is an RMSNorm or a LayerNorm over one dim, with no other prologue or epilogue.
    """

    offset: float = 0.0
    second_dtype: str | None = None  # y2 is returned, if this is set


@dataclass(frozen=True)
class NormConfig(OpConfig):
    """y = h * rsqrt(mean(h * h) + eps) * (weight + offset) + bias, where h = x + residual, in fp32."""

    dtype: str | None = None  # of the result; None for the input's
    order: DimOrder | None = None  # likewise
    dims: int = 1  # how many dims a row spans
    axes: tuple[int, ...] | None = None  # which, if not the last
    roundings: Roundings = ()

    # The prologue. Before the add, x goes through a norm of its own or times the branch's weight, then the factor.
    branch: "NormConfig | None" = None
    branch_eps: float = 0.0
    branch_factor: float = 1.0
    untransposes: bool = False  # if a term is transposed, PyTorch's ops write the sum in `order` for the kernel
    gate: str | None = None  # the activation: "silu" or "sigmoid"
    gate_first: bool = False  # it multiplies x, not y

    # The statistic. The divisor is "rms"; "root": sqrt(sum(h * h) + eps); "floored": max(norm, eps); or "shifted":
    # norm + eps.
    groups: int = 1  # a row is cut into this many, each with statistics of its own
    centred: bool = False  # the mean is subtracted first: a LayerNorm
    divisor: str = "rms"
    power: float = 2.0  # the order of that norm, from 1 up
    subgradient: bool = True  # its gradient at zero is 0, not NaN

    # The affine step and the epilogue.
    offset: float = 0.0
    quant: QuantConfig | None = None
    modulation: ModulationConfig | None = None

    # The results.
    consumers: int = 1  # y is returned this many times, so that the backward kernel adds up their gradients
    scale_dtype: str | None = None  # the inverse rms is returned, if this is set
    sum_dtype: str | None = None  # and so is h
    save_statistics: bool = False  # the forward kernel also stores what the backward needs

    def __post_init__(self) -> None:
        if self.branch and self.groups > 1:
            raise ValueError("a branch's norm spans the whole row, so it cannot stand before a norm in groups")

    @property
    def exact_sum_dtype(self) -> str:
        """The narrowest dtype that holds h."""
        return dict(self.roundings).get("sum", "float32")

    @property
    def has_root(self) -> bool:
        return self.divisor in ("floored", "shifted")

    @property
    def is_plain(self) -> bool:
        return not (self.centred or self.gate or self.branch or self.quant or self.modulation or self.power != 2)

    @property
    def results(self) -> list[str]:
        """What the op returns, by name."""
        first = self.quant.results if self.quant else ["y"] * self.consumers
        return first + [name for name, dtype in self.side_dtypes.items() if dtype]

    @property
    def side_dtypes(self) -> dict[str, str | None]:
        second_dtype = self.modulation.second_dtype if self.modulation else None
        return {"scale": self.scale_dtype, "y2": second_dtype, "sum": self.sum_dtype}

    @property
    def stored(self) -> list[str]:
        """What the forward kernel writes, by name."""
        statistics = {"scale": True, "mean": self.centred, "root": self.has_root, "branch_scale": self.branch}
        saved = [name for name, is_used in statistics.items() if self.save_statistics and is_used]
        return list(dict.fromkeys(self.results + saved))

    def refines_mean(self, dtype: torch.dtype) -> bool:
        """For a result of this dtype. Far from zero, one of fp32 shows the last bits of the mean."""
        return self.centred and dtype == torch.float32 and "centre" not in dict(self.roundings)

    def rows_order(self, order: Sequence[int]) -> list[int]:
        """The dims in this order, but with those of a row last."""
        axes = self.axes or range(len(order) - self.dims, len(order))
        return [dim for dim in order if dim not in axes] + list(axes)


class NormBackwardArgs(NamedTuple):
    x: Activation  # what the norm read: with a residual, the sum
    scale: Float
    dy: Activation
    dy2: Activation = None  # from further consumers of the result
    dy3: Activation = None
    dsum: Activation = None
    gate: Activation = None
    weight: Float = None
    bias: Float = None
    mean: Float = None
    root: Float = None
    eps: Number = 0.0


@dataclass(frozen=True)
class NormBackwardConfig(OpConfig):
    norm: NormConfig
    gradients: tuple[tuple[str, str], ...]  # (name, dtype) of x and of any of the residual, gate, weight and bias
