"""The arguments and options of linears of a few rows, and their meaning in plain PyTorch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.args import Dependency, Float, Number, Prefetched, Weight, ZeroPoint
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import as_matrix, present, with_dense_rows
from vendorfuse.lowering.ops.activations import activated
from vendorfuse.lowering.ops.low_rank.config import with_adapter
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.ops.norm.op import NORM
from vendorfuse.lowering.ops.quantization import Quantization, as_bytes
from vendorfuse.lowering.targets.plans import GemmShape, power_of_two
from vendorfuse.torch_compat.sizes import hint, statically_known_true

MAX_ROWS = 64
FEW_ROWS = 16  # a call of no more takes the kernel, whatever row count was compiled for
MAX_LINEARS = 3
WEIGHTS = {"weight0": "bias0", "weight1": "bias1", "weight2": "bias2", "up": "up_bias"}  # and their biases
SCALES = {"weight0": "scale0", "weight1": "scale1", "weight2": "scale2", "up": "up_scale"}
ZEROS = {"weight0": "zero0", "weight1": "zero1", "weight2": "zero2", "up": "up_zero"}
ADAPTERS = {"weight0": ("a0", "b0"), "weight1": ("a1", "b1"), "weight2": ("a2", "b2"), "up": ("up_a", "up_b")}


def row_class(rows: int) -> int:
    """The largest of the row counts that share this one's settings."""
    return 1 if rows == 1 else max(power_of_two(rows), 8)


def lies_by_column(weight: Tensor) -> bool:
    return hint(weight.stride(0)) == 1 and hint(weight.stride(1)) != 1


class GemvArgs(NamedTuple):
    """In the kernel's order."""

    x: Float
    residual: Float = None
    norm_weight: Prefetched = None
    norm_bias: Prefetched = None
    branch_weight: Prefetched = None
    weight0: Weight = None
    weight1: Weight = None
    weight2: Weight = None
    up: Weight = None
    bias0: Float = None
    bias1: Float = None
    bias2: Float = None
    up_bias: Float = None
    addend: Float = None
    scale0: Float = None
    scale1: Float = None
    scale2: Float = None
    up_scale: Float = None
    zero0: ZeroPoint = None
    zero1: ZeroPoint = None
    zero2: ZeroPoint = None
    up_zero: ZeroPoint = None
    a0: Weight = None  # a low-rank adapter adds adapter_scale * linear(linear(x, a), b)
    a1: Weight = None
    a2: Weight = None
    up_a: Weight = None
    b0: Weight = None
    b1: Weight = None
    b2: Weight = None
    up_b: Weight = None
    pdl_dependency: Dependency = None  # if it is given, weights may be read as soon as its op has begun
    eps: Number = 0.0

    @property
    def linears(self) -> list[tuple[Any, Any]]:
        """(weight, bias) of each."""
        pairs = (self.weight0, self.bias0), (self.weight1, self.bias1), (self.weight2, self.bias2)
        return [pair for pair in pairs if pair[0] is not None]

    @property
    def weights(self) -> list[Any]:
        """Of the linears, `up` last."""
        return present([self.weight0, self.weight1, self.weight2, self.up])

    @property
    def rank(self) -> int:
        """Of all its adapters, or 0."""
        return next((hint(b.shape[1]) for b in present([self.b0, self.b1, self.b2, self.up_b])), 0)

    @property
    def by_column(self) -> bool:
        """Whether the weights, which are [out, in], lie in memory as [in, out]."""
        return all(map(lies_by_column, self.weights))

    @property
    def of_norm(self) -> NormArgs:
        weights = {"weight": self.norm_weight, "bias": self.norm_bias, "branch_weight": self.branch_weight}
        return NormArgs(self.x, self.residual, **weights, eps=self.eps)


