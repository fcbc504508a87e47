"""The arguments and options of linears with low-rank adapters, and their meaning in plain PyTorch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.args import Activation, Float, Weight
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import as_matrix
from vendorfuse.lowering.ops.activations import activated

MAX_LINEARS = 3


class AdaptedLinear(NamedTuple):
    """linear(x, weight, bias) + scale * linear(h, b), where h is linear(x, a) unless it is given."""

    weight: Any
    bias: Any
    a: Any
    h: Any
    b: Any


class LowRankArgs(NamedTuple):
    """An `AdaptedLinear` for each digit."""

    x: Float
    weight0: Weight
    bias0: Float = None
    a0: Float = None
    h0: Float = None
    b0: Float = None
    weight1: Weight = None
    bias1: Float = None
    a1: Float = None
    h1: Float = None
    b1: Float = None
    weight2: Weight = None
    bias2: Float = None
    a2: Float = None
    h2: Float = None
    b2: Float = None
    residual: Activation = None
    up_x: Float = None  # as in LinearArgs

    @property
    def linears(self) -> list[AdaptedLinear]:
        found = (AdaptedLinear(*(getattr(self, f"{n}{i}") for n in AdaptedLinear._fields)) for i in range(MAX_LINEARS))
        return [linear for linear in found if linear.weight is not None]


def by_name(linears: list[AdaptedLinear]) -> dict[str, Any]:
    """As LowRankArgs has them."""
    return {f"{name}{i}": value for i, linear in enumerate(linears) for name, value in linear._asdict().items()}


@dataclass(frozen=True)
class LowRankConfig(OpConfig):
    """Each linear, in `dtype`. Or activation(first), times the second if there is one. Or one plus a residual."""

    dtype: str | None = None  # None for the input's
    adapter_dtype: str | None = None  # of the adapters' products: `dtype` or float32
    scale: float = 1.0
    activation: str | None = None
    transposed: tuple[str, ...] = ()  # the weights that are given as [in, out]
    tf32: bool = False
    blas_if_slower: bool = False  # as a GemmConfig has it

    def matrices(self, args: LowRankArgs) -> LowRankArgs:
        """In the dtypes of their products, and with weights of [out, in]."""
        dtype = named_dtype(self.dtype, args.x.dtype)
        found = {}
        for name, tensor in args._asdict().items():
            if tensor is not None:
                tensor = tensor.to(named_dtype(self.adapter_dtype, dtype) if name[:-1] in ("a", "h", "b") else dtype)
                tensor = tensor.flatten() if name.startswith("bias") else as_matrix(tensor)
                found[name] = tensor.t() if name in self.transposed else tensor
        if "residual" in found:
            found["residual"] = found["residual"].reshape(found["x"].shape[0], found["weight0"].shape[0])
        return LowRankArgs(**found)


def with_adapter(y: Tensor, h: Tensor, b: Tensor, scale: float) -> Tensor:
    """Added in at least float32, and rounded once."""
    wide = torch.promote_types(y.dtype, torch.float32)
    return (y + F.linear(h.to(wide), b.to(wide)) * scale).to(y.dtype)


def reference(args: LowRankArgs, config: LowRankConfig) -> list[Tensor]:
    """For the arguments as `LowRankConfig.matrices` gives them."""
    ys = []
    for x, (weight, bias, a, h, b) in zip((args.x, args.x if args.up_x is None else args.up_x, args.x), args.linears):
        ys.append(
            with_adapter(F.linear(x, weight, bias), F.linear(x.to(a.dtype), a) if h is None else h, b, config.scale)
        )
    if config.activation:
        return [activated(ys[0], config.activation, ys[1] if len(ys) > 1 else None)]
    return ys if args.residual is None else [ys[0] + args.residual]
