"""Run the CDNA GEMM's source under Triton's interpreter, with its layouts erased.

The interpreter has one thread of control, so the LDS is modelled at its least forgiving: a tile reads as NaN
unless waits and barriers put its write after every wave's earlier reads, and before this one.
"""

import importlib.util
import inspect
from types import SimpleNamespace

import numpy
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor

from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.compat import interpreted_launch


class Slot:
    """`state` goes from "copying" through "committed" and "written" to "visible". A "clobbered" one stays so."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype
        self.values, self.state, self.has_readers = None, "empty", False

    def store(self, values, state="written"):
        is_free = not self.has_readers and self.state in ("empty", "visible")
        self.values, self.state = values, state if is_free else "clobbered"

    def load(self, layout):
        self.has_readers = True
        if self.state == "visible":
            return self.values
        return narrow(tl.full(self.shape, float("nan"), tl.float32), self.dtype)

    def permute(self, order):
        return SimpleNamespace(load=lambda layout: tl.permute(self.load(layout), order))


class Machine:
    """AMD's instructions, on the memory of these tensors."""

    def __init__(self, tensors):
        self.slots = []
        self.elements = numpy.sort(numpy.concatenate([_addresses(tensor) for tensor in tensors]))

    def allocate(self, dtype, shape, layout):
        ring = [Slot(shape[1:], dtype) for _ in range(shape[0])]
        self.slots += ring
        return SimpleNamespace(shape=shape, index=ring.__getitem__)

    def advance(self, before, after):
        for slot in self.slots:
            slot.state = after if slot.state == before else slot.state

    def wait_group(self, outstanding):
        if outstanding == 0:  # the kernel never has more than one group in flight
            self.advance("committed", "written")

    def barrier(self):
        self.advance("written", "visible")
        for slot in self.slots:
            slot.has_readers = False

    def pointers(self, corner, offsets, mask):
        pointers, used = corner + offsets, mask.handle.data
        assert offsets.dtype == tl.int32 and (offsets.handle.data[used].view("uint32") < 2**30).all()
        addresses = pointers.handle.data[used]
        nearest = self.elements.take(self.elements.searchsorted(addresses), mode="clip")
        assert (nearest == addresses).all(), "an address is outside the tensors"
        return pointers

    def load(self, corner, offsets, mask):
        return tl.load(self.pointers(corner, offsets, mask), mask, other=0.0)

    def names(self):
        """For the kernel's module."""
        erased = {
            "arange": lambda start, end, layout: tl.arange(start, end),
            "zeros": lambda shape, dtype, layout: tl.full(shape, 0, dtype),
            "convert_layout": lambda values, layout: values,
            "SliceLayout": lambda *_: None,
            "allocate_shared_memory": self.allocate,
            "static_range": range,
            "program_id": lambda axis: tl.program_id(axis),  # looked up late: a launch patches `tl`
            "num_programs": lambda axis: tl.num_programs(axis),
            "minimum": lambda x, y: tl.minimum(x, y),
        }
        copies = SimpleNamespace(
            buffer_load_to_shared=lambda slot, *source: slot.store(self.load(*source), "copying"),
            commit_group=lambda: self.advance("copying", "committed"),
            wait_group=self.wait_group,
            load_shared_relaxed=lambda slot, layout: slot.load(layout),
        )
        return {
            "tl": tl,
            "gl": SimpleNamespace(**erased, int64=tl.int64, float32=tl.float32),
            "async_copy": copies,
            "barrier": self.barrier,
            "keep_order": lambda: None,
            "buffer_load": self.load,
            "buffer_store": lambda values, *place: tl.store(self.pointers(*place), values, place[-1]),
            "mfma": lambda a, b, acc: tl.dot(widen(a), widen(b), acc, input_precision="ieee"),
        }


def _addresses(tensor):
    steps = torch.meshgrid(*(torch.arange(n) * step for n, step in zip(tensor.shape, tensor.stride())), indexing="ij")
    return (tensor.data_ptr() + tensor.itemsize * sum(steps)).flatten().numpy().astype("uint64")


def interpret(launch, path=None):
    """Make the launch, with the kernel's own source or with that at the path."""
    spec = importlib.util.spec_from_file_location("cdna_interpreted", path or inspect.getfile(launch.kernel.fn))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    names = vars(module)
    for name, value in names.items():
        if getattr(value, "fn", None) and value.fn.__module__ == spec.name:
            names[name] = (lambda *_: None) if name.endswith("_layout") else value.fn
    names.update(Machine(filter(torch.is_tensor, launch.args)).names())
    with interpreted_launch():
        GridExecutor(module.linear_cdna, launch.kernel.arg_names, launch.grid)(*launch.args, **launch.constants)
