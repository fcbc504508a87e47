"""Make the interpreter as unforgiving as Kunlunxin: a masked-off lane loads NaN, whatever `other` says."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy

from compare import DEVICE


@contextlib.contextmanager
def poisoned_lanes():
    """Yields a count of those lanes. Compiled kernels are left as they are."""
    lanes = SimpleNamespace(masked_off=0)
    if DEVICE == "cuda":
        yield lanes
        return
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def poisoned(builder, pointers, mask, *args, **kwargs):
        loaded = load(builder, pointers, mask, *args, **kwargs)
        dead = ~numpy.broadcast_to(mask.data, loaded.data.shape)
        loaded.data.view(f"i{loaded.data.itemsize}")[dead] = -1  # all ones: a NaN in every float type
        lanes.masked_off += int(dead.sum())
        return loaded

    with mock.patch.object(InterpreterBuilder, "create_masked_load", poisoned):
        yield lanes
