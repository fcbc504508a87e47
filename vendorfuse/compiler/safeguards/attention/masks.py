"""Masks under which fused attention treats every row as the written-out softmax does.

A row of -inf is NaN in eager and zero in the kernels. A row of the dtype's minimum absorbs the scores, so that eager
weighs its keys alike; the kernels overflow on it, and their backward loses the row's sum.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vendorfuse.compiler.safeguards.attention.written import WrittenAttention, require
from vendorfuse.torch_compat.attention_patterns import evaluate_constant
from vendorfuse.torch_compat.sizes import Size, hint
from vendorfuse.torch_compat.tensors import real_tensors

aten, prims = torch.ops.aten, torch.ops.prims

_HARMLESS = 2.0**14  # fits fp16, and leaves an fp32 sum with it three decimals
_ABSORBING = 2.0**29  # fp32 numbers this large lie 64 apart
_COPIES = (
    aten.view.default, aten.expand.default, aten.permute.default, aten.unsqueeze.default, aten.slice.Tensor,
    aten.clone.default, aten.neg.default, prims.convert_element_type.default,
)  # fmt: skip


def require_additive(written: WrittenAttention, dtype: torch.dtype) -> None:
    """The kernels can only add a mask, which is a fill if the fill absorbs any score."""
    if written.fill:
        is_lowest = written.fill.value == torch.finfo(dtype).min and not written.bias
        require(written.fill.value <= -_ABSORBING or is_lowest)


def additive(written: WrittenAttention, values: dict[Node, Any], batch: Size) -> Tensor:
    """The fill and the bias as one bias, in fp32 or wider."""
    terms = []
    if fill := written.fill:
        mask = values[fill.mask]
        hidden = ~mask if fill.hides is None else (mask == fill.hides).reshape(batch, 1, 1, -1)
        zeros = torch.zeros_like(
            hidden, dtype=torch.promote_types(written.inputs["query"].meta["val"].dtype, torch.float32)
        )
        terms.append(zeros.masked_fill(hidden, min(fill.value, -_ABSORBING)))
    if written.bias:
        bias = values[written.bias]
        terms.append(bias.to(torch.promote_types(bias.dtype, torch.float32)))
    return sum(terms[1:], terms[0])


def spares_every_row(written: WrittenAttention) -> bool:
    """Whether the graph alone shows that each row has a key whose mask is small."""
    if written.bias and not written.fill and _bound(written.bias) <= _HARMLESS:
        return True
    nodes = (written.bias, written.fill.mask if written.fill else None)
    values = {node: evaluate_constant(node) for node in nodes if node}
    if any(value is None for value in values.values()):
        return False
    with real_tensors():
        return bool((additive(written, values, hint(written.batch[0])).amax(-1).abs() <= _HARMLESS).all())


def levelled(query: Tensor, mask: Tensor, zeroes_masked_rows: bool) -> tuple[Tensor, Tensor]:
    """A mask whose rows peak at zero, and a query that is zero or NaN in the rows that eager makes even or NaN."""
    peak = mask.amax(-1, keepdim=True)
    factor = torch.where(peak.abs() < _ABSORBING, 1.0, peak - peak)
    level = mask - peak
    if zeroes_masked_rows:
        is_empty = peak == -math.inf
        factor, level = factor.masked_fill(is_empty, 1.0), level.masked_fill(is_empty, -math.inf)
    return query * factor.to(query.dtype), level


def _bound(node: Any) -> float:
    """On the magnitude of its elements."""
    if not isinstance(node, Node):
        return abs(node)
    if getattr(node.meta["val"], "dtype", None) == torch.bool:
        return 1.0
    if node.target in _COPIES:
        return _bound(node.args[0])
    if node.target is aten.full.default:
        return _bound(node.args[1])
    if node.target is aten.where.self:
        return max(map(_bound, node.args[1:]))
    if node.target is aten.mul.Tensor:
        return math.prod(map(_bound, node.args))
    if node.target in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
        return sum(map(_bound, node.args))
    return math.inf
