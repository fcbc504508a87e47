"""The arguments and options of attention for many queries."""

from dataclasses import dataclass
from typing import NamedTuple

from vendorfuse.lowering.args import Float, Index, Mask
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.ops.attention.config import Axes, Masking
from vendorfuse.torch_compat.sizes import Size


def padded_length(slots: Size) -> Size:
    """Of a row of a mask or a bias, so that the kernels' loads are wide at any length."""
    return cdiv(slots, 16) * 16


class FlashArgs(NamedTuple):
    """From `runs` on, they are a summary that several calls share. The mask and the bias are then its own too."""

    q: Float
    keys: Float
    values: Float
    mask: Mask = None
    bias: Float = None
    sinks: Float = None
    runs: Index = None
    live: Mask = None
    shifts: Float = None
    key_runs: Index = None


class BackwardArgs(NamedTuple):
    """The forward's come first. A NamedTuple cannot inherit them."""

    q: Float
    keys: Float
    values: Float
    mask: Mask = None
    bias: Float = None
    sinks: Float = None
    runs: Index = None
    live: Mask = None
    shifts: Float = None
    key_runs: Index = None
    out: Float = None
    rest: Float = None  # what rounding took from `out`
    lse: Float = None  # the base-2 logarithm of each row's sum of exponentials
    dout: Float = None


@dataclass(frozen=True)
class FlashConfig(OpConfig):
    """softmax(masked(q @ keys.T * scale)) @ values, with both products on operands of `dtype`."""

    dtype: str
    axes: Axes
    scale: float
    cap: float | None = None  # the scaled scores go through cap * tanh(x)
    masking: Masking = Masking()  # noqa: RUF009 (it is frozen)
    is_written_out: bool = False  # a query that sees no key is NaN, where SDPA gives zeros
    tokens_outer: bool = False  # in the result's memory, they come before the heads
    rounds_terms: bool = False  # the mask and the bias are cast to `dtype` first
    # The mask is not read, and so not built. Each query sees one run of keys, less the keys that no query sees.
    mask_is_runs: bool = False
    mask_is_triangular: bool = False  # it hides at least what a causal one does
    replaces_strided_mask: bool = False  # SDPA was given one whose keys are not neighbours in memory

    # Of the kernel ops only.
    saves: bool = False  # the forward returns what the backward needs
    parts: int = 1  # into which the backward sums the heads of a group
    wide_gradients: bool = False  # those of the keys and values are float32
    scores_gradient: bool = False  # it is returned too, for a mask or a bias
