"""Time work as a CUDA graph, from a cold cache. Only then does a few microseconds' kernel show its own time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch

from vendorfuse.lowering.tuning import timer

T = TypeVar("T")
ROUNDS = 11


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The default one cannot be captured. The BLAS keeps a workspace for each, so there is only one."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def timing_on(device: torch.device) -> Iterator[None]:
    """On our own stream. No other could reuse the memory that is freed inside, so it goes back to the driver."""
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        torch.cuda.synchronize()  # the user's work would disturb the timing
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def captured(work: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """Its replay, and the results that a replay fills. The work must have run before."""
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode():  # a capture resets the generator's state, which may have been made in that mode
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            results = work()
        finally:
            graph.capture_end()
    return torch.inference_mode()(graph.replay), results


def replay_us(
    replays: Mapping[str, Callable[[], None]], device: torch.device, flush_bytes: int
) -> dict[str, list[float]]:
    """Each one's time in each round. Reading evicts the cache, and leaves it nothing to write back."""
    scratch = torch.zeros(flush_bytes // 4, dtype=torch.float32, device=device)

    def from_cold(replay: Callable[[], None]) -> float:
        for _ in range(3):  # which also lets the host get ahead of the card
            scratch.sum()
        return 1e3 * timer.device_ms(replay, 1, device)

    for replay in replays.values():
        replay()
    return timer.interleaved({name: functools.partial(from_cold, replay) for name, replay in replays.items()}, ROUNDS)
