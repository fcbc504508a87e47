"""Linears of a few rows in plain PyTorch: their meaning, their fallback and their test oracle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import linear, rms_norm
from vendorfuse.lowering.fused_op import Input, Probe, dtype_name, named_dtype
from vendorfuse.lowering.layout import is_aligned
from vendorfuse.lowering.linear.definition import activated
from vendorfuse.lowering.measure import Contender
from vendorfuse.lowering.rms_norm import RMSNorm
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Product
from vendorfuse.torch_compat import hint, is_static

MOST_ROWS = 16
MOST_LINEARS = 3


class Arguments(NamedTuple):
    """Of the op, and in the kernel's order: tensors or, in a match, the values that stand for them."""

    x: Any
    residual: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    branch_weight: Any = None
    weight0: Any = None
    weight1: Any = None
    weight2: Any = None
    up: Any = None
    bias0: Any = None
    bias1: Any = None
    bias2: Any = None
    up_bias: Any = None
    addend: Any = None
    after: Any = None  # is not read. The result of an earlier such op, if weights may be read as soon as that has begun
    eps: Any = 0.0

    @property
    def linears(self) -> list[tuple[Any, Any]]:
        """(weight, bias) of each."""
        pairs = (self.weight0, self.bias0), (self.weight1, self.bias1), (self.weight2, self.bias2)
        return [pair for pair in pairs if pair[0] is not None]

    @property
    def weights(self) -> list[Any]:
        """Of the linears, `up` last."""
        return [weight for weight in (self.weight0, self.weight1, self.weight2, self.up) if weight is not None]

    @property
    def of_norm(self) -> rms_norm.Arguments:
        return rms_norm.Arguments(
            self.x, self.residual, weight=self.norm_weight, bias=self.norm_bias, branch_weight=self.branch_weight,
            eps=self.eps,
        )  # fmt: skip


SCHEMA = ", ".join(["Tensor x", *(f"Tensor? {name}" for name in Arguments._fields[1:-1]), "float eps"])