@dataclass(frozen=True)
class GemvConfig(OpConfig):
    """Each linear of norm(x + residual), in `dtype`. The first may go on as activation(y) * up, or as y + addend.

    After those it returns the norm's result and the sum, if they are wanted.
    """

    dtype: str | None = None  # None for the input's
    norm: NormConfig | None = None
    keep_normed: bool = False
    activation: str | None = None
    gate_half: int | None = None  # if the first weight holds `up` too, which half of it is the activation's
    transposed: tuple[str, ...] = ()  # the weights that are given as [in, out]
    quantization: Quantization | None = None  # of all the weights
    adapter_scale: float = 1.0
    adapter_dtype: str | None = None  # of the adapters' products, if there are any
    tf32: bool = False
    max_rows: int = FEW_ROWS  # more go to the BLAS
    candidate: int | None = None  # the target's settings that won a timing, for row counts of the class `max_rows`

    @property
    def needs_kernel(self) -> bool:
        """Whether the BLAS could not take over. A guard then limits the rows."""
        return bool(self.quantization or self.adapter_dtype)

    def passes(self, dtype: torch.dtype) -> int:
        """The kernel's PASSES, for a result of this dtype."""
        norm = self.norm or NormConfig()
        passes = norm.branch, norm.centred, norm.refines_mean(dtype), self.norm
        return sum(bool(wanted) << i for i, wanted in enumerate(passes))

    def shape(self, args: GemvArgs) -> GemmShape:
        """For separate weights of [out, in]."""
        *leading, K = map(hint, args.x.shape)
        N = sum(hint(weight.shape[0]) for weight, _ in args.linears)
        passes = self.passes(named_dtype(self.dtype, args.x.dtype)).bit_count()
        traits = args.up is not None, passes, args.by_column, len(args.linears)
        if not self.quantization:
            return GemmShape(math.prod(leading), N, K, args.weight0.itemsize, *traits)
        itemsize = named_dtype(self.dtype, args.x.dtype).itemsize
        return GemmShape(math.prod(leading), N, K, itemsize, *traits, bits=self.quantization.bits)

    def unpacked(self, args: GemvArgs) -> GemvArgs:
        """With weights of [out, in], and with one that holds both the gate and `up` cut in two."""
        args = args._replace(**{name: getattr(args, name).t() for name in self.transposed})
        if self.quantization:  # which may be stored with a dim for its groups
            args = args._replace(**{name: w.flatten(1) for name in WEIGHTS if (w := getattr(args, name)) is not None})
        if self.gate_half is None:
            return args
        halves = {("weight0", "up"): args.weight0.chunk(2)}
        for names in (WEIGHTS, SCALES, ZEROS):
            if (vector := getattr(args, names["weight0"])) is not None:
                is_shared = names is not WEIGHTS and self.quantization and not self.quantization.block_rows
                halves[names["weight0"], names["up"]] = (vector, vector) if is_shared else vector.flatten().chunk(2)
        for (gate, up), pair in halves.items():
            args = args._replace(**{gate: pair[self.gate_half], up: pair[1 - self.gate_half]})
        return args

    def matrices(self, args: GemvArgs) -> GemvArgs:
        """Each with a last stride of 1, or weights that all have a first one of 1; and contiguous vectors."""
        args = self.unpacked(args)
        found = {name: t for name, t in args._asdict().items() if torch.is_tensor(t) and name != "pdl_dependency"}
        rows, depth = as_matrix(args.x).shape
        for name, tensor in found.items():
            if name == "addend":
                found[name] = tensor.reshape(rows, args.weight0.shape[0]).contiguous()
            elif name in (*SCALES.values(), *ZEROS.values()):
                found[name] = tensor.flatten().contiguous()
            elif any(name in pair for pair in ADAPTERS.values()):
                found[name] = tensor.contiguous()
            elif name in WEIGHTS and args.by_column and statically_known_true(tensor.stride(0) == 1):
                continue
            elif name in ("x", "residual", *WEIGHTS):
                found[name] = as_matrix(with_dense_rows(tensor))
            else:
                found[name] = tensor.flatten().expand(-1 if name in WEIGHTS.values() else depth).contiguous()
        if self.quantization:
            found |= {name: as_bytes(found[name]) for name in WEIGHTS if name in found}
        return args._replace(**found)


def reference(args: GemvArgs, config: GemvConfig) -> list[Tensor]:
    """For matrices, and separate weights."""
    dtype = named_dtype(config.dtype, args.x.dtype)
    normed, *total = NORM.reference(args.of_norm, config.norm) if config.norm else [args.x]
    x = normed.to(dtype)

    def linear(name: str) -> Tensor:
        weight, bias, scale, zero = (getattr(args, n) for n in (name, WEIGHTS[name], SCALES[name], ZEROS[name]))
        bias = None if bias is None else bias.to(dtype)
        if config.quantization:
            y = config.quantization.linear(x, weight, scale, zero, bias)
        else:
            y = F.linear(x, weight.to(dtype), bias)
        a, b = (getattr(args, n) for n in ADAPTERS[name])
        if a is None:
            return y
        own = named_dtype(config.adapter_dtype, dtype)
        return with_adapter(y, F.linear(x.to(own), a.to(own)), b.to(own), config.adapter_scale)

    first, *others = (linear(f"weight{i}") for i in range(len(args.linears)))
    if config.activation:
        first = activated(first, config.activation, None if args.up is None else linear("up"))
    if args.addend is not None:
        first = first + args.addend
    kept = [normed, *total] if config.keep_normed else total
    return [result.contiguous() for result in (first, *others, *kept)]
