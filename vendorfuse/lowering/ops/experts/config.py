"""The arguments and options of the experts of a few tokens, and their meaning in plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Float, Index, Weight, ZeroPoint
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.ops.activations import activated
from vendorfuse.lowering.ops.gemv.config import lies_by_column
from vendorfuse.lowering.ops.quantization import Quantization
from vendorfuse.lowering.targets.plans import GemmShape
from vendorfuse.torch_compat.sizes import hint

Limits = tuple[float | None, float | None]  # of a clamp


class ExpertsArgs(NamedTuple):
    """A weight and all that belongs to it have the experts along their first dim."""

    x: Float
    gate: Weight
    down: Weight
    up: Weight = None
    logits: Float = None  # for a `Router`. Without one, each token has as many indices as routing weights
    indices: Index = None
    routing: Float = None
    addend: Float = None
    gate_bias: Float = None
    down_bias: Float = None
    up_bias: Float = None
    gate_scale: Float = None
    down_scale: Float = None
    up_scale: Float = None
    gate_zero: ZeroPoint = None
    down_zero: ZeroPoint = None
    up_zero: ZeroPoint = None

    @property
    def names(self) -> list[str]:
        """Of the weights that it has."""
        return [name for name in ("gate", "up", "down") if getattr(self, name) is not None]

    def linear(self, name: str) -> tuple[Any, ...]:
        """A weight, its scales, its zero points and its bias."""
        return tuple(getattr(self, name + part) for part in ("", "_scale", "_zero", "_bias"))

    @property
    def tokens(self) -> int:
        return math.prod(map(hint, self.x.shape[:-1]))

    @property
    def choices(self) -> int:
        """A timing's sample has fewer experts than this. They then take turns."""
        return int(hint(self.gate.shape[0] if self.logits is None else self.logits.shape[-1]))


@dataclass(frozen=True)
class Router(OpConfig):
    """The top k of a softmax. Renormalised, that is also the softmax of the top k. A tie goes to the first expert."""

    top_k: int
    renormalised: bool = False
    rounding: str | None = None  # the 16-bit dtype of the probabilities from which it chooses

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The indices and their weights."""
        shares = logits.float().softmax(-1).to(named_dtype(self.rounding, torch.float32))
        order = (shares if self.rounding else logits).sort(dim=-1, descending=True, stable=True).indices
        indices = order[..., : self.top_k]
        weights = shares.gather(-1, indices).float()
        return indices, weights / weights.sum(-1, keepdim=True) if self.renormalised else weights


@dataclass(frozen=True)
class Gating(OpConfig):
    """activation(clamp(gate)), times (clamp(up) + up_offset) if there is an up."""

    activation: str
    gate_half: int | None = None  # if the gate's weight holds `up` too, which half of it is the activation's
    interleaved: bool = False  # the halves are its even and its odd rows
    gate_limits: Limits = (None, None)
    up_limits: Limits = (None, None)
    up_offset: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor | None) -> Tensor:
        def clamped(x: Tensor, limits: Limits) -> Tensor:
            return x.float() if limits == (None, None) else x.float().clamp(*limits)

        if self.gate_half is not None:
            halves = (gate[:, ::2], gate[:, 1::2]) if self.interleaved else gate.chunk(2, -1)
            gate, up = halves[self.gate_half], halves[1 - self.gate_half]
        factor = None if up is None else clamped(up, self.up_limits) + self.up_offset
        return activated(clamped(gate, self.gate_limits), self.activation, factor, gate.dtype)


@dataclass(frozen=True)
class ExpertsConfig(OpConfig):
    """For each token, the sum over its experts of weight * down(gating(gate(x), up(x))), plus the addend.

    A negative index counts from the end. One that is out of range makes its token's result NaN.
    """

    gating: Gating
    dtype: str | None = None  # of the products; None for the input's
    result_dtype: str | None = None
    router: Router | None = None
    transposed: tuple[str, ...] = ()  # the weights whose matrices are given as [in, out]
    quantization: Quantization | None = None  # of the gate and up
    down_quantization: Quantization | None = None
    grouped: bool = False  # it replaces grouped GEMMs, and is timed against them
    candidate: int | None = None  # the settings that won a timing

    def top_k(self, args: ExpertsArgs) -> int:
        return self.router.top_k if self.router else hint(args.indices.numel()) // args.tokens

    def quantization_of(self, name: str) -> Quantization | None:
        return self.down_quantization if name == "down" else self.quantization

    def matrices(self, args: ExpertsArgs, name: str) -> Tensor:
        """As [experts, out, in]."""
        return getattr(args, name).mT if name in self.transposed else getattr(args, name)

    def shape(self, args: ExpertsArgs, name: str) -> GemmShape:
        """Of one pair's product with this weight."""
        matrix, found = self.matrices(args, name)[0], self.quantization_of(name)
        width, depth = map(hint, matrix.shape)
        bits = found.bits if found else 0
        depth = depth * 8 * matrix.itemsize // bits if bits else depth
        is_gated = args.up is not None or (self.gating.gate_half is not None and not self.gating.interleaved)
        itemsize = named_dtype(self.dtype, args.x.dtype).itemsize if found else matrix.itemsize
        return GemmShape(1, width, depth, itemsize, is_gated and name != "down", 0, lies_by_column(matrix), bits=bits)


def routed(args: ExpertsArgs, config: ExpertsConfig) -> tuple[Tensor, Tensor]:
    """The expert and the weight of each pair."""
    if config.router:
        indices, weights = config.router(args.logits)
    else:
        is_valid = (args.indices >= -args.choices) & (args.indices < args.choices)
        indices, weights = args.indices, args.routing.flatten().where(is_valid.flatten(), math.nan)
    return indices.flatten() % args.gate.shape[0], weights.flatten()


def weighted_sum(args: ExpertsArgs, config: ExpertsConfig, rows: Tensor, weights: Tensor) -> list[Tensor]:
    y = (rows.float() * weights[:, None]).unflatten(0, (-1, config.top_k(args))).sum(1).view(args.x.shape)
    y = y.to(named_dtype(config.result_dtype, args.x.dtype))
    return [y if args.addend is None else (y + args.addend.reshape(y.shape)).contiguous()]


def mlp(args: ExpertsArgs, config: ExpertsConfig, x: Tensor, linear: Callable[[str, Tensor], Tensor]) -> Tensor:
    x = x.to(named_dtype(config.dtype, args.x.dtype))
    return linear("down", config.gating(linear("gate", x), None if args.up is None else linear("up", x)))


def reference(args: ExpertsArgs, config: ExpertsConfig) -> list[Tensor]:
    indices, weights = routed(args, config)

    def linear(name: str, x: Tensor) -> Tensor:
        stack, *others = args.linear(name)
        weight, (scale, zero, bias) = stack[indices], (None if t is None else t[indices] for t in others)
        bias = None if bias is None else bias.flatten(1).to(x.dtype)
        if found := config.quantization_of(name):
            return found.linear(x, weight.mT if name in config.transposed else weight, scale, zero, bias)
        weight = weight.to(x.dtype)
        y = (x[:, None] @ weight if name in config.transposed else weight @ x[..., None]).flatten(1)
        return y if bias is None else y + bias

    x = args.x.reshape(-1, args.x.shape[-1]).repeat_interleave(config.top_k(args), 0)
    return weighted_sum(args, config, mlp(args, config, x, linear), weights)
