"""Memory behind a launch's tensors, for a device on which a masked-off address may fault.

It is added when an op runs by itself, as under our backend there, and not where another compiler traces into it.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


@contextlib.contextmanager
def padded_behind(args: Sequence[Any], writes: Sequence[Tensor | None], overhang: float) -> Iterator[Sequence[Any]]:
    """The arguments, with room for every dim of a tensor to grow by that share.

    A tensor whose storage ends too soon gives way to a copy with its strides, which is copied back if it is written.
    """
    if not overhang:
        yield args
        return
    written = set(map(id, writes))
    padded = [
        _with_room(arg, overhang, is_read=index == 0 or id(arg) not in written) if isinstance(arg, Tensor) else arg
        for index, arg in enumerate(args)
    ]
    yield padded
    for arg, copy in zip(args[1:], padded[1:]):
        if copy is not arg and id(arg) in written:
            arg.copy_(copy)


def _with_room(tensor: Tensor, overhang: float, is_read: bool) -> Tensor:
    dims = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    span = 1 + sum((size - 1) * stride for size, stride in dims)
    room = span + sum(math.ceil(size * overhang) * stride for size, stride in dims)
    if (tensor.storage_offset() + room) * tensor.itemsize <= tensor.untyped_storage().nbytes():
        return tensor
    memory = tensor.new_empty(room)
    if is_read:  # as one stretch, since its elements may overlap
        memory[:span] = tensor.as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride())
