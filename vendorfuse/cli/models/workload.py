"""What the user asks for, and the model and inputs that come of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vendorfuse.torch_compat import tree_leaves

PHASES = ("prefill", "decode", "train")


@dataclass(frozen=True)
class Request:
    """None leaves the choice to the model."""

    model: str
    phase: str = "prefill"
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None
    layers: int | None = None
    dynamic: bool = False
    weights: str | None = None


@dataclass
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    train: bool
    batch: int | None = None
    seq: int | None = None
    cache: list[torch.Tensor] = field(default_factory=list)  # held by an argument, and written by each call
    rewind: Callable[[], None] = lambda: None  # after a call, so that the next does the same work

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*self.model.parameters(), *self.model.buffers()] if isinstance(self.model, torch.nn.Module) else []

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(leaf)] + self.cache
