"""Of the processes that share a GPU, only one may time kernels at once."""

import functools
import time
from collections.abc import Callable
from typing import Any

from vendorfuse.lowering.tuning import graphs


def lock_autotuning(lock: Any) -> list[float]:
    """vendorfuse, Inductor and FlagGems pick their kernels by timing them. Make them hold the lock meanwhile.

    Returns a list that gains the seconds of each wait for it.
    """
    import triton.testing
    from torch._inductor.runtime.benchmarking import benchmarker

    waits: list[float] = []

    def alone(benchmark: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(benchmark)
        def run(candidate: Any, *args: Any, **kwargs: Any) -> Any:
            if callable(candidate):
                candidate()  # it may have to compile, which needs no card
            start = time.perf_counter()
            with lock:
                waits.append(time.perf_counter() - start)
                return benchmark(candidate, *args, **kwargs)

        return run

    benchmarker.benchmark_gpu = alone(benchmarker.benchmark_gpu)
    triton.testing.do_bench = alone(triton.testing.do_bench)
    graphs.replay_us = alone(graphs.replay_us)
    return waits
