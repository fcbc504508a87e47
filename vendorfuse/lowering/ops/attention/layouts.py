"""From the layouts that a graph's tensors have, to the one that the kernels and the reference take, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.ops.attention.config import Axes
from vendorfuse.torch_compat.sizes import hint, statically_known_true

_SCORES, _KEYS, _VALUES, _TABLE = "b,hg,t,s", "b,h,s,d", "b,h,s,e", "b,t,d"
STANDARD = {
    "q": "b,hg,t,d", "keys": _KEYS, "values": _VALUES, "key_cache": _KEYS, "value_cache": _VALUES,
    "k": "b,h,t,d", "v": "b,h,t,e", "position": "b,t", "cos": _TABLE, "sin": _TABLE, "q_weight": "d", "k_weight": "d",
    "mask": _SCORES, "bias": _SCORES, "sinks": "hg", "result": "b,hg,t,e",
}  # fmt: skip


def standard(args: Any, axes: Axes) -> Any:
    """Views of them, nearly always. A dim that is broadcast has a size of 1."""
    given = ((name, layout) for name, layout in axes.layouts if getattr(args, name, None) is not None)
    return args._replace(**{n: _rearranged(getattr(args, n), layout, STANDARD[n], axes) for n, layout in given})


def as_in_graph(result: Tensor, axes: Axes) -> Tensor:
    if (layout := dict(axes.layouts).get("result")) is None:
        return result
    return _rearranged(result, without_units(STANDARD["result"], axes, has_batch="b" in layout), layout, axes)


def unexpanded(term: Tensor) -> Tensor:
    return term[tuple(slice(1 if statically_known_true(stride == 0) else None) for stride in term.stride())]


def strides(tensor: Tensor | None, count: int) -> list[Any]:
    """Of its first dims. That of a dim which may be broadcast is 0."""
    if tensor is None:
        return [0] * count
    return [0 if hint(size) == 1 else stride for size, stride in zip(tensor.shape[:count], tensor.stride())]


def without_units(layout: str, axes: Axes, has_batch: bool) -> str:
    units = {axis for axis, size in axes.sizes.items() if size == 1} | (set() if has_batch else {"b"})
    return "".join(letter for letter in layout if letter not in units)


def _rearranged(tensor: Tensor, layout: str, wanted: str, axes: Axes) -> Tensor:
    dims, wanted_dims = layout.split(",")[: tensor.dim()], without_units(wanted, axes, has_batch=True).split(",")
    if len(dims) == len(wanted_dims) and all(dim in ("", other) for dim, other in zip(dims, wanted_dims)):
        return tensor
    sizes: dict[str, Any] = {}
    for dim, size in zip(dims, tensor.shape):
        if dim:
            minor = {axis: axes.sizes[axis] for axis in dim[1:]}
            sizes |= {dim[0]: size // math.prod(minor.values())} | minor
    order = "".join(wanted_dims)
    moved = tensor.view(list(sizes.values())).permute([list(sizes).index(axis) for axis in order if axis in sizes])
    moved = moved.view([sizes.get(axis, 1) for axis in order])
    # Within one dim, no axis can stay broadcast beside one that is there.
    sizes |= {axis: sizes.get(axis, axes.sizes.get(axis, 1)) for d in wanted_dims if sizes.keys() & d for axis in d}
    moved = moved.expand([sizes.get(axis, 1) for axis in order])
    return torch.reshape(moved, [math.prod(sizes.get(axis, 1) for axis in dim) for dim in wanted_dims])
