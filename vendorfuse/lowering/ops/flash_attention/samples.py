"""Calls of attention for many queries, for checking its kernels."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.attention.config import MAX_WIDTH, Axes, Masking
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.targets.base import Target

CHECKED_TOKENS = 301  # enough for a tile that needs no mask, and the last is not full
MAX_EXAMPLE_TOKENS = 1024


def _sample(config: FlashConfig, dtypes: dict[str, torch.dtype], tokens: int) -> Sample:
    """Of two sequences, in the standard layout."""
    axes = replace(config.axes, tokens=tokens, layouts=())
    heads = axes.heads * axes.group
    shapes = {
        "q": (2, heads, tokens, axes.width), "keys": (2, axes.heads, tokens, axes.width),
        "values": (2, axes.heads, tokens, axes.value_width), "mask": (2, 1, tokens, tokens),
        "bias": (1, heads, tokens, tokens), "sinks": (heads,),
    }  # fmt: skip
    specs = {name: TensorSpec(shapes[name], dtype, banded=name == "mask") for name, dtype in dtypes.items()}
    masking = replace(config.masking, inverted=False)  # the band shows the keys that count
    return Sample(replace(config, axes=axes, masking=masking), FlashArgs(**specs))


def for_self_check(args: FlashArgs, config: FlashConfig, target: Target) -> list[Sample]:
    dtypes = {name: tensor.dtype for name, tensor in zip(args._fields, args[:6]) if tensor is not None}
    return [_sample(replace(config, axes=replace(config.axes, heads=1)), dtypes, CHECKED_TOKENS)]


def _example(tensors: str, group: int, options: dict[str, Any], rows: int, width: int, dtype: torch.dtype) -> Sample:
    """With `rows` tokens."""
    axes = Axes(heads=1, group=group, tokens=0, width=width, value_width=width, layouts=())
    config = FlashConfig(dtype_name(dtype), axes, scale=width**-0.5, **options)
    dtypes = {name: torch.bool if name == "mask" else dtype for name in f"q keys values {tensors}".split()}
    return _sample(config, dtypes, min(max(rows, 2), MAX_EXAMPLE_TOKENS))


def examples(target: Target) -> Iterator[Example]:
    def example(name: str, tensors: str, group: int, **options: Any) -> Example:
        return Example(name, functools.partial(_example, tensors, group, options), 128, MAX_WIDTH)

    if not target.fuses_attention:
        return
    yield example("attention (many queries, mask as runs)", "mask", 2, mask_is_runs=True, tokens_outer=True)
    yield example(
        "attention (many queries, bias, capped, sinks)", "mask bias sinks", 1,
        cap=3.0, masking=Masking(fill=-1e9), is_written_out=True,
    )  # fmt: skip
