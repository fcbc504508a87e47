"""Calls of a few rows' linears for checking their kernels."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from vendorfuse.lowering.config import dtype_name, named_dtype
from vendorfuse.lowering.ops.gemv.config import ADAPTERS, FEW_ROWS, SCALES, WEIGHTS, ZEROS, GemvArgs, GemvConfig
from vendorfuse.lowering.ops.linear import samples as gemm_samples
from vendorfuse.lowering.ops.linear.config import LinearArgs, LinearConfig
from vendorfuse.lowering.ops.norm.config import NormConfig
from vendorfuse.lowering.ops.quantization import Quantization
from vendorfuse.lowering.samples import Example, Sample, TensorSpec, with_shapes
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint, is_static


def _shapes(rows: int, depth: int, widths: dict[str, int], by_column: bool, rank: int) -> dict[str, tuple[int, ...]]:
    """`widths` has each weight's."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("norm_weight", "norm_bias", "branch_weight"), (depth,))
    for weight, width in widths.items():
        shapes |= {weight: (depth, width) if by_column else (width, depth), WEIGHTS[weight]: (width,)}
        shapes |= dict(zip(ADAPTERS[weight], ((rank, depth), (width, rank))))
    shapes |= dict.fromkeys((*SCALES.values(), *ZEROS.values()), (1,))  # until `_quantized` sizes them
    by_row = {"x": (rows, depth), "residual": (rows, depth), "addend": (rows, widths["weight0"])}
    return shapes | by_row | {"pdl_dependency": (1,)}


