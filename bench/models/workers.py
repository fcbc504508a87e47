"""The model suite's processes. `precompile` fills each contender's caches, and `run` measures from them."""

import contextlib
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import filelock

from bench import gpu_lock
from bench.models import caches, weight_traffic
from bench.models.suite import Job
from vendorfuse.benchmark.contenders import compilers
from vendorfuse.benchmark.errors import is_out_of_memory, one_line
from vendorfuse.benchmark.trial import Method, Trial, default_device

# Each process would take 15 s over them. They hold no kernel, and every contender needs them before its clock starts.
# Not transformers' modeling_utils: it imports torchao, which starts CUDA, and that does not survive a fork.
_IMPORTED_ONCE = [__name__, "torch._inductor.compile_fx", "transformers.generation.utils"]


@dataclass(frozen=True)
class Failure:
    reason: str
    out_of_memory: bool = False


def precompile(
    jobs: Sequence[Job], method: Method, folder: str, max_workers: int, memory: float
) -> Iterator[tuple[Job, str, Failure]]:
    """Each compiler of each row, from empty caches, in a process of its own. As many run at once as fit.

    Their seconds are noted in the caches. Yields those that fail.
    """
    waiting = [(job, name) for job in jobs for name in compilers(job.also) if not caches.is_filled(folder, job, name)]
    # The longest first. A tuned mode times each distinct kernel, and so takes minutes even for a few layers.
    waiting.sort(key=lambda task: (task[1] not in task[0].also, -task[0].effort))
    resumed = {task for task in waiting if caches.was_interrupted(folder, *task)}
    running: dict[Any, tuple[Job, str, _Worker]] = {}
    with contextlib.ExitStack() as stack:
        while waiting or running:
            room = 0.95 * memory - sum(job.building_bytes for job, _, _ in running.values())
            task = next((task for task in waiting if task[0].building_bytes <= room or not running), None)
            if task and len(running) < max_workers:
                waiting.remove(task)
                worker = _Worker(stack, task[0], method, folder, only=task[1])
                running[worker.pipe] = *task, worker
                continue
            job, name, worker = running.pop(multiprocessing.connection.wait(list(running))[0])
            if isinstance(outcome := worker.last_answer(), Failure):
                yield job, name, outcome
            else:
                caches.record_time(folder, job, name, None if (job, name) in resumed else outcome)


def run(wave: Sequence[Job], method: Method, folder: str) -> Iterator[tuple[Job, dict[str, Any] | Failure]]:
    """All rows compile at once, and are then timed one at a time. A process that dies costs only its own."""
    with contextlib.ExitStack() as stack:
        ready = []
        for job, worker in [(job, _Worker(stack, job, method, folder)) for job in wave]:
            if failure := worker.answer():
                yield job, failure
                worker.stop()
            else:
                ready.append((job, worker))
        for job, worker in ready:
            with contextlib.suppress(ConnectionError):
                worker.pipe.send("measure")
            yield job, worker.last_answer()


class _Worker:
    def __init__(self, stack: contextlib.ExitStack, job: Job, method: Method, folder: str, only: str = "") -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_IMPORTED_ONCE)
        self.pipe, their_end = context.Pipe()
        self._process = context.Process(
            target=_work, args=(job, replace(method, also=job.also), folder, only, their_end)
        )
        self._process.start()
        their_end.close()
        stack.callback(self.stop)

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Failure(f"its process ended with status {self._process.exitcode}")

    def last_answer(self) -> Any:
        try:
            return self.answer()
        finally:
            self._process.join(0.2)  # for it to release its semaphores
            self.stop()

    def stop(self) -> None:
        """Its memory is free once it has gone. Left to itself, it would first walk the compilers' heaps."""
        self._process.kill()
        self._process.join()


def _work(job: Job, method: Method, folder: str, only: str, pipe: Any) -> None:
    """Answers with the seconds of `only`; or with None and then, when told to measure, its row. Or with a Failure."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.makedirs(folder, exist_ok=True)
    tempfile.tempdir = folder
    try:
        device = default_device()
        lock = filelock.FileLock(os.path.join(folder, "card"))  # which a dead process does not keep
        waits = gpu_lock.lock_autotuning(lock) if device.type == "cuda" else []
        trial = Trial(job.request, method, device, _progress(job), str(caches.folder_of(folder, job)))
        seconds = trial.compile(only)
        if only:
            pipe.send(seconds[only] - sum(waits) if only in seconds else Failure(trial.notes[-1]))
        else:
            pipe.send(None)
            pipe.recv()
            pipe.send(trial.measure() | weight_traffic.measure(trial.workload, job.request, device))
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass  # the suite was interrupted
    except Exception as error:
        if not is_out_of_memory(error):
            traceback.print_exc()
        pipe.send(Failure(one_line(error), is_out_of_memory(error)))


def _progress(job: Job) -> Callable[[str], None]:
    start = time.monotonic()
    return lambda doing: print(f"[{time.monotonic() - start:4.0f} s] {job.name}: {doing}", flush=True)
