"""What the user asks for, and the model and inputs that come of it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vendorfuse.torch_compat.tensors import tree_leaves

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
    autocast: bool = False  # to `dtype`, with fp32 weights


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
    autocast: tuple[str, torch.dtype] | None = None  # the device's type, and the dtype

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Those in which the model is called."""
        with (
            torch.set_grad_enabled(self.train),
            torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext(),
        ):
            yield

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*self.model.parameters(), *self.model.buffers()] if isinstance(self.model, torch.nn.Module) else []

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(leaf)] + self.cache

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The floats that it computes in, autocast's first. With none, float32."""
        held = [tensor.dtype for tensor in (*self.weights, *self.inputs) if tensor.is_floating_point()]
        return [self.autocast[1], *held] if self.autocast else held or [torch.float32]
