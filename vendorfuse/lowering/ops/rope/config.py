"""The arguments and options of a norm with the rotary embedding, and their meaning in plain PyTorch."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.args import Activation, Float, Number, Table
from vendorfuse.lowering.config import DimOrder, OpConfig, Roundings, named_dtype, rounded
from vendorfuse.lowering.ops.norm import reference as norm
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig

MAX_HEAD_WIDTH = 1024


class RopeArgs(NamedTuple):
    x: Activation
    cos: Table  # the tables get no gradient
    sin: Table
    weight: Float = None
    eps: Number = 0.0


@dataclass(frozen=True)
class RopeConfig(OpConfig):
    """With n = rms_norm(x), whose first two stretches of `half` columns are n1 and n2:

    y = cat(n1 * cos - n2 * sin, n2 * cos + n1 * sin, the rest of n).

    The tables have `half` columns, or `half` for each of the two.
    """

    dtype: str | None = None  # of the result; None for the input's
    order: DimOrder | None = None  # likewise
    half: int = 0
    permutation: tuple[int, ...] | None = None  # of x's dims, between the norm and the rotation
    offset: float = 0.0
    roundings: Roundings = ()


def rotated(args: RopeArgs, config: RopeConfig) -> Tensor:
    """For an x that is already permuted."""
    at = functools.partial(rounded, config.roundings, "rotated")
    x, cos, sin, half = args.x, args.cos, args.sin, config.half
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    norm_config = NormConfig(offset=config.offset, roundings=config.roundings)
    normed = norm.steps(NormArgs(wide, weight=args.weight, eps=args.eps), norm_config)["y"]
    n1, n2, rest = normed.split([half, half, x.shape[-1] - 2 * half], -1)
    first = at(n1 * cos[..., :half]) - at(n2 * sin[..., :half])
    second = at(n2 * cos[..., -half:]) + at(n1 * sin[..., -half:])
    return torch.cat([first, second, rest], -1).to(named_dtype(config.dtype, x.dtype))


def rotated_gradients(args: RopeArgs, config: RopeConfig, dy: Tensor) -> list[Tensor | None]:
    """Of x and of the weight."""

    def forward(x: Tensor, weight: Tensor | None) -> list[Tensor]:
        return [rotated(args._replace(x=x, weight=weight), config)]

    return gradients.by_reference(forward, [args.x, args.weight], [dy])
