"""Run test functions on two gloo ranks on loopback, under the interpreter. Tests share one pair of processes."""

import datetime
import functools
import importlib
import multiprocessing
import os
import queue
import tempfile
from unittest import mock

import pytest
import torch

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "VENDORFUSE_TARGET": "sm90", "GLOO_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1",
}  # fmt: skip

_pools = []


@pytest.fixture(scope="module", autouse=True)
def pair_of_ranks():
    """Import this into a test module."""
    yield
    _stop()


def on_two_ranks(test):
    """Its arguments must pickle."""

    @functools.wraps(test)
    def run(**kwargs):
        if not _pools:
            _start()
        _on_both(_run, test.__module__, test.__name__, kwargs)

    return run


def _start():
    with mock.patch.dict(os.environ, ENVIRONMENT):
        _pools.extend(multiprocessing.get_context("spawn").Pool(1) for _ in range(2))
    _on_both(_join, os.path.join(tempfile.mkdtemp(), "store"))


def _stop():
    while _pools:
        _pools.pop().terminate()


def _on_both(fn, *args):
    outcomes, errors = queue.Queue(), []
    for rank, pool in enumerate(_pools):
        pool.apply_async(fn, (rank, *args), callback=outcomes.put, error_callback=outcomes.put)
    try:
        for _ in _pools:
            errors += filter(None, [outcomes.get(timeout=20 if errors else 900)])
    except queue.Empty:  # a rank has died, or waits in a collective for one that failed
        _stop()
        errors.append(TimeoutError("a rank did not finish"))
    if errors:
        raise errors[0]


def _join(rank, store):
    timeout = datetime.timedelta(minutes=10)
    torch.distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)


def _run(rank, module, name, kwargs):
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**kwargs)
    except Exception as error:
        raise AssertionError(f"rank {rank}: {error!r}") from error  # torch's own may not pickle
