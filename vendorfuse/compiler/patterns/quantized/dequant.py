"""A linear's weight that the graph computes from quantized codes, scales and zero points.

    before:  y = linear(x, ((q.view(n, -1, 128) - zero) * scale).view(n, k))
    after:   y = vendorfuse.gemv(x, q, scale, zero)

The walk goes back from the matmul. A meta tensor, `places`, goes with it through every view: it has the present value's
shape, and its strides say where each element lands in a dense weight of [out, in]. So it also shows who shares a scale.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vendorfuse.compiler.ir.value import FLOATS, Value, constant, is_normal, same_shape, sizes
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.ir.walk import walk_back, walk_forward
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.patterns.quantized import codes
from vendorfuse.lowering.args import QUANTIZED
from vendorfuse.lowering.ops.quantization import Quantization
from vendorfuse.torch_compat.sizes import hint, is_static
from vendorfuse.torch_compat.tensors import real_tensors

NAME = "dequant"
MIN_BLOCK = 8  # weights that share a scale. Fewer are a tensor that Inductor has spread out, or would


@dataclass(frozen=True)
class QuantizedWeight:
    stored: Value
    transposed: bool  # it is [in, out]
    format: Quantization
    scale: Value | None = None
    zero: Value | None = None

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for those that one launch can read."""
        return self.format, self.stored.dtype, self.scale is None, self.zero is None


class _Placed(NamedTuple):
    value: Value
    places: Tensor


class _Step(NamedTuple):
    result: Value
    operand: _Placed | float


def read(view: AtenView, right: Value) -> QuantizedWeight | Miss | None:
    """`right` is a matmul's second operand, of [in, out]. None if nothing quantized leads to it."""
    if not _is_from_codes(right):
        return None
    matrix = walk_back(right, lambda v: len(v.shape) > 2 and (v.op == "expand" or v.is_reshape))[-1]
    if not same_shape(matrix.shape, right.shape[-2:]):
        return None
    if not all(map(is_static, matrix.shape)):
        return Miss(NAME, "its weight's sizes are dynamic", right)
    depth, width = sizes(matrix)
    with real_tensors():
        found = _weight(view, _Placed(matrix, torch.empty(width, depth, device="meta").t()), width, depth)
    return Miss(NAME, found, right) if isinstance(found, str) else found


def with_scale_after(weight: QuantizedWeight, product: Value) -> tuple[QuantizedWeight, Value]:
    """The weight and the product, with the scale that multiplies the product's columns, if there is one."""
    y = walk_forward(product, lambda v: v.is_reshape or v.is_exact_cast)[-1]
    if weight.scale or len(y.users) != 1 or (scaled := y.users[0]).op != "mul" or len(set(scaled.operands)) != 2:
        return weight, product
    factor = next(operand for operand in scaled.operands if operand is not y)
    scale = walk_back(factor, lambda v: v.is_reshape or v.is_cast)[-1]
    result = scaled if scaled.dtype == product.dtype else walk_forward(scaled, lambda v: v.is_cast)[-1]
    is_shared = same_shape([factor.tensor.numel()], [1])
    is_by_row = same_shape([factor.tensor.numel(), *factor.shape[-1:], *y.shape[-1:]], product.shape[-1:] * 3)
    format = replace(weight.format, block_rows=int(not is_shared), group=0, scales_product=True)
    fits = (
        (is_shared or is_by_row)
        and same_shape(scaled.shape, y.shape)
        and result.dtype == product.dtype
        and not scaled.requires_grad
        and _is_input(scale)  # at one row, a gate has the shape of a scale
        and (scale.dtype in FLOATS and scale.tensor.device == y.tensor.device)
        and (weight.zero is None or replace(format, scales_product=False) == weight.format)
    )
    return (replace(weight, scale=scale, format=format), result) if fits else (weight, product)


def opaque_products(view: AtenView) -> Iterator[Miss]:
    """Calls that take an input, quantized weights and their scales, and so have a kernel of their own."""
    for value in view.values:
        if value.op and not value.is_pointwise and len(value.operands) > 2 and value.dtype in FLOATS:
            x, weight, *_ = value.operands
            is_product = x.dtype in FLOATS and weight.dtype in QUANTIZED and len(weight.shape) > 1
            if is_product and _is_input(weight) and ("mm" in value.op or not hasattr(torch.ops.aten, value.op)):
                yield Miss(NAME, f"its weight is packed for the kernel of `{value.op}`, which stays", value)


