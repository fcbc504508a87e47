"""Run a wave of the model suite: a process for each row, all compiling at once, then timing one at a time."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import filelock

from bench.suite import Job
from vendorfuse.cli.errors import is_out_of_memory, one_line
from vendorfuse.cli.measuring.trial import Method, Trial, default_device


@dataclass(frozen=True)
class Failure:
    reason: str
    out_of_memory: bool = False


def run(wave: Sequence[Job], method: Method) -> Iterator[tuple[Job, dict[str, Any] | Failure]]:
    """Each row as soon as it is measured. A process that dies costs only its own."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        workers = []
        for job in wave:
            pipe, their_end = context.Pipe()
            process = context.Process(target=_work, args=(job, method, their_end, folder))
            process.start()
            their_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            workers.append((job, process, pipe))

        ready = []
        for job, process, pipe in workers:
            if failure := _answer(process, pipe):
                yield job, failure
                process.join()
            else:
                ready.append((job, process, pipe))
        for job, process, pipe in ready:
            with contextlib.suppress(ConnectionError):
                pipe.send("measure")
            yield job, _answer(process, pipe)
            process.join()  # its memory is free once it has gone


def _answer(process: Any, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        return Failure(f"its process ended with status {process.exitcode}")


def _work(job: Job, method: Method, pipe: Connection, folder: str) -> None:
    """Answers None once it has compiled and then, when told to measure, its row. Or else a Failure."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    tempfile.tempdir = folder
    start = time.monotonic()

    def progress(doing: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {job.name}: {doing}", flush=True)

    try:
        device = default_device()
        if device.type == "cuda":
            from bench.operators import _tune_alone

            _tune_alone(filelock.FileLock(os.path.join(folder, "card")))  # which a dead process does not keep
        trial = Trial(job.request, method, device, progress)
        trial.compile()
        pipe.send(None)
        pipe.recv()
        pipe.send(trial.measure())
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass  # the suite was interrupted
    except Exception as error:
        if not is_out_of_memory(error):
            traceback.print_exc()
        pipe.send(Failure(one_line(error), is_out_of_memory(error)))
    gc.freeze()  # or walking the compilers' heaps at exit would keep the next row waiting
