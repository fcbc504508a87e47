"""A graph's matmuls and attention, with the bytes of their operands and results. Adds no guard."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from vendorfuse.compiler.ir.trees import leaves
from vendorfuse.compiler.ir.value import MATMULS, Value, count
from vendorfuse.compiler.ir.view import AtenView, example
from vendorfuse.torch_compat.sizes import hint
from vendorfuse.torch_compat.tensors import inner_tensors

# A product's name has one of these words, as `_weight_int4pack_mm`, `_scaled_grouped_mm` and `flex_attention` do.
_WORDS = {*MATMULS, "addbmm", "matmul", "linear", "einsum", "tensordot", "attention"}
_GATHERS = ("index", "index_select", "gather", "embedding")
_COPIES = ("_to_copy", "convert_element_type", "clone", "cat", "stack", "repeat", "__rshift__", "__lshift__")
_PACKED = (torch.int8, torch.uint8, torch.int16, torch.int32)


class Product(NamedTuple):
    at: Value
    op: str
    bytes: int
    dtype: torch.dtype  # in which its weight is stored or, if it has none, its largest operand


class _Read(NamedTuple):
    bytes: int
    dtype: torch.dtype
    is_weight: bool = False


_Reads = dict[tuple[Value, ...], _Read]  # by the input, followed by the slices and gathers that pick from it


def find(view: AtenView) -> Iterator[Product]:
    stored = _stored(view.values)
    for value in view.values:
        if value.output or _WORDS.isdisjoint((op := _op(value)).split("_")):
            continue
        results = list(filter(torch.is_tensor, leaves(value.tensor if value.op else example(value.node))))
        if not (results and value.operands):
            continue
        reads = {operand: _read(operand, stored) for operand in value.operands}
        if "grouped" in op and [len(operand.shape) for operand in value.operands[:2]] == [2, 3]:
            rows, experts = value.operands[:2]  # a row goes to one expert
            reads[experts] = _part(reads[experts], hint(rows.shape[0]), hint(experts.shape[0]))
        moved = sum(read.bytes for read in reads.values()) + size_of(results)
        yield Product(value, op, moved, max(reads.values(), key=lambda read: (read.is_weight, read.bytes)).dtype)


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """In bytes, at the example's sizes. A broadcast dim counts once, and a subclass as the tensors inside it."""
    return sum(
        inner.itemsize * math.prod(hint(n) for n, step in zip(inner.shape, _strides(inner)) if hint(step))
        for tensor in tensors
        for inner in inner_tensors(tensor)
    )


def _strides(tensor: torch.Tensor) -> Iterable[int]:
    return tensor.stride() if tensor.layout == torch.strided else [1] * tensor.dim()


def _op(value: Value) -> str:
    """ATen's name or, for a call that the view cannot see into, the function's. Our own ops have none."""
    target = value.node.target
    if value.op or value.tensor is not None or not value.node.op.startswith("call"):
        return value.op or ""
    return "" if str(target).startswith("vendorfuse.") else str(getattr(target, "__name__", target)).partition(".")[0]


def _read(operand: Value, stored: dict[Value, _Reads]) -> _Read:
    """A weight counts as it is stored, with its scales, however the graph unpacks it."""
    reads = stored.get(operand, {}).values()
    largest = max(reads, key=lambda read: read.bytes, default=None)
    if largest and largest.is_weight:
        return largest._replace(bytes=sum(read.bytes for read in reads))
    return _whole(operand)


def _whole(value: Value) -> _Read:
    tensor = value.as_traced
    dtype = max(inner_tensors(tensor), key=lambda inner: size_of([inner]), default=tensor).dtype
    is_quantised = dtype.itemsize == 1 if dtype.is_floating_point else dtype in _PACKED and tensor.dim() > 1
    return _Read(size_of([tensor]), dtype, is_quantised or isinstance(tensor, torch.nn.Parameter))


def _stored(values: Iterable[Value]) -> dict[Value, _Reads]:
    """What each value reads of the graph's inputs, if it only picks, converts, scales or joins them."""
    stored: dict[Value, _Reads] = {}
    for value in values:
        if value.tensor is None:
            continue
        if value.node.op in ("placeholder", "get_attr"):
            stored[value] = {(value,): _whole(value)}
        elif not value.node.all_input_nodes:  # a constant, such as the shifts that unpack a word
            stored[value] = {}
        elif value.op in _GATHERS and value.operands[0] in stored:
            table, *indices = value.operands
            stored[value] = _picked(value, stored[table]) | _joined(indices, stored)
        elif value.operands and all(operand in stored for operand in value.operands):
            if value.is_view:
                stored[value] = _picked(value, stored[value.operands[0]])
            elif value.is_pointwise or value.op in _COPIES:
                stored[value] = _joined(value.operands, stored)
    return stored


def _joined(values: Iterable[Value], stored: dict[Value, _Reads]) -> _Reads:
    return {key: read for value in values for key, read in stored.get(value, {}).items()}


def _picked(value: Value, reads: _Reads) -> _Reads:
    part, whole = (each.dtype.itemsize * count(each) for each in (value, value.operands[0]))
    return reads if part >= whole else {(*key, value): _part(read, part, whole) for key, read in reads.items()}


def _part(read: _Read, part: int, whole: int) -> _Read:
    return read if part >= whole else read._replace(bytes=read.bytes * part // whole)
