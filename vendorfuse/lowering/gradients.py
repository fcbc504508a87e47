"""Gradients from an op's PyTorch definition, where a backward kernel cannot serve."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from vendorfuse.torch_compat import is_plain


def need_definition(*grads: Tensor | None) -> bool:
    """Under `create_graph=True`, or for a batch of gradients."""
    return torch.is_grad_enabled() or not all(grad is None or is_plain(grad) for grad in grads)


def by_definition(
    definition: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradient of each input, given those of `definition(*inputs)`. Autograd can differentiate them again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or an input that is computed from another would pass its gradient on twice.
        own = [t if t is None else t.view_as(t) if again and t.requires_grad else _leaf(t) for t in inputs]
        pairs = [(result, grad) for result, grad in zip(definition(*own), grads) if grad is not None]
    if not pairs:
        return [None] * len(inputs)
    results, sent = zip(*pairs)
    found = iter(
        torch.autograd.grad(results, [t for t in own if t is not None], sent, create_graph=again, allow_unused=True)
    )
    return [None if t is None else next(found) for t in own]


@contextlib.contextmanager
def inside_op() -> Iterator[None]:
    """For `by_definition` in a kernel op's fallback. Torch switches autograd off in an op, and this undoes that."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def dense(result: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """A fallback's result as a kernel gives it: contiguous, and in memory of its own."""
    assert result is not None
    return result.new_empty(result.shape, dtype=dtype).copy_(result)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
