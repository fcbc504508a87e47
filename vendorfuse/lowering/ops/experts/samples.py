"""Calls of the experts for checking and timing their kernels."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from vendorfuse.lowering.layout import present
from vendorfuse.lowering.ops.experts.config import ExpertsArgs, ExpertsConfig, Gating, Router
from vendorfuse.lowering.ops.quantization import Quantization
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.targets import experts as settings
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint

TIMED_BYTES = 2**29  # of the experts in a timing, unless two tokens' choices need more


def _sample(
    config: ExpertsConfig, dtypes: Mapping[str, torch.dtype], tokens: int, top_k: int, experts: int, width: int,
    inner: int,
) -> Sample:  # fmt: skip
    """With the tensors that have a dtype. Every product keeps its input's size, or float16 would overflow."""
    specs: dict[str, Any] = dict.fromkeys(("x", "addend"), ((tokens, width), {}))
    specs |= {"logits": ((tokens, experts), {}), "routing": ((tokens, top_k), {"spread": 1 / top_k})}
    specs["indices"] = (tokens, top_k), {"limit": experts}
    first = inner * (1 if config.gating.gate_half is None else 2), width
    for name, (out, into) in {"gate": first, "up": first, "down": (width, inner)}.items():
        found, spread = config.quantization_of(name), into**-0.5
        stored = into * found.bits // (8 * dtypes[name].itemsize) if found and name in dtypes else into
        matrix = (stored, out) if name in config.transposed else (out, stored)
        specs |= {name: ((experts, *matrix), {"spread": 1 if found else spread}), f"{name}_bias": ((experts, out), {})}
        if found:
            blocks = experts, math.prod(found.blocks(out, into))
            is_integer = not dtypes.get(f"{name}_zero", torch.float32).is_floating_point
            specs[f"{name}_scale"] = blocks, {"spread": spread / 2 ** (found.bits - 2)}
            specs[f"{name}_zero"] = (
                blocks,
                {"limit": 16} if is_integer else {"spread": spread if found.adds_zero else 1},
            )
    tensors = {name: TensorSpec(specs[name][0], dtype, False, **specs[name][1]) for name, dtype in dtypes.items()}
    return Sample(config, ExpertsArgs(**tensors))


def _resized(args: ExpertsArgs, config: ExpertsConfig, tokens: int, experts: int, longest: int = 2**31) -> Sample:
    """With weights that lie in memory as the call's do, and as many logits."""
    formats = present([config.quantization, config.down_quantization])
    longest += -longest % math.lcm(*(max(n, 1) for found in formats for n in (found.group, found.block_rows)))
    shape = config.shape(args, "down")
    by_column = tuple(name for name in args.names if config.shape(args, name).by_column)
    dtypes = {name: tensor.dtype for name, tensor in args._asdict().items() if tensor is not None}
    sizes = tokens, config.top_k(args), min(experts, hint(args.gate.shape[0])), min(shape.width, longest)
    sample = _sample(replace(config, transposed=by_column), dtypes, *sizes, min(shape.depth, longest))
    logits = sample.args.logits
    return replace(sample, args=sample.args._replace(logits=logits and logits._replace(shape=(tokens, args.choices))))


def for_timing(args: ExpertsArgs, config: ExpertsConfig, prefetches: bool) -> Sample:
    expert_bytes = sum(hint(getattr(args, name)[0].numel()) * getattr(args, name).itemsize for name in args.names)
    sample = _resized(args, config, args.tokens, max(TIMED_BYTES // expert_bytes, 2 * config.top_k(args)))
    # The timing divides weights by the root of the input's width. Twice that, and its check would see only the addend.
    weights = {name: getattr(sample.args, name) for name in args.names if not config.quantization_of(name)}
    undone = {name: spec._replace(spread=spec.spread * hint(args.x.shape[-1]) ** 0.5) for name, spec in weights.items()}
    return replace(sample, args=sample.args._replace(**undone))


def for_self_check(args: ExpertsArgs, config: ExpertsConfig, target: Target) -> list[Sample]:
    """A timing checks its own winner. Past these sizes, the tiles no longer grow."""
    longest = 64 if args.x.device.type == "cpu" else 2048
    return [_resized(args, config, min(args.tokens, 2), 3, longest)] if config.candidate is None else []


def _example(
    tensors: str, most_tokens: int, config: ExpertsConfig, rows: int, width: int, dtype: torch.dtype,
    experts: int = 5, inner: int = 32,
) -> Sample:  # fmt: skip
    """With x, two weights and the tensors named."""
    dtypes = dict.fromkeys(("x", "gate", "down", *tensors.split()), dtype)
    if "indices" in dtypes:
        dtypes["indices"] = torch.int64
    if found := config.quantization:
        width += -width % (found.group or 2)
        dtypes |= dict.fromkeys(dtypes.keys() & {"gate", "up", "down"}, torch.int8 if found.bits == 8 else torch.uint8)
    return _sample(config, dtypes, min(rows, most_tokens), 2, experts, width, inner)


def examples(target: Target) -> Iterator[Example]:
    def example(name: str, tensors: str, tokens: int, gating: Gating, **options: Any) -> Example:
        sample = functools.partial(_example, tensors, tokens, ExpertsConfig(gating, **options))
        return Example(name, sample, max_width=2**13, timed=sample(tokens, 2048, torch.bfloat16, 16, 3072))

    if not target.masks_safely:
        return
    halves, clamped = Gating("silu", gate_half=0), Gating("quick_gelu", 0, True, (None, 1.0), (-1.0, 1.0), 1.0)
    yield example("experts+add (1 token)", "logits addend", 1, halves, router=Router(2, renormalised=True))
    yield example(
        "experts (2 tokens, transposed, interleaved)", "logits gate_bias down_bias", 2, clamped,
        router=Router(2, rounding="bfloat16"), transposed=("gate", "down"), candidate=settings.CANDIDATES - 1,
    )  # fmt: skip
    int4 = Quantization("uint4", group=32)
    scaled = "up indices routing " + " ".join(f"{name}_scale {name}_zero" for name in ("gate", "up", "down"))
    yield example(
        "experts+dequant (1 token, int4)", scaled, 1, Gating("silu"), quantization=int4, down_quantization=int4
    )
