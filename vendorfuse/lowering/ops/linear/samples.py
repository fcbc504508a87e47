"""Calls of a fused linear for checking its kernels."""

import functools
from dataclasses import replace

import torch

from vendorfuse.lowering.ops.linear.config import LinearArgs, LinearConfig
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint


def for_self_check(args: LinearArgs, config: LinearConfig, target: Target) -> list[Sample]:
    """The kernel follows how a weight lies in memory."""
    weights = {"weight": args.weight, "up": args.up, "down": args.down}
    by_column = tuple(
        name
        for name, weight in weights.items()
        if weight is not None and hint(weight.stride(0 if name in config.transposed else 1)) != 1
    )
    return with_dense_weights(args, replace(config, transposed=by_column))


def with_dense_weights(args: LinearArgs, config: LinearConfig) -> list[Sample]:
    """Ragged along every axis. On a card, two more are long enough for a persistent kernel's ring to go round."""
    config = replace(config, tf32=False, blas_if_slower=False)
    found = [_sized(args, config, M=141, N=136, K=200)]
    if args.x.device.type != "cpu":
        found += [_sized(args, replace(config, block_m_256=tall), M=70001, N=16, K=392) for tall in (False, True)]
    return found


def _sized(args: LinearArgs, config: LinearConfig, M: int, N: int, K: int) -> Sample:
    first = N if config.gate_half is None else 2 * N
    shapes = {"x": (M, K), "weight": (first, K), "bias": (first,), "up": (N, K), "down": (N, N), "residual": (M, N)}
    shapes["before"] = M, 24
    shapes |= {name: shapes[name][::-1] for name in config.transposed}
    given = {name: t for name, t in args._asdict().items() if t is not None and name != "up_x"}
    # What the forward saves follows the gradients that are wanted, if the tensors tell.
    tells = any(t.requires_grad for t in given.values())
    specs = {
        name: TensorSpec(shapes.get(name, (N,)), t.dtype, t.requires_grad or not tells) for name, t in given.items()
    }
    sample = Sample(config, LinearArgs(**specs))
    return sample if args.before is None else sample.untrained()


def _example(tensors: str, activation: str, rows: int, width: int, dtype: torch.dtype) -> Sample:
    """With x, a square weight and the tensors named."""
    rows = min(rows, 2**24)
    shapes = {"x": (rows, width), "residual": (rows, width), "bias": (width,), "down_bias": (width,)}
    shapes["before"] = rows, 48
    specs = {name: TensorSpec(shapes.get(name, (width, width)), dtype) for name in ("x", "weight", *tensors.split())}
    sample = Sample(LinearConfig(activation=activation), LinearArgs(**specs))
    return sample.untrained() if "before" in specs else sample


def examples(target: Target) -> list[Example]:
    found = [
        Example(
            "linear+quick_gelu+linear", functools.partial(_example, "bias down down_bias", "quick_gelu"), 512, 1024
        ),
        Example("linear+linear+add (gated)", functools.partial(_example, "up down residual", "silu"), 512, 1024),
        Example("linear (concatenated)", functools.partial(_example, "bias before", "gelu_tanh"), 512, 1024),
    ]
    return found if target.masks_safely else []
