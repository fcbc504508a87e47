"""The targets by name, and which one a device is."""

import dataclasses
import functools
import importlib.metadata
import re
import warnings

import torch

from vendorfuse.lowering.targets import amd, ascend, kunlunxin, metax, nvidia
from vendorfuse.lowering.targets.base import Target
from vendorfuse.names import spelled_as

ENTRY_POINTS = "vendorfuse.targets"

CPU = Target("cpu", device_type=None)
GENERIC = Target("generic")
# In the order of detection. Four vendors call their devices `cuda`, and some mimic NVIDIA's further.
_VENDORS = (ascend, kunlunxin, metax, amd, nvidia)
_DETECTED = [target for vendor in _VENDORS for target in vendor.TARGETS]
TARGETS = {target.name: target for target in (*_DETECTED, GENERIC, CPU, *nvidia.RELATIVES)}


@functools.cache
def installed() -> dict[str, Target]:
    """Other packages' targets, which therefore get the first look at a device, and then ours."""
    added: dict[str, Target] = {}
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            target = entry.load()
            if not isinstance(target, Target):
                raise TypeError(f"expected an instance of Target, not {target!r}")
            if target.name in TARGETS or target.name in added:
                raise ValueError(f"there is a target named {target.name!r} already")
        except Exception as error:
            warnings.warn(f"vendorfuse ignores the target {entry.value}: {type(error).__name__}: {error}", stacklevel=2)
        else:
            added[target.name] = target
    return added | TARGETS


def named(typed: str) -> Target:
    plain = re.sub(r"(?i)^(sm_?\d+)[af]$", r"\1", typed)  # nvcc's sm_90a is for the same cards as sm_90
    name = spelled_as(installed(), typed if typed in installed() else plain)
    if name not in installed():
        raise ValueError(f"unknown vendorfuse target {typed!r}; valid targets: {', '.join(installed())}")
    return installed()[name]


def detect(device: torch.device) -> Target:
    if device.type in ("cpu", "meta"):
        return CPU
    if device.type == "cuda" and not torch.cuda.is_available():  # a fake tensor's
        return GENERIC
    unknown = GENERIC if device.type == "cuda" else Target(device.type, device_type=None)
    return next((target for target in installed().values() if target.owns(device)), unknown)


@functools.cache
def choose(name: str, device: torch.device) -> Target:
    """The named target, or for "" the device's own. On its vendor's device it has that device's limits."""
    own = detect(device)
    target = named(name) if name else own
    if own is GENERIC or not own.device_type:  # nothing is known against the name
        return target.fitted_to(device) if device.type == target.device_type else target
    # Another device's target runs here too, but only with the conversions that this one has.
    target = dataclasses.replace(target, converts_to=tuple(t for t in target.converts_to if t in own.converts_to))
    return target.fitted_to(device) if isinstance(own, type(target)) else target
