"""Make the interpreter as unforgiving as Kunlunxin. Compiled kernels are left as they are."""

import contextlib
from unittest import mock

import numpy
import torch

from tests.support.compare import DEVICE


@contextlib.contextmanager
def poisoned_lanes():
    """A masked-off lane loads NaN, whatever `other` says."""
    if DEVICE == "cuda":
        yield
        return
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def poisoned(builder, pointers, mask, *args, **kwargs):
        loaded = load(builder, pointers, mask, *args, **kwargs)
        dead = ~numpy.broadcast_to(mask.data, loaded.data.shape)
        loaded.data.view(f"i{loaded.data.itemsize}")[dead] = -1  # all ones: a NaN in every float type
        return loaded

    with mock.patch.object(InterpreterBuilder, "create_masked_load", poisoned):
        yield


@contextlib.contextmanager
def faulting_addresses():
    """A load or store fails unless all its lanes, masked off or not, lie in the storage of one of the arguments."""
    if DEVICE == "cuda":
        yield
        return
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    run, storages = GridExecutor.__call__, []

    def noting_storages(kernel, *args, **kwargs):
        found = (arg.untyped_storage() for arg in (*args, *kwargs.values()) if torch.is_tensor(arg))
        storages[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in found]
        return run(kernel, *args, **kwargs)

    def fenced(kind):
        access = getattr(InterpreterBuilder, f"create_masked_{kind}")  # those without a mask come here too

        def checked(builder, pointers, *args, **kwargs):
            low, high = int(pointers.data.min()), int(pointers.data.max())
            high += pointers.get_element_ty().primitive_bitwidth // 8
            assert any(start <= low and high <= end for start, end in storages), f"a {kind} leaves its storage"
            return access(builder, pointers, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, f"create_masked_{kind}", checked)

    with mock.patch.object(GridExecutor, "__call__", noting_storages), fenced("load"), fenced("store"):
        yield
