"""Gradients from an op's reference, where a backward kernel cannot serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vendorfuse.torch_compat.tensors import is_plain


def need_reference(*grads: Tensor | None) -> bool:
    """Under `create_graph=True`, or for a batch of gradients."""
    return torch.is_grad_enabled() or not all(grad is None or is_plain(grad) for grad in grads)


def only_needed(grads: Sequence[Tensor | None], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """What a backward returns for an op's arguments, its config and its tag."""
    return *(grad if is_needed else None for grad, is_needed in zip(grads, needed)), None, None


def by_reference(
    reference: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradient of each input, given those of `reference(*inputs)`. Autograd can differentiate them again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or an input that is computed from another would pass its gradient on twice.
        own = [t if t is None else t.view_as(t) if again and t.requires_grad else _leaf(t) for t in inputs]
        pairs = [(result, grad) for result, grad in zip(reference(*own), grads) if grad is not None]
    if not pairs:
        return [None] * len(inputs)
    results, sent = zip(*pairs)
    found = iter(
        torch.autograd.grad(results, [t for t in own if t is not None], sent, create_graph=again, allow_unused=True)
    )
    return [None if t is None else next(found) for t in own]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
