"""Torch's own attention with no mask, so that its fastest kernels apply. It stands in for attention that had one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Float, Mask, needs_gradient
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import with_dense_rows
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.config import Axes
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.targets.base import Target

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
    axes: Axes
    scale: float
    is_causal: bool = False
    is_written_out: bool = False


def reference(args: SdpaArgs, config: SdpaConfig) -> list[Tensor]:
    # The graph's repeats had dense rows, which the fused kernels need.
    q, keys, values = map(with_dense_rows, layouts.standard(args, config.axes)[:3])
    keys, values = (shared.expand(q.shape[0], config.axes.heads, -1, -1) for shared in (keys, values))
    dtype, group = named_dtype(config.dtype, q.dtype), config.axes.group
    # Under autocast, eager sums the gradients of a head's repeats in float32.
    is_summed_wide = needs_gradient(args) and not keys.dtype == values.dtype == dtype
    if group > 1 and (
        is_summed_wide or not _fuses_groups(q.to(dtype), keys.to(dtype), values.to(dtype), config.is_causal)
    ):
        keys, values, group = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1), 1
    options = {"is_causal": config.is_causal, "scale": config.scale, "enable_gqa": group > 1}
    return [layouts.as_in_graph(_attend(q.to(dtype), keys.to(dtype), values.to(dtype), **options), config.axes)]


def _fuses_groups(q: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> bool:
    """Where no fused kernel takes them, as in float32 on a GPU, torch would write out all the scores."""
    if not q.is_cuda:  # the CPU's kernel rounds a group's gradient after each head
        return q.is_cpu and bool(keys.shape[-1] == values.shape[-1]) and not needs_gradient((keys, values))
    call = torch.backends.cuda.SDPAParams(q, keys, values, None, 0.0, is_causal, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def _estimate(args: SdpaArgs, config: SdpaConfig, target: Target, trains: bool) -> float | str:
    if config.is_written_out and (config.axes.width % 8 or config.axes.value_width % 8):
        return "torch's fused attention needs heads whose width is a multiple of 8"
    return 1.0 if target.device_type else f"it has not been timed on the {target.name} target"


SDPA = register(
    FusedOp(name="sdpa", kernel="sdpa", args=SdpaArgs, config=SdpaConfig, reference=reference, estimate=_estimate)
)
