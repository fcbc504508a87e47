"""Torch's own attention with no mask, so that its fastest kernels apply. It stands in for a call that had one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Float, Mask
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import statically_known_true

# Programs replace the function in `torch.nn.functional` by wrappers, whose work is already in the graph.
_attend = torch.ops.aten.scaled_dot_product_attention.default


class SdpaArgs(NamedTuple):
    q: Float
    keys: Float  # perhaps with fewer heads
    values: Float
    dropped_mask: Mask = None  # not read, so Inductor does not build it


@dataclass(frozen=True)
class SdpaConfig(OpConfig):
    dtype: str
    scale: float | None = None
    is_causal: bool = False


def reference(args: SdpaArgs, config: SdpaConfig) -> list[Tensor]:
    q, keys, values = (tensor.to(named_dtype(config.dtype, tensor.dtype)) for tensor in args[:3])
    # The graph's repeats had dense rows, which the fused kernels need.
    keys, values = (t if statically_known_true(t.stride(-1) == 1) else t.contiguous() for t in (keys, values))
    is_grouped = bool(keys.shape[1] != q.shape[1])
    if is_grouped and not _fuses_groups(q, keys, values, config.is_causal):
        keys, values = (tensor.repeat_interleave(q.shape[1] // keys.shape[1], 1) for tensor in (keys, values))
        is_grouped = False
    return [_attend(q, keys, values, is_causal=config.is_causal, scale=config.scale, enable_gqa=is_grouped)]


def _fuses_groups(q: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> bool:
    """Where no fused kernel takes them, as in float32 on a GPU, torch would write out all the scores."""
    if not q.is_cuda:
        return q.is_cpu and bool(keys.shape[-1] == values.shape[-1])
    call = torch.backends.cuda.SDPAParams(q, keys, values, None, 0.0, is_causal, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def _estimate(args: SdpaArgs, config: SdpaConfig, target: Target, trains: bool) -> float | str:
    return 1.0 if target.device_type else f"it has not been timed on the {target.name} target"


SDPA = register(
    FusedOp(name="sdpa", kernel="sdpa", args=SdpaArgs, config=SdpaConfig, reference=reference, estimate=_estimate)
)
