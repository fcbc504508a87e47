"""What the user asks for, and the model and inputs that come of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.torch_compat.tensors import inner_tensors, tree_leaves

PHASES = ("prefill", "decode", "generate", "train")
MASKS = ("full", "left-padded", "right-padded", "packed", "none")
ATTENTIONS = ("sdpa", "eager")
EXPERTS = ("batched_mm", "grouped_mm")
QUANTIZATIONS = ("int8", "fp8", "int4", "int8-cast", "int4-packed")
PROMPT_TOKENS = 128
NEW_TOKENS = 64
SPARE_POSITIONS = 128  # in the cache after the prompt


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
    capacity: int | None = None  # the static cache's slots
    tokens: int | None = None  # the new ones, in generate
    mask: str | None = None  # one of MASKS
    attention: str | None = None  # transformers' implementation
    experts: str | None = None  # likewise
    quantize: str | None = None  # one of QUANTIZATIONS
    lora_rank: int | None = None

    def __post_init__(self) -> None:
        if self.quantize and self.autocast:
            raise UsageError("--autocast keeps the weights in float32, so it cannot go with --quantize")
        if self.quantize and self.phase == "train" and not self.lora_rank:
            raise UsageError("quantised weights cannot be trained, so --quantize needs --lora-rank in --phase train")
        if self.quantize == "int4" and self.phase == "train":
            raise UsageError("torch's int4 kernel has no backward; train with --quantize int4-packed")
        if self.mask is not None and self.has_cache:
            raise UsageError(f"--mask applies to --phase prefill or train, not {self.phase}")
        if self.capacity is not None and not self.has_cache:
            raise UsageError(f"--capacity applies to --phase decode or generate, not {self.phase}")
        if self.tokens is not None and self.phase != "generate":
            raise UsageError(f"--tokens applies to --phase generate, not {self.phase}")
        if self.tokens is not None and self.tokens < 2:
            raise UsageError("--tokens must be at least 2, as generate compiles nothing for the first")

    def refuse(self, flags: Iterable[str], why: str) -> None:
        """For a kind of model to which these flags do not apply."""
        for flag in flags:
            if getattr(self, flag):
                raise UsageError(f"--{flag.replace('_', '-')} does not apply to {self.model}, which {why}")

    @property
    def has_cache(self) -> bool:
        return self.phase in ("decode", "generate")

    def cache_sizes(self) -> tuple[int, int, int]:
        """For a transformers model: the prompt's tokens, the new ones, and the slots that hold both."""
        seq = self.seq or PROMPT_TOKENS
        new = (self.tokens or NEW_TOKENS) if self.phase == "generate" else 1
        capacity = seq + max(new, SPARE_POSITIONS) if self.capacity is None else self.capacity
        if capacity < seq + new:
            raise UsageError(
                f"--capacity {capacity} cannot hold the prompt's {seq} tokens and {new} more; it needs {seq + new}"
            )
        return seq, new, capacity


@dataclass
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    train: bool
    batch: int | None = None
    seq: int | None = None
    mask: str | None = None
    capacity: int | None = None
    tokens: int | None = None  # the new ones, if the model is a `Generation`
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


def stored_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A quantised tensor's own `nbytes` is that of the floats that it stands for."""
    return sum(inner.nbytes for tensor in tensors for inner in inner_tensors(tensor))
