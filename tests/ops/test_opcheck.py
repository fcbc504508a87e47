"""`torch.library.opcheck` on every op that we register, with the calls that the catalogue leads to."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support.compare import BF16, DEVICE, rand
from vendorfuse import ops
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.runtime import availability, self_check
from vendorfuse.lowering.tag import compile_tag

TARGET = targets.choose("sm90" if DEVICE == "cpu" else "", torch.device(DEVICE))
ENTRIES = {entry.name: entry for entry in fused_ops.entries(TARGET)}
TRACING = "test_aot_dispatch_dynamic"  # takes most of the time
QUICK = ("test_schema", "test_autograd_registration", "test_faketensor")


def probe_of(name):
    return ENTRIES[name].probe(6, 64, BF16)


FIRST_OF_EACH_OP = {probe_of(name).variant.op: name for name in reversed(ENTRIES)}.values()


class _KernelCalls(TorchDispatchMode):
    """The fused ops are taken apart before they get here."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "vendorfuse":
            self.calls.append((func, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return func(*args, **(kwargs or {}))


@functools.cache
def calls_of(name):
    """(op, arguments) of an entry's fused op, and of the kernels' ops in its forward and backward."""
    probe = probe_of(name)
    args = self_check.arguments(probe, torch.device(DEVICE), backward=True)
    with _KernelCalls() as kernels:
        self_check.run(probe, TARGET.name, args)
    fused = getattr(torch.ops.vendorfuse, probe.variant.op).default
    return [(fused, (*args, probe.variant.encode(), compile_tag(TARGET.name))), *kernels.calls]


def calls_of_direct_ops():
    x = rand(6, 64)
    with _KernelCalls() as kernels:
        ops.quick_gelu(x, out=torch.empty_like(x))
    norm = (x.clone().requires_grad_(), 2.0, [-1], False, None, "", compile_tag(TARGET.name))
    stored = torch.ops.vendorfuse.stored.default, (x, compile_tag(TARGET.name))
    return [(torch.ops.vendorfuse.linalg_vector_norm.default, norm), stored, *kernels.calls]


def opcheck(calls, checks):
    def allclose(a, b, *args, original=torch.allclose, **kwargs):
        """The schema's check looks for writes with it, and torch's takes no fp8."""
        return original(*(t.float() if t.itemsize == 1 else t for t in (a, b)), *args, **kwargs)

    assert calls
    for op, args in calls:
        with mock.patch("torch.allclose", allclose):
            torch.library.opcheck(op, args, test_utils=checks)


def cases(first, others):
    return [pytest.param(name, marks=first if name in FIRST_OF_EACH_OP else others) for name in ENTRIES]


def test_no_registered_op_is_left_out():
    availability.triton_problem()  # which registers the kernels' ops
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("vendorfuse::")}
    registered -= {name for name in registered if name.endswith("_fallback")}  # after a fault: see `offline_faults`
    calls = calls_of_direct_ops()
    for name in (*FIRST_OF_EACH_OP, *ENTRIES):
        if registered <= {op.name() for op, _ in calls}:
            break
        calls += calls_of(name)
    assert {op.name() for op, _ in calls} == registered


@pytest.mark.parametrize("name", cases([], pytest.mark.slow))
def test_schema_autograd_and_fake_tensors(name):
    opcheck(calls_of(name), QUICK)


@pytest.mark.parametrize("name", cases(pytest.mark.slow, pytest.mark.exhaustive))
def test_tracing(name):
    opcheck(calls_of(name), TRACING)


@pytest.mark.parametrize("checks", [QUICK, pytest.param(TRACING, marks=pytest.mark.slow)])
def test_direct_ops(checks):
    opcheck(calls_of_direct_ops(), checks)