@dataclass(frozen=True)
class Decode(Contender):
    """Each linear of norm(x + residual), in `dtype`. The first may go on as activation(y) * up, or as y + addend.

    After those it returns the norm's result and the sum, if they are wanted. It has no gradient.
    """

    op = "decode"
    kernel = "linear_decode"
    replayed = True

    norm: RMSNorm | None = None
    keeps_normed: bool = False
    activation: str | None = None
    gate_half: int | None = None  # if the first weight holds `up` too, which half of it is the activation's
    tf32: bool = False

    @property
    def proven(self) -> bool:  # type: ignore[override]
        """It is launched as a linear is, and for more rows with the same GEMM."""
        return linear.Linear().proven

    def passes(self, dtype: torch.dtype) -> int:
        """The kernel's PASSES, for a result of this dtype."""
        norm = self.norm or RMSNorm()
        passes = norm.branch, norm.centred, norm.refines_mean(dtype), self.norm
        return sum(bool(wanted) << i for i, wanted in enumerate(passes))

    def product(self, args: Arguments) -> Product:
        """For separate weights."""
        *leading, depth = map(hint, args.x.shape)
        width = sum(hint(weight.shape[0]) for weight, _ in args.linears)
        passes = self.passes(named_dtype(self.dtype, args.x.dtype)).bit_count()
        return Product(math.prod(leading), width, depth, args.weight0.itemsize, args.up is not None, passes)

    def expected(self, target: Target, tensors: Sequence[Any], trains: bool) -> float | str:
        args = self.with_up(Arguments(*tensors))
        product = self.product(args)
        if product.rows > 1 and named_dtype(self.dtype, args.x.dtype) == torch.float32:
            return "its kernel has not been timed on several rows of float32"
        if args.addend is not None and not all(map(is_static, args.x.shape)):
            return "with a dynamic row count the add is better left to what reads it"  # at more rows it would be a pass
        if not all(is_aligned(weight) and hint(weight.stride(0)) % 16 == 0 for weight in args.weights):
            return "its weights' rows do not start at multiples of 16 elements, so its loads would be narrow"
        return target.why_few_rows_lose(product) or 1.0

    def races(self, target: Target) -> bool:
        """A race would not see what the launches gain by overlapping."""
        return not target.proven

    def miniatures(self, tensors: Sequence[Any]) -> list[Probe]:
        """The sizes stay, as the tile follows them, but for widths past those at which it stops growing."""
        args = Arguments(*tensors)
        rows, depth = min(math.prod(map(hint, args.x.shape[:-1])), MOST_ROWS), hint(args.x.shape[-1])
        widest = 40 if args.x.device.type == "cpu" else 9000 * (1 if self.gate_half is None else 2)
        weights = args.weight0, args.weight1, args.weight2, args.up
        widths = [0 if weight is None else min(hint(weight.shape[0]), widest) for weight in weights]

        def probe(rows: int) -> Probe:
            shapes = [(rows, depth)] * 2 + [(depth,)] * 3 + [(n, depth) for n in widths] + [(n,) for n in widths]
            shapes += [(rows, widths[0]), (1,)]
            inputs = [None if t is None else Input(shape, t.dtype) for t, shape in zip(tensors, shapes)]
            return Probe(replace(self, tf32=False), (*inputs, 1e-6)).untrained()

        return [probe(rows), probe(MOST_ROWS + 1)] if _may_have_more_rows(args.x) else [probe(rows)]

    def borrowed_kernels(self, target: Target, tensors: Sequence[Any]) -> list[Probe]:
        """At a batch that is large enough, an activated linear goes to a proven target's Gluon GEMM."""
        args = Arguments(*tensors)
        if not (target.proven and target.gluon and self.activation and _may_have_more_rows(args.x)):
            return []
        dtype = dtype_name(named_dtype(self.dtype, args.x.dtype))
        gemm = linear.Linear(dtype, activation=self.activation, gate_half=self.gate_half)
        operands = linear.Arguments(args.x, args.weight0, args.bias0, args.up, args.up_bias)
        return [probe.untrained() for probe in gemm.dense_miniatures(operands)]

    def rival(self, build: str, *args: Any) -> list[Tensor]:
        """Our norm kernel, the BLAS, and one launch for the activation. The next norm would take the add."""
        given = self.with_up(Arguments(*args))
        dtype = named_dtype(self.dtype, given.x.dtype)
        x = normed(given, self, build)[0].to(dtype)
        ys = [F.linear(x, weight.to(dtype)) for weight in given.weights]
        return [ys[0] * ys[-1] if given.up is not None else ys[0].relu()] if self.activation else ys

    def with_up(self, args: Arguments) -> Arguments:
        """With a weight that holds both the gate and `up` cut in two."""
        if self.gate_half is None:
            return args
        gate, weights = self.gate_half, args.weight0.chunk(2)
        biases = (None, None) if args.bias0 is None else args.bias0.flatten().chunk(2)
        return args._replace(weight0=weights[gate], up=weights[1 - gate], bias0=biases[gate], up_bias=biases[1 - gate])


def _may_have_more_rows(x: Tensor) -> bool:
    return not all(map(is_static, x.shape)) or math.prod(x.shape[:-1]) > MOST_ROWS


def normed(args: Arguments, variant: Decode, build: str) -> list[Tensor]:
    """The linears' input, then the sum if it is wanted. By the row kernel, where that applies."""
    if variant.norm is None:
        return [args.x]
    return torch.ops.vendorfuse.rms_norm(*args.of_norm, variant.norm.encode(), build)


def forward(args: Arguments, variant: Decode, build: str) -> list[Tensor]:
    """For matrices, and separate weights."""
    dtype = named_dtype(variant.dtype, args.x.dtype)
    y, *total = normed(args, variant, build)
    x = y.to(dtype)

    def product(weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))

    first, *others = (product(*pair) for pair in args.linears)
    if variant.activation:
        first = activated(first, None if args.up is None else product(args.up, args.up_bias), variant.activation)
    if args.addend is not None:
        first = first + args.addend
    return [result.contiguous() for result in (first, *others, *[y] * variant.keeps_normed, *total)]
