"""Build kernels in other threads, ahead of their first launch.

Inductor builds its own in parallel. A replayed kernel would be built when it first runs, one after another.
"""

import concurrent.futures
import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vendorfuse.lowering.runtime.offline import example_of
from vendorfuse.lowering.runtime.recording import Descriptor, Dynamic, LaunchRecord, Pointer

THREADS = 4

Build = Callable[[LaunchRecord, torch.device], None]


@contextlib.contextmanager
def building() -> Iterator[Build]:
    """A function that starts a build. The block's end waits for all. An error is left for the launch itself to meet."""

    def start(launch: LaunchRecord, device: torch.device) -> None:
        pool.submit(_build, getattr(importlib.import_module(launch.module), launch.kernel), launch, device)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        yield start


def _build(kernel: Any, launch: LaunchRecord, device: torch.device) -> None:
    from vendorfuse.kernels.compat import accepted_options, build_and_load

    with torch.get_device_module(device).device(device):  # Triton uses the current one
        arguments = list(map(_stand_in, launch.arguments.values()))
        build_and_load(kernel, arguments, launch.constants, accepted_options(launch.options))


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, Descriptor):
        return example_of(argument)
    if isinstance(argument, Dynamic):
        return argument.example
    return argument.dtype if isinstance(argument, Pointer) else argument
