"""Tests run forced and strict: on the GPU if there is one, else as sm90 under Triton's interpreter."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    os.environ.setdefault("VENDORFUSE_TARGET", "sm90")
os.environ.update(VENDORFUSE_FORCE="1", VENDORFUSE_STRICT="1")
os.environ["VENDORFUSE_SELF_CHECK"] = "0"  # its launches would be counted, and a fault must fail the test
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)

import pytest

import vendorfuse
from tests.support.compare import DEVICE, fresh_compiler  # noqa: F401
from vendorfuse.lowering.runtime import fallback, self_check
from vendorfuse.lowering.tuning import autotune


@pytest.fixture(autouse=True)
def nothing_remembered():
    """A process remembers its checks, timings, faults and warnings, and workers take the tests in any order."""
    self_check.fault.cache_clear()
    autotune.own_timing.cache_clear()
    fallback._failed.clear()
    fallback._warned.clear()


@pytest.fixture
def unforced(monkeypatch):
    monkeypatch.delenv("VENDORFUSE_FORCE")


@pytest.fixture
def as_users_run(request, monkeypatch):
    """Unforced on a GPU. The kernel of every lowered site must run, and a test marked `fuses` must have such a site."""
    from tests.support.observe import launches

    if DEVICE == "cuda":
        monkeypatch.delenv("VENDORFUSE_FORCE")
    with vendorfuse.record() as report, launches() as ran:
        yield
    assert {site.kernel for site in report.sites} - {None, "blas_accumulate", "sdpa"} <= set(ran), report
    marker = request.node.get_closest_marker("fuses")
    if marker and not (DEVICE == "cuda" and marker.kwargs.get("only_forced")):
        assert ran, report


@pytest.fixture
def norms_only(monkeypatch):
    """Forced, a linear would take the norm or the add beside it."""
    monkeypatch.setenv("VENDORFUSE_DISABLE", "linear")


@pytest.fixture
def small_tiles(monkeypatch):
    """Under the interpreter, so that a short sequence has attention's whole, partial and empty tiles."""
    from vendorfuse.lowering.targets import flash
    from vendorfuse.lowering.targets.plans import Tile

    if DEVICE == "cpu":
        tile = Tile(16, 16, 4, options=(("num_stages", 1),))
        monkeypatch.setattr(flash, "hopper_forward", lambda shape: tile)
        monkeypatch.setattr(flash, "hopper_backward", lambda shape: (tile, tile))
        monkeypatch.setattr(flash, "_modest", lambda shape, block: tile)
