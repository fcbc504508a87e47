"""A matrix product read as a linear, in the forms of `F.linear`, `addmm` and `matmul`, under autocast too."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vendorfuse.compiler.ir.value import FLOATS, Value, constant, is_sum, same_shape, spans_columns
from vendorfuse.compiler.ir.view import AtenView, example
from vendorfuse.compiler.ir.walk import source_of, walk_back, walk_forward
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.patterns.quantized import dequant
from vendorfuse.compiler.patterns.quantized.dequant import QuantizedWeight
from vendorfuse.lowering.ops.gemv.config import MAX_ROWS
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true


class Adapter(NamedTuple):
    """scale * up(down(x)), which is added to a linear of x."""

    up: "Matmul"
    down: "Matmul | None"  # None if it reads something else, such as x after dropout
    scale: float


@dataclass(frozen=True)
class Matmul:
    x: Value
    weight: Value
    transposed: bool  # the weight is [in, out]
    bias: Value | None
    anchor: Value
    result: Value
    quantized: QuantizedWeight | None = None  # `weight` then holds its codes. Only for a few rows, in inference
    adapter: Adapter | None = None  # `result` then includes it

    @property
    def anchors(self) -> list[Value]:
        """With its adapter's."""
        parts = (self, self.adapter.up, self.adapter.down) if self.adapter else (self,)
        return [part.anchor for part in parts if part]

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @property
    def width(self) -> Size:
        return self.anchor.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(map(hint, self.x.shape[:-1]))

    @property
    def source(self) -> Value:
        """What x is a reshape of."""
        return source_of(self.x, lambda v: v.is_reshape)

    def is_beside(self, other: "Matmul") -> bool:
        """Whether the two multiply the same rows, by weights of one kind."""
        return (
            self.source is other.source
            and self.dtype == other.dtype
            and (self.quantized and self.quantized.kind) == (other.quantized and other.quantized.kind)
            and statically_known_true(self.x.shape[-1] == other.x.shape[-1])
        )


class Matmuls:
    """Those of a graph."""

    def __init__(self, view: AtenView) -> None:
        self.by_result: dict[Value, Matmul] = {}
        self.misses = list(dequant.opaque_products(view))
        for mm in (value for value in view.values if value.op in ("mm", "addmm", "bmm")):
            is_few = math.prod(map(hint, mm.shape[:-1])) <= MAX_ROWS and not _trains(mm)
            weight = dequant.read(view, mm.operands[-1]) if is_few else None
            if isinstance(weight, Miss):
                self.misses.append(weight)
            if matmul := _read(mm, None if isinstance(weight, Miss) else weight):
                self.by_result[matmul.result] = matmul

    def behind(self, value: Value) -> Matmul | None:
        """The one whose result this is, but for reshapes and widening casts."""
        steps = walk_back(value, lambda v: v not in self.by_result and (v.is_reshape or v.is_exact_cast))
        return self.by_result.get(steps[-1])


def _trains(mm: Value) -> bool:
    return bool(getattr(example(mm.node), "requires_grad", False))


def _read(mm: Value, quantized: QuantizedWeight | None) -> Matmul | None:
    *biases, a, b = mm.operands
    if mm.dtype not in FLOATS or mm.dtype != a.dtype or mm.args.get("out") or not hint(mm.tensor.numel() * a.shape[-1]):
        return None
    x, weight = _given(a), (quantized.stored, quantized.transposed) if quantized else _weight(b)
    if not (x and weight and x.shape and statically_known_true(x.shape[-1] == a.shape[-1])):
        return None
    bias = _given(biases[0]) if biases else None
    if biases and not (bias and _is_bias(bias, mm) and constant(mm.args["alpha"]) == constant(mm.args["beta"]) == 1):
        return None
    product = mm
    if quantized and not bias:
        quantized, product = dequant.with_scale_after(quantized, mm)
    matmul = Matmul(x, *weight, bias, mm, _named(product), quantized)
    matmul = matmul if bias else _with_added_bias(matmul, product)
    return matmul if matmul.result.fx_nodes else None


def _named(value: Value) -> Value:
    """The first reshape of it that a Dynamo node stands for."""
    return next((step for step in walk_forward(value, lambda v: v.is_reshape) if step.fx_nodes), value)


def _given(value: Value) -> Value | None:
    """What the call was given, which it then reshaped, or cast under autocast."""
    steps = walk_back(value, lambda v: not v.fx_nodes and (v.is_reshape or v.is_cast))
    return steps[-1] if steps[-1].fx_nodes else None


def _weight(b: Value) -> tuple[Value, bool] | None:
    """The matrix behind any transposes, and whether it is [in, out] as `b` is."""

    def flips(value: Value) -> bool:
        return (value.op == "t" and len(value.shape) == 2) or value.permutation == (1, 0)

    def keeps_matrix(value: Value) -> bool:
        passes = not value.fx_nodes and (value.is_cast or value.is_reshape or value.op == "expand")
        return passes and same_shape(value.shape[-2:], value.operands[0].shape[-2:])

    steps = walk_back(b, lambda v: flips(v) or keeps_matrix(v))
    while steps and not steps[-1].fx_nodes:
        steps.pop()
    if not steps or len(steps[-1].shape) != 2:
        return None
    return steps[-1], sum(map(flips, steps[:-1])) % 2 == 0


def _is_bias(bias: Value, y: Value) -> bool:
    return (
        spans_columns(bias, y)
        and statically_known_true(bias.tensor.numel() == y.shape[-1])
        and bias.tensor.device == y.tensor.device
    )


def _with_added_bias(matmul: Matmul, product: Value) -> Matmul:
    """At one row a residual has the size of a bias, but also the rank of the sum."""
    y = walk_forward(product, lambda v: v.is_reshape)[-1]
    if len(y.users) != 1 or not is_sum(total := y.users[0]) or not same_shape(y.shape[-1:], [matmul.width]):
        return matmul
    term = next((term for term in total.operands if term is not y), None)
    bias = term and _given(term)
    if (
        bias
        and _is_bias(bias, y)
        and same_shape(total.shape, y.shape)
        and not (len(y.shape) > 1 and same_shape(bias.shape, y.shape))
    ):
        return dataclasses.replace(matmul, bias=bias, result=_named(total))
    return matmul
