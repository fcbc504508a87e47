"""Make autograd refuse a backward whose saved tensors have been overwritten.

A compiled graph may save memory that it was given or that it returns, where eager saves a copy. Autograd notices an
update in place by a counter that views share, but Inductor's views and CUDA graphs' outputs have their own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.torch_compat.autograd import (
    before_unpacking,
    compiled_backward,
    has_saved_tensors_hooks,
    next_autograd_node,
    versions,
)
from vendorfuse.torch_compat.tensors import inner_tensors, is_plain, storage_id


def checked(compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """The same compiled graph. Its first call shows which of its inputs and outputs the backward reads."""
    saved_places: list[int] | None = None

    @functools.wraps(compiled)
    def call(*args: Any) -> Sequence[Any]:
        nonlocal saved_places
        start = next_autograd_node()
        outputs = compiled(*args)
        # With a user's hooks, as in checkpointing, eager checks nothing either.
        if saved_places == [] or has_saved_tensors_hooks():
            return outputs
        backward, values = compiled_backward(outputs, start), (*args, *outputs)
        if saved_places is None:
            saved_places = _places_among(backward.saved_tensors, values) if backward else []
        if saved_places and backward:
            # An output is detached, or the backward would keep it alive and it the backward.
            watched = [values[place] if place < len(args) else values[place].detach() for place in saved_places]
            before_unpacking(backward, functools.partial(_check, watched, versions(watched)))
        return outputs

    return call


def _places_among(saved: Sequence[Tensor | None], values: Sequence[Any]) -> list[int]:
    def storages(value: Any) -> set[int]:
        inner = inner_tensors(value) if isinstance(value, Tensor) else []
        return {storage_id(tensor) for tensor in inner if is_plain(tensor) and not tensor.is_inference()}

    kept = set().union(*map(storages, saved))
    return [place for place, value in enumerate(values) if kept & storages(value)]


def _check(watched: list[Tensor], earlier: list[int]) -> None:
    if torch.compiler.is_compiling():  # compiled autograd cannot trace the counters
        return
    for tensor, now, before in zip(watched, versions(watched), earlier):
        if now != before:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"the backward of a compiled graph reads its input or output of shape {list(tensor.shape)}. "
                "Update a clone of it instead, or update it after the backward."
            )
