"""What Inductor runs in place of the experts' kernels, for a timing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.baseline import compile_baseline
from vendorfuse.lowering.ops.experts.config import ExpertsArgs, ExpertsConfig, mlp, reference, routed, weighted_sum
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.tensors import grouped_mm

_compiled: dict[Any, Callable[[ExpertsArgs], list[Tensor]]] = {}


def by_inductor(args: ExpertsArgs, config: ExpertsConfig, tag: CompileTag) -> list[Tensor]:
    """Compiled at the first call. Eager's many small launches would flatter ours."""
    key = config, *(None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in args)
    if key not in _compiled:
        _compiled[key] = compile_baseline(with_grouped_gemms if config.grouped else reference, args, config)
    return _compiled[key](args)


def with_grouped_gemms(args: ExpertsArgs, config: ExpertsConfig) -> list[Tensor]:
    """The reference with its pairs sorted by expert, so that each expert is read once."""
    indices, weights = routed(args, config)
    indices, order = indices.sort()
    ends = (indices <= torch.arange(args.gate.shape[0], device=indices.device)[:, None]).sum(1, dtype=torch.int32)

    def linear(name: str, x: Tensor) -> Tensor:
        y, bias = grouped_mm(x, config.matrices(args, name).mT, ends), args.linear(name)[-1]
        return y if bias is None else y + bias[indices].flatten(1)

    rows = mlp(args, config, args.x.reshape(-1, args.x.shape[-1])[order // config.top_k(args)], linear)
    return weighted_sum(args, config, torch.empty_like(rows).index_copy(0, order, rows), weights)
