"""What a device is, and what another package needs to add a target of its own. See docs/targets.md."""

import torch

from vendorfuse import env
from vendorfuse.lowering import targets as _targets
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.budgeted import Budgeted
from vendorfuse.lowering.targets.plans import Problem, Tile

__all__ = ["Budgeted", "Problem", "Target", "Tile", "fp8_dtype", "target_of"]


def target_of(device: torch.device | str) -> Target:
    """The target for tensors on this device: its own, unless VENDORFUSE_TARGET names another."""
    return _targets.choose(env.target(), torch.device(device))


def fp8_dtype(device: torch.device | str) -> torch.dtype:
    """The e4m3 type that the device's matmuls take: float8_e4m3fnuz on gfx942, else float8_e4m3fn."""
    return target_of(device).fp8