def _quantized(sample: Sample, stored: torch.dtype) -> Sample:
    """With weights of this dtype, and with scales that keep the results near one."""
    args, config, specs = sample.args, sample.config, {}
    assert isinstance(config, GemvConfig) and config.quantization
    depth, found = args.x.shape[-1], config.quantization
    for name in (name for name in WEIGHTS if getattr(args, name)):
        step = -1 if name in config.transposed else 1
        width = getattr(args, name).shape[::step][0]
        specs[name] = TensorSpec((width, depth * found.bits // (8 * stored.itemsize))[::step], stored, trained=False)
        blocks = (math.prod(found.blocks(width, depth)),)
        if scale := getattr(args, SCALES[name]):
            specs[SCALES[name]] = scale._replace(shape=blocks, spread=depth**-0.5 / 2 ** (found.bits - 2))
        if zero := getattr(args, ZEROS[name]):
            limit = None if zero.dtype.is_floating_point else 16
            specs[ZEROS[name]] = zero._replace(shape=blocks, limit=limit, spread=depth**-0.5 if found.adds_zero else 1)
    return Sample(config, args._replace(**specs))


def _resized(args: GemvArgs, config: GemvConfig, rows: int, max_width: int = 2**31) -> Sample:
    """With weights that lie in memory as the call's do."""
    given = {name: weight for name in WEIGHTS if (weight := getattr(args, name)) is not None}
    widths = {name: min(hint(weight.shape[name in config.transposed]), max_width) for name, weight in given.items()}
    unpacked = config.unpacked(args)
    shapes = _shapes(rows, hint(args.x.shape[-1]), widths, unpacked.by_column, unpacked.rank)
    sample = Sample(replace(config, transposed=tuple(given) if unpacked.by_column else ()), with_shapes(args, shapes))
    return (_quantized(sample, args.weight0.dtype) if config.quantization else sample).untrained()


def for_timing(args: GemvArgs, config: GemvConfig, prefetches: bool) -> Sample:
    args = args._replace(pdl_dependency=args.x if prefetches else None)
    return _resized(args, config, math.prod(map(hint, args.x.shape[:-1])))


def for_self_check(args: GemvArgs, config: GemvConfig, target: Target) -> list[Sample]:
    """The sizes stay, as the tile follows them, but for widths past those at which it stops growing."""
    rows = math.prod(map(hint, args.x.shape[:-1]))
    max_width = 40 if args.x.device.type == "cpu" else 9000 * (1 if config.gate_half is None else 2)
    if config.quantization and config.quantization.block_rows > 1:  # each half of a gate has whole blocks
        max_width += -max_width % (2 * config.quantization.block_rows)

    def sized(rows: int) -> Sample:
        return _resized(args, replace(config, tf32=False), rows, max_width)

    found = [sized(min(rows, config.max_rows))] if config.candidate is None else []  # a timing checks its winner
    if config.needs_kernel:
        found += [] if all(map(is_static, args.x.shape)) else [sized(FEW_ROWS)]
    elif rows > config.max_rows or not all(map(is_static, args.x.shape)):
        found.append(sized(config.max_rows + 1))
        if target.proven and target.gluon and config.activation:  # a larger batch goes to the Gluon GEMM
            dtype = dtype_name(named_dtype(config.dtype, args.x.dtype))
            transposed = tuple(name.removesuffix("0") for name in config.transposed)
            gemm = LinearConfig(dtype, config.activation, config.gate_half, transposed)
            tensors = LinearArgs(args.x, args.weight0, args.bias0, args.up, args.up_bias)
            found += gemm_samples.for_self_check(tensors, gemm, target)
    return [sample.untrained() for sample in found]


def _example(
    tensors: str, max_rows: int, config: GemvConfig, rows: int, width: int, dtype: torch.dtype, outputs: int = 96
) -> Sample:
    """With x, a weight and the tensors named."""
    if found := config.quantization:
        width += -width % (found.group or 2)
    shapes = _shapes(min(rows, max_rows), width, dict.fromkeys(WEIGHTS, outputs), bool(config.transposed), rank=8)
    specs = {name: TensorSpec(shapes[name], dtype, trained=False) for name in ("x", "weight0", *tensors.split())}
    sample = Sample(config, GemvArgs(**specs, eps=1e-6))
    return _quantized(sample, getattr(torch, found.codes if found.bits == 8 else "uint8")) if found else sample


def examples(target: Target) -> Iterator[Example]:
    def example(name: str, tensors: str, rows: int, **options: Any) -> Example:
        sample = functools.partial(_example, tensors, rows, GemvConfig(**options))
        return Example(name, sample, max_width=2**16, timed=sample(rows, 4096, torch.bfloat16, outputs=4096))

    if not target.masks_safely:
        return
    summed, gemma = NormConfig(sum_dtype="bfloat16"), NormConfig(offset=1.0, branch=NormConfig(), branch_eps=1e-6)
    yield example("add+rms_norm+linear (1 row)", "residual norm_weight weight1 weight2 bias0", 1, norm=summed)
    gated = "residual norm_weight branch_weight up pdl_dependency"
    yield example("rms_norm+add+rms_norm+linear (16 rows, gated)", gated, 16, norm=gemma, activation="gelu_tanh")
    yield example("layer_norm+linear (16 rows)", "norm_weight norm_bias", 16, norm=NormConfig(centred=True))
    yield example("linear+add (1 row)", "addend pdl_dependency", 1)
    yield example("linear+add (1 row, transposed)", "bias0 addend", 1, transposed=("weight0",))
    yield example("linear+add (64 rows)", "bias0 addend pdl_dependency", 64, max_rows=64)
    adapted = {"norm": NormConfig(), "activation": "silu", "adapter_scale": 2**-4, "adapter_dtype": "float32"}
    yield example("rms_norm+linear+low_rank (1 row, gated)", "up weight1 a0 b0 up_a up_b", 1, **adapted)
    yield example("linear+add+low_rank (16 rows)", "addend a0 b0", 16, adapter_scale=2**-4, adapter_dtype="bfloat16")

    int8, fp8 = Quantization("int8", scales_product=True), Quantization(dtype_name(target.fp8))
    int4 = Quantization("uint4", group=32)
    yield example(
        "rms_norm+linear+dequant (1 row, int8)", "norm_weight scale0", 1, norm=NormConfig(), quantization=int8
    )
    yield example("linear+add+dequant (16 rows, int8)", "scale0 bias0 addend", 16, quantization=int8)
    yield example("linear+dequant (1 row, fp8)", "scale0 pdl_dependency", 1, quantization=fp8)
    gated = "up scale0 up_scale zero0 up_zero"
    yield example("linear+dequant (1 row, int4, gated)", gated, 1, activation="silu", quantization=int4)
    yield example("linear+dequant (16 rows, int4)", "scale0 zero0", 16, quantization=int4)
