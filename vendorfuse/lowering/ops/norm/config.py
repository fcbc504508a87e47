"""The options of a row norm. `definition.forward` spells out what each does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.fused_op import Input, Probe, Roundings, Variant, few_rows
from vendorfuse.lowering.layout import as_rows, cdiv, dim_order, permuted
from vendorfuse.lowering.rms_norm.quant import Quant
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem
from vendorfuse.torch_compat import Size, hint, known

MAX_READERS = 3
MOST_COLUMN_BLOCKS = 65535  # the backward's second grid axis, on every device


class Arguments(NamedTuple):
    """Of the op: tensors or, in a match, the values that stand for them."""

    x: Any
    residual: Any = None
    gate: Any = None  # never together with a residual
    weight: Any = None
    bias: Any = None
    branch_weight: Any = None
    smooth: Any = None
    static_scale: Any = None
    eps: Any = 0.0


@dataclass(frozen=True)
class RMSNorm(Variant):
    """y = h * rsqrt(mean(h * h) + eps) * (weight + offset) + bias, where h = x + residual, in fp32."""

    op = "rms_norm"
    kernel = "rms_norm_forward"

    dims: int = 1  # how many dims a row spans
    axes: tuple[int, ...] | None = None  # which, if not the last
    groups: int = 1  # a row is cut into this many, each with statistics of its own
    offset: float = 0.0
    roundings: Roundings = ()
    centred: bool = False  # the mean is subtracted first: a LayerNorm

    # "rms"; "root": sqrt(sum(h * h) + eps); "floored": max(norm, eps); "shifted": norm + eps
    divisor: str = "rms"
    power: float = 2.0  # the order of that norm, from 1 up
    subgradient: bool = True  # its gradient at zero is 0, not NaN

    gate: str | None = None  # the activation: "silu" or "sigmoid"
    gate_first: bool = False  # it multiplies x, not y

    # Before the add, x goes through a norm of its own or else times the branch's weight, and then times the factor.
    branch: "RMSNorm | None" = None
    branch_eps: float = 0.0
    branch_factor: float = 1.0

    quant: Quant | None = None
    readers: int = 1  # y is returned this many times, so that the backward kernel adds up their gradients
    scale_dtype: str | None = None  # the inverse rms is returned, if this is set
    sum_dtype: str | None = None  # and so is h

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
        return not (self.centred or self.gate or self.branch or self.quant or self.power != 2)

    @property
    def results(self) -> list[str]:
        """What the op returns, by name."""
        first = self.quant.results if self.quant else ["y"] * self.readers
        return first + ["scale"] * bool(self.scale_dtype) + ["sum"] * bool(self.sum_dtype)

    def refines_mean(self, dtype: torch.dtype) -> bool:
        """For a result of this dtype. Far from zero, one of fp32 shows the last bits of the mean."""
        return self.centred and dtype == torch.float32 and "centre" not in dict(self.roundings)

    def stored(self, keeps_statistics: bool) -> list[str]:
        """What the kernel writes, by name."""
        statistics = {"scale": True, "mean": self.centred, "root": self.has_root, "branch_scale": self.branch}
        return list(
            dict.fromkeys(self.results + [name for name in statistics if keeps_statistics and statistics[name]])
        )

    def rows_order(self, order: Sequence[int]) -> list[int]:
        """The dims in this order, but with those of a row last."""
        axes = self.axes or range(len(order) - self.dims, len(order))
        return [dim for dim in order if dim not in axes] + list(axes)

    def why_slow(self, target: Target, tensors: Sequence[Tensor]) -> str | None:
        x = max(tensors, key=lambda tensor: (tensor.dim(), hint(tensor.numel())))
        order = list(self.order or dim_order(x))
        if any(self.rows_order(dims) != list(dims) for dims in (order, dim_order(x))):
            return "the normalised axis is not innermost in memory"
        rows = as_rows(permuted(x, order).flatten(-self.dims)) if len(order) == x.dim() else None
        if rows is None:
            return "its rows need a copy: two strides do not describe them"
        problem = Problem.sized(rows.count * self.groups, rows.width // self.groups, x)
        if problem.width > target.widest_row and problem.rows < target.cores:
            return "a few long rows leave most of the device idle, and Inductor splits them"
        return None

    def why_too_large(self, target: Target, tensors: Sequence[Any]) -> str | None:
        rows, width = self._sizes(tensors)
        span = hint(width)
        if span > MOST_COLUMN_BLOCKS:
            problem = Problem(self.groups, span // self.groups, True, True, loads=20, plain=False)
            if self.groups * cdiv(problem.width, target.norm_backward(problem).tile.block) > MOST_COLUMN_BLOCKS:
                return f"a row of {span} needs more than {MOST_COLUMN_BLOCKS} programs"
        return target.why_too_many(rows, self.groups, width if self.quant and self.quant.group else 1)

    def splits(self, tensors: Sequence[Any]) -> Iterator[Split]:
        """Between rows. The gate is reshaped to x, so it must have x's dims up to the one that is cut."""
        x, residual, gate = tensors[:3]
        rank = max(x.dim(), 0 if residual is None else residual.dim())
        for dim in self.rows_order(range(rank))[: -self.dims]:
            if gate is None or (dim < gate.dim() and all(known(gate.shape[d] == x.shape[d]) for d in range(dim + 1))):
                yield Split((dim - rank, dim - rank, dim), dim)

    def miniatures(self, tensors: Sequence[Any]) -> list[Probe]:
        """The width stays, as the kernel is built for it, unless it is so small that the gradient is all rounding."""
        span = min(max(hint(self._sizes(tensors)[1]), 8 * self.groups), 2**15 * self.groups)
        shapes = [(few_rows(span), span)] * 3 + [(span,)] * 4 + [()]
        inputs = [None if t is None else Input(shape, t.dtype, not self.quant) for t, shape in zip(tensors, shapes)]
        return [Probe(replace(self, dims=1, axes=None, order=None), (*inputs, 1e-6))]

    def _sizes(self, tensors: Sequence[Any]) -> tuple[Size, Size]:
        """How many rows, and how wide with all their groups. The residual may be larger than x."""
        shapes = [tensor.shape for tensor in tensors[:2] if tensor is not None]
        rank = max(map(len, shapes))
        dims = [dim - rank for dim in self.rows_order(range(rank))]
        sizes = [max((shape[dim] for shape in shapes if -dim <= len(shape)), key=hint) for dim in dims]
        return math.prod(sizes[: -self.dims]), math.prod(sizes[-self.dims :])
