"""Calls of attention for checking its kernels."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.config import (
    MAX_WIDTH,
    AttentionArgs,
    AttentionConfig,
    Axes,
    HeadConfig,
    Masking,
)
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint

FEW_SLOTS, MANY_SLOTS = 37, 613  # one program takes the first, and several share the second
MAX_EXAMPLE_SLOTS = 4096


def _sample(config: AttentionConfig, dtypes: dict[str, torch.dtype], slots: int, table_width: int) -> Sample:
    """Of two sequences."""

    def spec(name: str) -> TensorSpec:
        sizes = config.axes.sizes | {"b": 2, "s": slots} | ({"d": table_width} if name in ("cos", "sin") else {})
        layout = dict(config.axes.layouts)[name]
        shape = tuple(math.prod(sizes[axis] for axis in dim) for dim in layout.split(","))
        limit = slots - config.axes.tokens if name == "position" else None
        return TensorSpec(shape, dtypes[name], trained=False, limit=limit)

    return Sample(config, AttentionArgs(**{name: spec(name) for name in dtypes}))


def for_self_check(args: AttentionArgs, config: AttentionConfig, target: Target) -> list[Sample]:
    """The layouts and the heads stay, as the kernel is built for them. A complex table becomes two."""
    dtypes = {name: getattr(args, name) for name, _ in config.axes.layouts if name != "result"}
    dtypes = {name: torch.float32 if t is None or t.is_complex() else t.dtype for name, t in dtypes.items()}
    table_width = 0 if args.cos is None else hint(args.cos.shape[-1])
    return [_sample(config, dtypes, slots, table_width) for slots in (FEW_SLOTS, MANY_SLOTS)]


def _example(
    tensors: str, group: int, tokens: int, options: dict[str, Any], rows: int, width: int, dtype: torch.dtype
) -> Sample:
    """With two heads in a cache of `rows` slots."""
    axes = Axes(heads=2, group=group, tokens=tokens, width=width, value_width=width, layouts=())
    dtypes = {name: {"position": torch.int64, "mask": torch.bool}.get(name, dtype) for name in tensors.split()}
    wanted = layouts.STANDARD | {"mask": "b,,t,s"}
    given = tuple((name, layouts.without_units(wanted[name], axes, has_batch=True)) for name in (*dtypes, "result"))
    config = AttentionConfig(dtype_name(dtype), replace(axes, layouts=given), scale=width**-0.5, **options)
    head = replace(config.q, half=min(config.q.half, width // 2))
    config = replace(config, q=head, k=head)
    return _sample(config, dtypes, min(max(rows, FEW_SLOTS), MAX_EXAMPLE_SLOTS), table_width=2 * config.q.half)


def examples(target: Target) -> Iterator[Example]:
    def example(name: str, tensors: str, group: int, tokens: int, **options: Any) -> Example:
        return Example(name, functools.partial(_example, tensors, group, tokens, options), 128, MAX_WIDTH)

    if not target.masks_safely:
        return
    writes = "q key_cache value_cache k v position cos sin mask"
    normed, turned = HeadConfig(1e-6, half=16), HeadConfig(half=8)
    yield example(
        "rms_norm+rope+attention (1 token)", f"{writes} q_weight k_weight", 4, 1, empty_is_zero=True, q=normed, k=normed
    )
    yield example(
        "rope+attention (5 tokens, capped, sinks)", f"{writes} sinks", 4, 5,
        cap=3.0, masking=Masking(fill=-1e9), consecutive=True, interleaved=True, q=turned, k=turned,
    )  # fmt: skip
    yield example("attention (bias, no write)", "q keys values bias", 1, 1)