def _is_input(value: Value) -> bool:
    return walk_back(value, lambda v: v.is_view)[-1].node.op in ("placeholder", "get_attr")


def _is_from_codes(value: Value) -> bool:
    """Whether a quantized matrix of the graph's inputs is only a few elementwise steps before it."""
    return any(v.dtype in QUANTIZED and len(v.shape) > 1 and _is_input(v) for v in codes.steps_behind(value))


def _weight(view: AtenView, start: _Placed, width: int, depth: int) -> QuantizedWeight | str:
    found = _steps(view, start)
    if isinstance(found, str):
        return found
    unpacked, places, steps = found
    weight = _stored(unpacked, places, width, depth)
    if isinstance(weight, str):
        return weight

    kinds = [step.result.op for step in steps]
    if kinds not in ([], ["sub"], ["mul"], ["sub", "mul"], ["mul", "add"]):
        return "its weight is not (code - zero) * scale or code * scale + zero"
    blocks = set()
    for result, operand in steps:
        if isinstance(operand, float):
            weight = replace(weight, format=replace(weight.format, factor=operand))
            continue
        source = _behind(operand, converts_integers=result.op != "mul")
        if source is None or not (block := _block(source.places, width, depth)):
            return f"its {'scales' if result.op == 'mul' else 'zero points'} are not shared by blocks of its weight"
        blocks.add(block)
        weight = replace(weight, scale=source.value) if result.op == "mul" else replace(weight, zero=source.value)
    if len(blocks) > 1:
        return "its scales and zero points are shared by different blocks"
    rows, group, by_column = blocks.pop() if blocks else (1, 0, False)
    format = replace(weight.format, block_rows=rows, group=group, blocks_by_column=by_column, adds_zero="add" in kinds)
    return replace(weight, format=format)


def _steps(view: AtenView, start: _Placed) -> tuple[codes.Codes, Tensor, list[_Step]] | str:
    """The codes, their places, and the arithmetic on them in its order."""
    steps: list[_Step] = []
    while True:
        value, places = _views_behind(start, spreads=False)[-1]
        if found := codes.read(view, value):
            return found, places, steps
        if value.op not in ("add", "sub", "mul") or value.args.get("alpha", 1) != 1:
            return "its codes are not whole bytes, or neighbours in a row that are packed two to a byte"
        if not value.dtype.is_floating_point and value.dtype.itemsize < 4 and not _is_widened(value):
            return f"its arithmetic in {value.dtype} may wrap around"
        sides = [value.args["self"], value.args["other"]]
        if value.op != "sub" and not _is_whole(sides[0], value):
            sides.reverse()
        inner, other = sides
        if not _is_whole(inner, value) or (value.op == "mul" and not value.dtype.is_floating_point):
            return "its weight is not (code - zero) * scale or code * scale + zero"
        if isinstance(other, Value):
            steps.insert(0, _Step(value, _Placed(other, _shrunk(places, other))))
        elif value.op == "mul" and (number := constant(other)) and is_normal(number):
            steps.insert(0, _Step(value, number))
        else:
            return "its weight has a constant term that is no small integer"
        start = _Placed(inner, places.view(sizes(inner)))


def _is_widened(value: Value) -> bool:
    """Whether all its operands were bytes."""
    sources = (walk_back(v, lambda v: v.op == "_to_copy" or v.is_view)[-1] for v in value.operands)
    return value.dtype.itemsize > 1 and all(source.dtype.itemsize == 1 for source in sources)


def _is_whole(side: object, result: Value) -> bool:
    """Whether it has a code for each of the result's elements, and is no zero point or scale that was spread out."""
    if not isinstance(side, Value) or not same_shape([side.tensor.numel()], [result.tensor.numel()]):
        return False
    return _is_from_codes(side) and walk_back(side, lambda v: v.is_reshape or v.op == "_to_copy")[-1].op != "expand"


