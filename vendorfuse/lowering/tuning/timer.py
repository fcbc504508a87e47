"""The one timer, for autotuning, `vendorfuse check` and the benchmarks. Callers warm up first."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch


def host_ms(call: Callable[[], Any], repeats: int, wait: Callable[[], Any]) -> float:
    """One call's time by the host's clock, which includes launching. `wait` returns once the device is idle."""
    start = perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return 1e3 * (perf_counter() - start) / repeats


def device_ms(call: Callable[[], Any], repeats: int, device: torch.device) -> float:
    """One call's time by the device's clock. Work that is already queued hides the host's time to launch it."""
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    with torch.accelerator.device_index(device.index):
        start.record()
        for _ in range(repeats):
            call()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def interleaved(timers: Mapping[str, Callable[[], float]], rounds: int, first: int = 0) -> dict[str, list[float]]:
    """Each timer's result in each round. Each round starts with the next timer, so that drift favours none."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for start in range(first, first + rounds):
        for step in range(len(names)):
            name = names[(start + step) % len(names)]
            times[name].append(timers[name]())
    return times
