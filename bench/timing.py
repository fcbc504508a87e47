"""GPU timing by CUDA-graph replay, with inputs and results rotated out of the L2 cache."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from vendorfuse.lowering.tuning import timer

Call = Callable[..., Any]

ROTATED_BYTES = 300e6  # six times an H200's L2
MAX_INPUT_SETS = 256
ROUNDS = 5
ROUND_US = 2000  # for each contender in a round, at least one replay


def input_set_count(bytes_moved: int) -> int:
    return max(2, min(MAX_INPUT_SETS, int(ROTATED_BYTES // bytes_moved)))


def _capture(call: Call, input_sets: Sequence[Any]) -> torch.cuda.CUDAGraph:
    """One call for each input set. The results are kept until the end, so each has memory of its own."""
    call(*input_sets[0])
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    results = [call(*inputs) for inputs in input_sets]
    graph.capture_end()
    del results
    return graph


def replay_us(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """Back to back after a first replay, so that the host's launch is hidden."""
    graph.replay()
    return 1e3 * timer.device_ms(graph.replay, replays, torch.device("cuda", torch.cuda.current_device()))


def time_us(calls: Mapping[str, Call], input_sets: Sequence[Any]) -> dict[str, float]:
    """The median time of one call of each, over interleaved rounds. Needs a current stream other than the default."""
    input_sets = list(input_sets) * max(1, 6 // len(input_sets))
    graphs = {name: _capture(call, input_sets) for name, call in calls.items()}
    replays = {name: math.ceil(ROUND_US / replay_us(graph, 1)) for name, graph in graphs.items()}
    rounds = [{name: replay_us(graph, replays[name]) for name, graph in graphs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) / len(input_sets) for name in graphs}


def peak_bytes(call: Call, inputs: Any) -> int:
    """The most memory that one call holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call(*inputs)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
