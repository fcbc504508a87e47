"""Vector norms in plain PyTorch: their meaning, their fallback and their test oracle."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vendorfuse.lowering.fused_op import Input, Probe, Roundings, Variant, named_dtype, rounded
from vendorfuse.lowering.layout import permuted
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.vector_norm.axes import Axes, reduced_last

LAUNCH_BOUND = 2**20  # elements; up to here a second launch takes about as long as the reading


@dataclass(frozen=True)
class VectorNorm(Variant):
    """sum(|x| ** p) ** (1 / p) in fp32, and its limits at 0 and ±inf as `torch.linalg.vector_norm` has them."""

    op = "vector_norm"
    kernel = "vector_norm_forward"

    p: float = 2.0
    dims: tuple[int, ...] = ()  # none is negative
    keepdim: bool = False
    by_hand: bool = False  # differentiated step by step, which gives NaN in places where torch's norm gives 0
    roundings: Roundings = ()  # if by hand

    def why_slow(self, target: Target, tensors: Sequence[Tensor]) -> str | None:
        (x,) = tensors
        axes = Axes.of(permuted(x, reduced_last(x, self.dims)), kept=x.dim() - len(self.dims))
        if axes is None:
            return "its input needs a copy: two strides do not describe the kept dims, or the reduced ones"
        problem = axes.problem(x)
        if target.reduction(problem, axes.by_columns).splits == 1:
            return None
        if problem.is_at_most(LAUNCH_BOUND):
            return "it is too small for two launches of ours to beat Inductor's"
        if self.p == 2 and not axes.by_columns:  # H200, 2^26 elements in one row or in eight: by 3% to 5%
            return "Inductor's two launches are faster for the 2-norm of a few long rows"
        return None

    def why_too_large(self, target: Target, tensors: Sequence[Tensor]) -> str | None:
        return target.why_too_many(math.prod(n for dim, n in enumerate(tensors[0].shape) if dim not in self.dims))

    def splits(self, tensors: Sequence[Tensor]) -> Iterator[Split]:
        kept = [dim for dim in range(tensors[0].dim()) if dim not in self.dims]
        return (Split((dim,), dim if self.keepdim else place) for place, dim in enumerate(kept))

    def miniatures(self, tensors: Sequence[Tensor]) -> list[Probe]:
        """Along rows, down columns, and one row that is long enough for two stages."""
        calls = ((9, 1000), 1), ((100, 72), 0), ((1, 41000), 1)
        plain = replace(self, order=None, keepdim=False)
        return [Probe(replace(plain, dims=(dim,)), (Input(shape, tensors[0].dtype),)) for shape, dim in calls]


def forward(x: Tensor, variant: VectorNorm) -> Tensor:
    at = functools.partial(rounded, variant.roundings)
    p, dims, keepdim, dtype = variant.p, variant.dims, variant.keepdim, named_dtype(variant.dtype, x.dtype)
    if not variant.by_hand:
        return torch.linalg.vector_norm(x, p, dims, keepdim, dtype=torch.promote_types(x.dtype, dtype)).to(dtype)
    magnitude = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(magnitude, dims, keepdim).to(dtype)
    return at("sum", at("term", magnitude**p).sum(dims, keepdim)).pow(1 / p).to(dtype)
