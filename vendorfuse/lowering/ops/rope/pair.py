"""`torch.ops.vendorfuse.paired_rope`: two of the rope op in one launch. For inference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import layout
from vendorfuse.lowering.availability import kernels_apply
from vendorfuse.lowering.fused_op import Probe, composite_op
from vendorfuse.lowering.measure import Contender
from vendorfuse.lowering.rope.definition import Rope
from vendorfuse.lowering.rope.op import MAX_HEADS, heads_last
from vendorfuse.lowering.targets.base import Target


@dataclass(frozen=True)
class RopePair(Contender):
    """The two share their tables and their eps, and differ only in layout."""

    op = "paired_rope"
    kernel = "rope_pair"

    q: Rope | None = None
    k: Rope | None = None

    def each(self, q: Any, q_weight: Any, k: Any, k_weight: Any) -> list[tuple[Rope, Any, Any]]:
        assert self.q and self.k
        return [(self.q, q, q_weight), (self.k, k, k_weight)]

    def expected(self, target: Target, tensors: Sequence[Any], trains: bool) -> float | str:
        return 2.0  # one launch for two

    def races(self, target: Target) -> bool:
        return not target.proven

    def miniatures(self, tensors: Sequence[Any]) -> list[Probe]:
        q, k = (rope.miniatures([x, weight, *tensors[4:6]])[0] for rope, x, weight in self.each(*tensors[:4]))
        assert isinstance(q.variant, Rope) and isinstance(k.variant, Rope)
        return [Probe(replace(self, q=q.variant, k=k.variant), (*q.arguments[:2], *k.arguments)).untrained()]

    def rival(self, build: str, *args: Any) -> list[Tensor]:
        """A launch for each."""
        each = self.each(*args[:4])
        return [torch.ops.vendorfuse.rope(x, weight, *args[4:], rope.encode(), build)[0] for rope, x, weight in each]


@composite_op(
    "paired_rope", "Tensor q, Tensor? q_weight, Tensor k, Tensor? k_weight, Tensor cos, Tensor sin, float eps"
)
def paired_rope(*inputs: Any) -> list[Tensor]:
    *tensors, eps, encoded, build = inputs
    variant = RopePair.decode(encoded)
    needs_gradient = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    is_large = any(math.prod(x.shape[:-1]) >= MAX_HEADS for x in tensors[:4:2])
    if needs_gradient or is_large or not kernels_apply(variant, build, *tensors):
        return variant.rival(build, *tensors, eps)
    args, orders = [], []
    for rope, x, weight in variant.each(*tensors[:4]):
        x = x.permute(rope.permutation) if rope.permutation else x
        order = heads_last(rope.order or layout.dim_order(x))
        tables = (table.expand(*x.shape[:-1], -1) for table in layout.with_equal_strides(*tensors[4:]))
        x, cos, sin = (layout.permuted(tensor, order) for tensor in (x, *tables))
        args += [x, None if weight is None else weight.flatten(), cos, sin]
        orders.append(order)
    results = torch.ops.vendorfuse.paired_rope_kernel(*args, eps, rope.encode(), build)
    return list(map(layout.unpermuted, results, orders))
