"""A linear with a low-rank adapter, read as one linear.

    before:  y = linear(x, weight) + linear(linear(dropout(x), a), b) * scale
    after:   y = vendorfuse.low_rank(x, weight, a=a, b=b)

Where anything but a cast stands between x and `a`, that product stays in the graph, and the op takes its result.
"""

import copy
from dataclasses import replace

import torch

from vendorfuse.compiler.ir.value import Value, constant, same_shape, scaling
from vendorfuse.compiler.ir.walk import narrowed, walk_back
from vendorfuse.compiler.patterns.linear.matmul import Adapter, Matmul, Matmuls
from vendorfuse.torch_compat.sizes import hint, is_static

NAME = "low_rank"
MAX_RANK = 256
MAX_SCALE = 2**10  # and its reciprocal the least. In bfloat16 it multiplies h, and not the product


def with_adapters(matmuls: Matmuls, values: list[Value]) -> Matmuls | None:
    """The same, but with one Matmul in place of each adapted linear's two or three. None if there is none."""
    sums = (value for value in values if value.op == "add" and len(value.operands) == 2)
    found = [adapted for total in sums if (adapted := _read(total, matmuls))]
    if not found:
        return None
    taken = {anchor for matmul in found for anchor in matmul.anchors}
    result = copy.copy(matmuls)
    kept = (matmul for matmul in matmuls.by_result.values() if matmul.anchor not in taken)
    result.by_result = {m.result: m for m in sorted((*kept, *found), key=lambda matmul: matmul.anchor.index)}
    return result


def _read(total: Value, matmuls: Matmuls) -> Matmul | None:
    first, second = total.operands
    alpha, result = constant(total.args.get("alpha", 1)), narrowed(total)
    if not alpha or not same_shape(first.shape, second.shape) or not result.fx_nodes:
        return None
    for base_term, term in ((first, second), (second, first))[: 2 if alpha == 1 else 1]:
        steps = walk_back(term, lambda v: v not in matmuls.by_result and (v.is_reshape or v.is_cast or _scales(v)))
        base, up = matmuls.behind(base_term), matmuls.by_result.get(steps[-1])
        down = up and matmuls.behind(up.x)
        if not (base and up and down) or not _is_adapter(up, base) or result.dtype != base.dtype:
            continue
        scale = alpha
        for step in steps[:-1]:
            scale *= scaling(step) or 1
        dtypes = {value.dtype for value in (total, *steps)} - {base.dtype, torch.float32}
        if dtypes or not 1 / MAX_SCALE <= abs(scale) <= MAX_SCALE:
            continue
        own = down if _reads_the_same(down, base, up) else None
        if own or result.requires_grad:
            return replace(base, result=result, adapter=Adapter(up, own, scale))
    return None


def _scales(step: Value) -> bool:
    return bool(scaling(step))


def _is_adapter(up: Matmul, base: Matmul) -> bool:
    rank, depth = up.x.shape[-1], base.x.shape[-1]
    is_narrow = is_static(rank) and hint(rank) <= MAX_RANK and hint(rank) < hint(depth)
    return is_narrow and same_shape([up.width], [base.width]) and not (up.bias or up.quantized)


def _reads_the_same(down: Matmul, base: Matmul, up: Matmul) -> bool:
    """Under autocast a float32 x gets each product's gradient in float32, so there the products stay apart."""
    steps = walk_back(down.x, lambda v: v is not base.x and (v.is_exact_cast or v.op in ("clone", "alias")))
    is_plain = not (down.bias or down.quantized) and down.dtype == up.dtype
    is_cast_alike = base.x.dtype == base.dtype or (down.dtype == base.dtype and not base.x.requires_grad)
    return steps[-1] is base.x and is_plain and is_cast_alike and same_shape([down.width], up.x.shape[-1:])
