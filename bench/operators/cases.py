"""What the operator benchmark runs: each operator with its inputs, its least traffic and its shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.operators import formulas
from bench.operators.linears import LINEARS

Call = Callable[..., Any]
Shape = tuple[int, ...]


def parse_shapes(text: str) -> list[Shape]:
    return [tuple(map(int, shape.split("x"))) for shape in text.split(",")]


@dataclass(frozen=True)
class Operator:
    fn: Call
    shapes: str
    inputs: int = 1  # of the full size; they come first
    weights: int = 1  # of one value a column
    tables: tuple[float, ...] = ()  # [tokens, this share of the width], with no gradient
    writes: int = 1  # results like those inputs
    quantises: bool = False  # and one of a byte for each element
    # The full-size tensors that the backward must read and write; None if it is not timed.
    backward: tuple[int, int] | None = (2, 1)
    norm: tuple[float, int | None] | None = None  # the order and the dim of a vector norm


def _vector_norm(p: float, dim: int | None, shapes: str = "16384x4096", trained: bool = False) -> Operator:
    def fn(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, p, dim)

    return Operator(fn, shapes, weights=0, writes=0, backward=(1, 1) if trained else None, norm=(p, dim))


_WIDTHS = "16384x1152,16384x2048,16384x3584,16384x5120,16384x8192"
_ROWS = f"1x4096,64x4096,3328x4096,{_WIDTHS},4096x16384,1024x65536,524288x128"
_HEADS = "1x128x16x128,8x1024x16x128,8x1024x8x128,8x1024x4x256"
_ADD: dict[str, Any] = {"inputs": 2, "writes": 2, "backward": (3, 1)}
_QUANT: dict[str, Any] = {"inputs": 2, "quantises": True, "backward": None}
_GATE: dict[str, Any] = {"inputs": 2, "backward": (3, 2)}

OPERATORS = {
    "rms_norm": Operator(formulas.rms_norm, _ROWS),
    "add_rms_norm": Operator(formulas.add_rms_norm, _ROWS, **_ADD),
    "quick_gelu": Operator(formulas.quick_gelu, _ROWS, weights=0),
    "add_layer_norm": Operator(
        formulas.add_layer_norm, "64x1024,12800x768,16448x1024,16384x1280,16384x4096,8192x8192", weights=2, **_ADD
    ),
    "scale_add_rms_norm": Operator(formulas.scale_add_rms_norm, "8192x4096", **_ADD | {"backward": (3, 2)}),
    "norm_add_norm": Operator(formulas.norm_add_norm, "8192x1152,8192x3584", weights=2, **_ADD | {"backward": (4, 2)}),
    "rms_norm_gate": Operator(formulas.rms_norm_gate, "262144x128", **_GATE),
    "gate_group_norm": Operator(formulas.gate_group_norm, "8192x8192", **_GATE),
    "normalize": Operator(formulas.normalize, "16384x4096", weights=0),
    "add_rms_norm_fp8": Operator(
        formulas.add_rms_norm_fp8, "64x4096,3328x4096,16384x2048,16384x5120,16384x8192,4096x16384", **_QUANT
    ),
    "add_rms_norm_fp8_groups": Operator(formulas.add_rms_norm_fp8_groups, "8192x7168", **_QUANT),
    "add_rms_norm_fp8_static": Operator(formulas.add_rms_norm_fp8_static, "16384x4096", **_QUANT),
    "add_rms_norm_smooth_int8": Operator(formulas.add_rms_norm_smooth_int8, "16384x4096", weights=2, **_QUANT),
    "rms_norm_rope": Operator(formulas.rms_norm_rope, _HEADS, tables=(1, 1)),
    "rms_norm_rope_from_angles": Operator(formulas.rms_norm_rope_from_angles, _HEADS, tables=(0.5,), backward=None),
    "vector_norm:2:whole": _vector_norm(2, None),
    "vector_norm:2:rows": _vector_norm(2, -1, "16384x4096,8x8388608", trained=True),
    "vector_norm:2:columns": _vector_norm(2, 0),
    "vector_norm:2:middle": _vector_norm(2, 1, "64x256x4096"),
    **{f"vector_norm:{p}:rows": _vector_norm(p, -1) for p in (math.inf, 0, 3, 1.5)},
}


@dataclass(frozen=True)
class Case:
    operator: str
    train: bool  # forward and backward
    shape: Shape
    dtype: torch.dtype

    @property
    def fn(self) -> Call:
        return OPERATORS[self.operator].fn

    @property
    def bytes_moved(self) -> int:
        """The least possible."""
        operator = OPERATORS[self.operator]
        tensors = operator.inputs + operator.writes + (sum(operator.backward or ()) if self.train else 0)
        return (tensors * self.dtype.itemsize + operator.quantises) * math.prod(self.shape)

    def input_sets(self, count: int, device: str = "cuda") -> list[tuple[list[Tensor], list[Tensor]]]:
        """(arguments, gradients of the results). All share the weights and tables.

        The gradients are contiguous, or a compiled backward would start with a copy.
        """
        operator, width = OPERATORS[self.operator], self.shape[-1]

        def random(*shape: int, grad: bool = self.train) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device, requires_grad=grad)

        shared = [random(width) for _ in range(operator.weights)]
        shared += [random(self.shape[1], int(share * width), grad=False) for share in operator.tables]
        sets = [[random(*self.shape) for _ in range(operator.inputs)] + shared for _ in range(count)]
        results = as_list(operator.fn(*(arg.detach().to("meta") for arg in sets[0]))) if self.train else []
        return [(args, [random(*result.shape, grad=False) for result in results]) for args in sets]


class LinearCase(Case):
    @property
    def fn(self) -> Call:
        return LINEARS[self.operator].fn

    @property
    def bytes_moved(self) -> int:
        """Of the arguments and the first product."""
        return (sum(map(math.prod, self._shapes)) + math.prod(self.shape[:2])) * self.dtype.itemsize

    @property
    def _shapes(self) -> list[Shape]:
        sizes = dict(zip("mnk", self.shape))
        return [tuple(map(sizes.__getitem__, dims)) for dims in LINEARS[self.operator].arguments.split()]

    def input_sets(self, count: int, device: str = "cuda") -> list[tuple[list[Tensor], list[Tensor]]]:
        """Each has weights of its own, as each layer of a model has. Products come out near 1."""

        def random(shape: Shape) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        def arguments() -> list[Tensor]:
            x, *rest = map(random, self._shapes)
            return [t.requires_grad_(self.train) for t in (x, *(t * t.shape[-1] ** -0.5 for t in rest))]

        return [(arguments(), [random(self._shapes[0])] if self.train else []) for _ in range(count)]


def as_list(results: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def select(names: list[str], shapes: list[Shape] | None, dtype: torch.dtype) -> list[Case]:
    """A name also stands for those that go on with a colon. Of `shapes`, an operator takes those of its rank."""
    cases: list[Case] = []
    for name, operator in (*OPERATORS.items(), *LINEARS.items()):
        own = parse_shapes(operator.shapes)
        wanted = [shape for shape in shapes or own if len(shape) == len(own[0])]
        if name in names or name.partition(":")[0] in names:
            passes = (False, True) if operator.backward else (False,)
            kind = LinearCase if name in LINEARS else Case
            cases += [kind(name, train, shape, dtype) for train in passes for shape in wanted]
    return cases
