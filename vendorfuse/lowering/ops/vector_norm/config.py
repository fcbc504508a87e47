"""The arguments and options of a vector norm, and their meaning in plain PyTorch."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.args import Activation
from vendorfuse.lowering.config import OpConfig, Roundings, named_dtype, rounded


class VectorNormArgs(NamedTuple):
    x: Activation


@dataclass(frozen=True)
class VectorNormConfig(OpConfig):
    """sum(|x| ** p) ** (1 / p) in fp32, and its limits at 0 and ±inf as `torch.linalg.vector_norm` has them."""

    dtype: str | None = None  # of the result; None for the input's
    p: float = 2.0
    dims: tuple[int, ...] = ()  # none is negative
    keepdim: bool = False
    by_hand: bool = False  # differentiated step by step, which gives NaN in places where torch's norm gives 0
    roundings: Roundings = ()  # if by hand
    save_statistics: bool = False  # the forward kernel also stores its fp32 total and, for ±inf, the count of ties


def norm(x: Tensor, config: VectorNormConfig) -> Tensor:
    at = functools.partial(rounded, config.roundings)
    p, dims, keepdim, dtype = config.p, config.dims, config.keepdim, named_dtype(config.dtype, x.dtype)
    if not config.by_hand:
        return torch.linalg.vector_norm(x, p, dims, keepdim, dtype=torch.promote_types(x.dtype, dtype)).to(dtype)
    magnitude = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(magnitude, dims, keepdim).to(dtype)
    return at("sum", at("term", magnitude**p).sum(dims, keepdim)).pow(1 / p).to(dtype)


def norm_gradient(x: Tensor, config: VectorNormConfig, dy: Tensor) -> Tensor:
    (dx,) = gradients.by_reference(lambda x: [norm(x, config)], [x], [dy])
    assert dx is not None
    return dx
