"""Time whole models at steady state, and replay them as CUDA graphs."""

import contextlib
import functools
import gc
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from vendorfuse.benchmark.step import Call
from vendorfuse.lowering.tuning import timer

MAX_ROUNDS_FACTOR = 3  # a close pair gets up to this many times the rounds asked for
MIN_PAIRS = 10  # of rounds, for a median of their ratios


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Or each collection would walk the compilers' heaps, for a second, and perhaps in the middle of a timing."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def time_interleaved(
    calls: Mapping[str, tuple[Callable[[], Any], float]],
    rounds: int,
    wait: Callable[[], None],
    pair: Sequence[str] = (),
) -> dict[str, dict[str, Any]]:
    """Each call's milliseconds in each round, and their median, minimum and maximum.

    Each call comes with the seconds that it runs for in a round. While the two named in `pair` are too close to tell
    apart, whichever leads, they get more rounds.
    """
    timers = {name: functools.partial(_steady_ms, call, seconds, wait) for name, (call, seconds) in calls.items()}
    times = timer.interleaved(timers, rounds)
    paired = {name: timers[name] for name in pair if name in timers}
    for index in range(rounds, MAX_ROUNDS_FACTOR * rounds):
        if len(paired) != 2 or not _are_close(*(times[name] for name in paired)):
            break
        for name, ms in timer.interleaved(paired, rounds=1, first=index).items():
            times[name] += ms
    return {
        name: {"median": statistics.median(ms), "min": min(ms), "max": max(ms), "rounds": ms}
        for name, ms in times.items()
    }


def speedup(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> float:
    """Over the rounds that both ran.

    Round by round, if there are many: a host can change its speed by half, and two medians then fall either side.
    """
    pairs = list(zip(theirs.get("rounds", ()), ours.get("rounds", ()))) or [(theirs["median"], ours["median"])]
    if len(pairs) >= MIN_PAIRS:
        return float(statistics.median(a / b for a, b in pairs))
    return float(statistics.median(a for a, _ in pairs) / statistics.median(b for _, b in pairs))


def _are_close(a: list[float], b: list[float]) -> bool:
    """Their medians are within 1% plus the wider of their ranges."""
    first, second = statistics.median(a), statistics.median(b)
    return abs(first - second) < 0.01 * min(first, second) + max(max(ms) - min(ms) for ms in (a, b))


def _steady_ms(call: Callable[[], Any], seconds: float, wait: Callable[[], None]) -> float:
    """Only the second half counts. A card at its power cap takes the first to settle on this contender's clock."""
    half_ms = 1e3 * seconds / 2
    calls, spent_ms = 1, timer.host_ms(call, 1, wait)
    while spent_ms < half_ms:
        more = min(calls, math.ceil((half_ms - spent_ms) * calls / spent_ms))
        calls += more
        spent_ms += more * timer.host_ms(call, more, wait)
    return timer.host_ms(call, calls, wait)


def peak_bytes(call: Call) -> int:
    """The most device memory that a call holds at once, beyond what is held before it."""
    gc.collect()  # garbage freed during the call would hide part of its peak
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    call()
    return torch.accelerator.max_memory_allocated() - before


class Graphs:
    """CUDA graphs that share their memory, so a replay's results last only until another graph's replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # failed ones too: freeing one may free cuBLAS's workspace

    def capture(self, call: Call) -> tuple[Callable[[], None], Call]:
        """The replay alone, and one that also gives the results and keeps their memory.

        The call must have run on the current stream, which must not be the default.
        """
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with warnings.catch_warnings(), torch.cuda.graph(graph, self._pool, torch.cuda.current_stream()):
            warnings.simplefilter("ignore")
            # Raise before a wait for the device reaches CUDA, where it would spoil this capture and later ones.
            torch.cuda.set_sync_debug_mode("error")
            try:
                results = call()
            finally:
                torch.cuda.set_sync_debug_mode("default")

        def replay_for_results() -> dict[str, torch.Tensor]:
            graph.replay()
            return results

        return graph.replay, replay_for_results