def _views_behind(start: _Placed, spreads: bool, converts_integers: bool = False) -> list[_Placed]:
    """It, and what stands behind it through views and casts. With `spreads`, through broadcasts too."""
    found = [start]
    while (value := found[-1].value).operands and all(map(is_static, value.operands[0].shape)):
        source, places = value.operands[0], found[-1].places
        is_integer = not source.dtype.is_floating_point and source.dtype != torch.bool
        widens = value.op == "_to_copy" and is_integer and (value.dtype in FLOATS or _holds(value.dtype, source.dtype))
        if value.is_cast or (widens and converts_integers and value.tensor.device == source.tensor.device):
            pass
        elif value.op == "t" or value.permutation:
            order = value.permutation or range(len(value.shape))[::-1]
            places = places.permute(sorted(range(len(order)), key=order.__getitem__))
        elif value.op == "expand" and spreads:
            places = _shrunk(places, source)
        elif not value.is_reshape:
            break
        try:
            found.append(_Placed(source, places.view(sizes(source))))
        except RuntimeError:  # a copy has changed the order of its elements
            break
    return found


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide in (torch.int16, torch.int32, torch.int64) and wide.itemsize > narrow.itemsize


def _shrunk(places: Tensor, operand: Value) -> Tensor:
    """The first place of each element of an operand that is broadcast."""
    rank = len(operand.shape)
    return places.as_strided(sizes(operand), places.stride()[places.dim() - rank :])


def _behind(start: _Placed, converts_integers: bool) -> _Placed | None:
    """The earliest form of a scale or zero point that the graph has a name for."""
    return next((p for p in reversed(_views_behind(start, True, converts_integers)) if p.value.fx_nodes), None)


def _stored(found: codes.Codes, places: Tensor, width: int, depth: int) -> QuantizedWeight | str:
    stored, count = found.stored, width * depth // hint(found.stored.tensor.numel())
    if count > 1:
        if not places.is_contiguous() or depth % count:
            return "its codes are not packed along its weight's rows"
        places, depth = torch.empty(sizes(stored), device="meta"), depth // count
    elif places.is_contiguous() or same_shape(places.shape, stored.shape):
        places = places.view(sizes(stored))
    else:
        return "its weight is stored in another order than by rows or by columns"
    for value, where in reversed(_views_behind(_Placed(stored, places), spreads=False)):
        is_matrix = where.dim() == 2 and (value.dtype.itemsize == 1 or hint(value.tensor.stride(1)) == 1)
        if value.fx_nodes and _is_input(value):
            if where.shape[:1] == (width,) and where.is_contiguous() and where.dim() > 1:
                if is_matrix or value.tensor.is_contiguous():
                    return QuantizedWeight(value, False, found.format)
            elif is_matrix and where.shape == (depth, width) and where.t().is_contiguous() and count == 1:
                return QuantizedWeight(value, True, found.format)
    return "its weight is stored in another order than by rows or by columns"


def _block(places: Tensor, width: int, depth: int) -> tuple[int, int, bool] | None:
    """A format's `block_rows`, `group` and `blocks_by_column`, if values with these places are a grid over it."""
    axes: list[tuple[int, int]] = []  # the stride, and the stride times the size
    for size, stride in zip(places.shape, places.stride()):
        if size > 1:
            end = axes.pop()[1] if axes and axes[-1][0] == size * stride else size * stride
            axes.append((stride, end))
    if len(axes) == 1 and axes[0][0] < depth < axes[0][1]:  # one dim runs on from row to row
        axes = [(depth, axes[0][1]), (axes[0][0], depth)]
    down = [stride // depth for stride, end in axes if end == width * depth and stride % depth == 0]
    along = [stride for stride, end in axes if end == depth and depth % stride == 0]
    if len(down) > 1 or len(along) > 1 or len(down) + len(along) != len(axes):
        return None
    block_rows, group = sum(down), sum(along)
    is_coarse = (block_rows or width) * (group or depth) >= min(MIN_BLOCK, depth)
    return (block_rows, group, len(axes) == 2 and axes[0][0] < depth) if is_coarse else None
