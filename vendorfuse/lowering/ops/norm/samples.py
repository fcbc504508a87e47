"""Calls of the row norm for checking its kernels."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.ops.norm.config import MODULATION_ARGS, ModulationConfig, NormArgs, NormConfig
from vendorfuse.lowering.ops.norm.quant import to_nearest
from vendorfuse.lowering.samples import Example, Sample, TensorSpec, few_rows, with_shapes
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import Size, hint


def rows_and_width(args: NormArgs, config: NormConfig) -> tuple[Size, Size]:
    """The width is that of all groups together. The residual may be larger than x."""
    shapes = [tensor.shape for tensor in present([args.x, args.residual])]
    rank = max(map(len, shapes))
    dims = [dim - rank for dim in config.rows_order(range(rank))]
    sizes = [max((shape[dim] for shape in shapes if -dim <= len(shape)), key=hint) for dim in dims]
    return math.prod(sizes[: -config.dims]), math.prod(sizes[-config.dims :])


def _shapes(rows: int, width: int) -> dict[str, tuple[int, ...]]:
    matrices = dict.fromkeys(("x", "residual", "gate", "x2", "mod_gate2", "mod_shift"), (rows, width))
    return {name: matrices.get(name, (width,)) for name in NormArgs._fields} | {"static_scale": ()}


def for_self_check(args: NormArgs, config: NormConfig, target: Target) -> list[Sample]:
    """The width stays, as the kernel is built for it, unless it is so small that the gradient is all rounding."""
    width = min(max(hint(rows_and_width(args, config)[1]), 8 * config.groups), 2**15 * config.groups)
    sample = Sample(replace(config, dims=1, axes=None, order=None), with_shapes(args, _shapes(few_rows(width), width)))
    return [sample.untrained() if config.quant or config.modulation else sample]


def _example(tensors: str, rows: int, width: int, dtype: torch.dtype, **options: Any) -> Sample:
    """With x and the tensors named. It rounds as Llama does."""
    names, shapes = ["x", *tensors.split()], _shapes(rows, width)
    config = NormConfig(**options, sum_dtype=dtype_name(dtype) if "residual" in names else None)
    if dtype.itemsize == 2:
        points = {"partial": not config.offset, "sum": "residual" in names}
        points |= dict.fromkeys(("branch", "normed", "mod_gain", "mod_product"), bool(config.modulation))
        config = replace(config, roundings=tuple((point, dtype_name(dtype)) for point in points if points[point]))
    specs = {name: TensorSpec(shapes[name], dtype, trained=not (config.quant or config.modulation)) for name in names}
    return Sample(config, NormArgs(**specs, eps=1e-6))


def _modulated_twice(rows: int, width: int, dtype: torch.dtype) -> Sample:
    """As in SD3.5. Its backward has no kernel."""
    modulation = ModulationConfig(1.0, dtype_name(dtype))
    return _example(" ".join(("residual", *MODULATION_ARGS)), rows, width, dtype, centred=True, modulation=modulation)


def examples(target: Target) -> Iterator[Example]:
    def example(name: str, tensors: str, **options: Any) -> Example:
        return Example(name, functools.partial(_example, tensors, **options))

    yield example("rms_norm", "weight")
    yield example("add+rms_norm", "residual weight")
    yield example("rms_norm (Gemma)", "weight", offset=1.0)
    yield example("add+rms_norm (Gemma)", "residual weight", offset=1.0)
    yield example("rms_norm+add+rms_norm", "residual weight branch_weight", branch=NormConfig(), branch_eps=1e-6)
    yield example("add+layer_norm", "residual weight bias", centred=True, consumers=3)
    yield example("gate+rms_norm", "gate weight", gate="silu", gate_first=True, groups=2)
    yield example("layer_norm+gate", "gate weight bias", centred=True, gate="silu")
    yield Example("add+layer_norm+modulation", _modulated_twice, width=3072)
    int8 = to_nearest(torch.int8, keep_unquantized=True)
    yield example("add+rms_norm+quant (int8)", "residual weight smooth", quant=int8)
    yield example("add+rms_norm+quant (fp8)", "residual weight", quant=to_nearest(target.fp8))
    yield example("rms_norm+quant (fp8, groups)", "weight", quant=to_nearest(target.fp8, group=32))
    yield example("vector_norm (normalize)", "", divisor="floored")
