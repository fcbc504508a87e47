"""What the driver says of the card."""

import ctypes
import sys

import torch

from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.nvidia import Nvidia


def name(device: torch.device, target: Target) -> str:
    """With its limits, as a partition of a card may have the whole one's name."""
    found = torch.get_device_module(device).get_device_name(device)
    return f"{found}, {target.cores} cores, {target.shared_bytes} bytes shared, {target.l2_bytes} of L2"


def driver(own: Target) -> str:
    """The release of its interface. Other vendors' comes with their torch."""
    if not isinstance(own, Nvidia):
        return str(torch.version.hip or torch.version.cuda)
    version = ctypes.c_int()
    ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return str(version.value)


def free_bytes(device: torch.device) -> int:
    """With what torch holds in reserve, which it gives back before it fails."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
