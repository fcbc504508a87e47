"""Calls of adapted linears for checking their kernels."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from vendorfuse.lowering.ops.low_rank.config import LowRankArgs, LowRankConfig
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint


def _sample(config: LowRankConfig, dtypes: Mapping[str, torch.dtype], M: int, N: int, K: int, rank: int) -> Sample:
    """With the tensors that have a dtype. Every product keeps its input's size."""
    shapes = {"weight": (N, K), "bias": (N,), "a": (rank, K), "h": (M, rank), "b": (N, rank)}
    spreads = {"weight": K**-0.5, "a": K**-0.5, "b": rank**-0.5 / config.scale}
    specs = {}
    for name, dtype in dtypes.items():
        shape = (M, N) if name == "residual" else shapes.get(name[:-1], (M, K))
        specs[name] = TensorSpec(
            shape[:: -1 if name in config.transposed else 1], dtype, spread=spreads.get(name[:-1], 1)
        )
    return Sample(config, LowRankArgs(**specs))


def for_self_check(args: LowRankArgs, config: LowRankConfig, target: Target) -> list[Sample]:
    """Ragged along every axis. The kernels follow the rank, and how a weight lies in memory."""
    given = {name: tensor for name, tensor in args._asdict().items() if tensor is not None}
    matrices = config.matrices(args)._asdict()
    by_column = tuple(name for name in given if name.startswith("weight") and hint(matrices[name].stride(1)) != 1)
    config = replace(config, transposed=by_column, tf32=False, blas_if_slower=False)
    dtypes = {name: tensor.dtype for name, tensor in given.items()}
    return [_sample(config, dtypes, M=141, N=136, K=200, rank=hint(matrices["b0"].shape[1]))]


def _example(tensors: str, activation: str | None, wide: bool, rows: int, width: int, dtype: torch.dtype) -> Sample:
    """With x, a square weight and the tensors named. If they are `wide`, a bfloat16 base has float32 adapters."""
    own = torch.float32 if wide and dtype == torch.bfloat16 else dtype
    dtypes = {name: own if name[:-1] in ("a", "h", "b") else dtype for name in ("x", "weight0", *tensors.split())}
    config = LowRankConfig(adapter_dtype="float32" if own != dtype else None, scale=2.0, activation=activation)
    return _sample(config, dtypes, min(rows, 2**24), width, width, rank=16 if wide else 4)


def examples(target: Target) -> list[Example]:
    found = [
        Example("linear+low_rank (gated)", functools.partial(_example, "a0 b0 weight1 a1 b1", "silu", True), 512, 1024),
        Example("linear+low_rank", functools.partial(_example, "bias0 a0 b0 weight1 h1 b1", None, False), 512, 1024),
    ]
    return found if target.masks_safely else []
