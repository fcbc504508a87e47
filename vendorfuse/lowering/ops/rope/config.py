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
from vendorfuse.torch_compat.sizes import Size

MAX_HEAD_WIDTH = 1024


class RopeArgs(NamedTuple):
    x: Activation
    cos: Table = None  # the tables get no gradient. Without any, nothing is rotated
    sin: Table = None  # without it, `cos` holds complex numbers, or the two parts of each as neighbours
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
    interleaved: bool = False  # the halves are the even and the odd columns: of n, of y and of tables for both
    matrices: bool = False  # the tables end in [half, 2]: the two columns of a matrix for each pair
    normed: bool = True  # else n = x


def rotated(args: RopeArgs, config: RopeConfig) -> Tensor:
    """For an x that is already permuted, and tables that are real and no matrices."""
    x, half = args.x, config.half
    dtype, n = named_dtype(config.dtype, x.dtype), x.to(torch.promote_types(x.dtype, torch.float32))
    if config.normed:
        norm_config = NormConfig(offset=config.offset, roundings=config.roundings)
        n = norm.steps(NormArgs(n, weight=args.weight, eps=args.eps), norm_config)["y"]
    if args.cos is None:
        return n.to(dtype)

    def halves(tensor: Tensor) -> tuple[Tensor, Tensor]:
        if config.interleaved and tensor.shape[-1] == 2 * half:
            return tensor[..., ::2], tensor[..., 1::2]
        return tensor[..., :half], tensor[..., -half:]

    at = functools.partial(rounded, config.roundings, "rotated")
    turning, rest = n.split([2 * half, x.shape[-1] - 2 * half], -1)
    cos, sin = halves(args.cos) if args.sin is None else (args.cos, args.sin)
    (n1, n2), (cos1, cos2), (sin1, sin2) = map(halves, (turning, cos, sin))
    turned = [at(n1 * cos1) - at(n2 * sin1), at(n2 * cos2) + at(n1 * sin2)]
    pieces = [torch.stack(turned, -1).flatten(-2)] if config.interleaved else turned
    return torch.cat([*pieces, rest], -1).to(dtype)


def rotated_gradients(args: RopeArgs, config: RopeConfig, dy: Tensor) -> list[Tensor | None]:
    """Of x and of the weight."""

    def forward(x: Tensor, weight: Tensor | None) -> list[Tensor]:
        return [rotated(args._replace(x=x, weight=weight), config)]

    return gradients.by_reference(forward, [args.x, args.weight], [dy])


class RopeCatArgs(NamedTuple):
    x: Activation
    x2: Activation
    cos: Table = None
    sin: Table = None
    weight: Float = None
    weight2: Float = None
    eps: Number = 0.0

    @property
    def streams(self) -> tuple[RopeArgs, RopeArgs]:
        """Each with the whole of the tables."""
        first = RopeArgs(self.x, self.cos, self.sin, self.weight, self.eps)
        return first, first._replace(x=self.x2, weight=self.weight2)

    @classmethod
    def of(cls, first: RopeArgs, second: RopeArgs) -> "RopeCatArgs":
        return cls(first.x, second.x, first.cos, first.sin, first.weight, second.weight, first.eps)


@dataclass(frozen=True)
class RopeCatConfig(OpConfig):
    """As `rope`, with n = cat(rms_norm(x), rms_norm(x2)). Each has a weight of its own."""

    rope: RopeConfig
    dim: int  # of the result, and not its last


def cut_apart(args: RopeCatArgs, dim: int) -> list[RopeArgs]:
    """Each stream with its own part of the tables, which have the leading dims of the result."""
    sizes = [args.x.shape[dim], args.x2.shape[dim]]
    cos, sin = ((None, None) if table is None else table.split(sizes, dim) for table in (args.cos, args.sin))
    return [stream._replace(cos=c, sin=s) for stream, c, s in zip(args.streams, cos, sin)]


def cat_shape(args: RopeCatArgs, dim: int) -> list[Size]:
    return [size + args.x2.shape[dim] if d == dim else size for d, size in enumerate(args.x.shape)]


def rotated_cat(args: RopeCatArgs, config: RopeCatConfig) -> Tensor:
    return torch.cat([rotated(stream, config.rope) for stream in cut_apart(args, config.dim)], config.dim)
