"""Time whole models at steady state, and replay them as CUDA graphs."""

import contextlib
import gc
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from vendorfuse.cli.measuring.step import Call

Turn = tuple[Callable[[], Any], float]  # what to call, and for how many seconds
MOST_ROUNDS = 3  # times as many as were asked for
LEAST_PAIRS = 10  # of rounds, for a median of their ratios


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Or each collection would walk the compilers' heaps, for a second, and perhaps in the middle of a turn."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def in_turns(
    turns: Mapping[str, Turn], rounds: int, wait: Callable[[], None], rivals: Sequence[str] = ()
) -> dict[str, dict[str, Any]]:
    """A call's milliseconds in each round, and their median, least and most. Each round starts with another contender.

    While two `rivals` are too close to call, whichever leads, they go on alone.
    """
    times: dict[str, list[float]] = {name: [] for name in turns}

    def play(names: Sequence[str], first: int) -> None:
        for name in (names[(first + i) % len(names)] for i in range(len(names))):
            times[name].append(1e3 * _seconds_per_call(*turns[name], wait))

    for first in range(rounds):
        play(list(turns), first)
    pair = [times[name] for name in rivals if name in times]
    while len(pair) == 2 and len(pair[0]) < MOST_ROUNDS * rounds and _are_close(*pair):
        play(rivals, len(pair[0]))
    return {
        name: {"median": statistics.median(ms), "min": min(ms), "max": max(ms), "rounds": ms}
        for name, ms in times.items()
    }


def speedup(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> float:
    """Over the rounds that both played.

    Round by round, if there are many: a host can change its speed by half, and two medians then fall either side.
    """
    pairs = list(zip(theirs.get("rounds", ()), ours.get("rounds", ()))) or [(theirs["median"], ours["median"])]
    if len(pairs) >= LEAST_PAIRS:
        return float(statistics.median(a / b for a, b in pairs))
    return float(statistics.median(a for a, _ in pairs) / statistics.median(b for _, b in pairs))


def _are_close(a: list[float], b: list[float]) -> bool:
    """Their medians are within 1% plus the wider of their ranges."""
    first, second = statistics.median(a), statistics.median(b)
    return abs(first - second) < 0.01 * min(first, second) + max(max(ms) - min(ms) for ms in (a, b))


def _seconds_per_call(call: Callable[[], Any], seconds: float, wait: Callable[[], None]) -> float:
    """Only the second half counts. A card at its power cap takes the first to settle on this contender's clock."""

    def run(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            call()
        wait()
        return perf_counter() - start

    calls, spent = 1, run(1)
    while spent < seconds / 2:
        more = min(calls, math.ceil((seconds / 2 - spent) * calls / spent))
        calls, spent = calls + more, spent + run(more)
    return run(calls) / calls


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
