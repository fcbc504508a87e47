"""The targets by name, and which one a device is."""

import functools

import torch

from vendorfuse.lowering.targets import nvidia
from vendorfuse.lowering.targets.base import Target

CPU = Target("cpu", device_type=None)
GENERIC = Target("generic")
TARGETS = {target.name: target for target in (*nvidia.TARGETS, GENERIC, CPU)}


def named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"unknown vendorfuse target {name!r}; valid targets: {', '.join(TARGETS)}")
    return TARGETS[name]


def detect(device: torch.device) -> Target:
    if device.type != "cuda":
        return CPU
    return nvidia.detect(device) or GENERIC


@functools.cache
def choose(name: str, device: torch.device) -> Target:
    """The named target, or for "" the device's own, with that device's limits."""
    return (named(name) if name else detect(device)).fitted_to(device)
