"""The arguments that tell a transformers model which tokens of a batch are text, and which belong together."""

from collections.abc import Collection
from typing import Any

import torch

from vendorfuse.benchmark.errors import UsageError

SHORTEST = 1 / 3  # of the padded length
DOCUMENTS = 4  # in a packed sequence
IGNORED = -100  # transformers' label for a token that has no loss


def added(kwargs: dict[str, Any], kind: str, takes: Collection[str]) -> dict[str, Any]:
    """`takes` names the model's parameters."""
    if kind == "none":
        return kwargs
    needed = "position_ids" if kind == "packed" else "attention_mask"
    if "input_ids" not in kwargs or needed not in takes:
        raise UsageError(f"--mask {kind} needs a model that takes input_ids and {needed}")
    batch, seq = kwargs["input_ids"].shape
    position = torch.arange(seq).repeat(batch, 1)
    if kind == "packed":
        starts = torch.zeros_like(position).scatter(1, torch.randint(seq, (batch, DOCUMENTS - 1)), 1)
        return kwargs | {needed: position - (position * starts).cummax(1).values}

    shares = torch.ones(batch) if kind == "full" else torch.linspace(1, SHORTEST, batch + 1)[1:]
    is_text = position < (shares * seq).ceil()[:, None]
    is_text = is_text.flip(1) if kind == "left-padded" else is_text
    if "labels" in kwargs and "decoder_input_ids" not in kwargs:
        kwargs = kwargs | {"labels": kwargs["labels"].masked_fill(~is_text, IGNORED)}
    return kwargs | {needed: is_text.long()}
