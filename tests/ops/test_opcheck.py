"""`torch.library.opcheck` on every op that we register, with the calls that the ops' examples lead to."""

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
from vendorfuse.lowering.op import OPS, op_of
from vendorfuse.lowering.ops.attention.config import Axes, Masking
from vendorfuse.lowering.ops.attention.live_keys import LIVE_KEYS, LiveKeysConfig
from vendorfuse.lowering.ops.attention.sdpa import SDPA, SdpaConfig
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig
from vendorfuse.lowering.ops.flash_attention.summary import SUMMARY, SummaryConfig
from vendorfuse.lowering.ops.linear.accumulate import LINEAR_ACCUMULATE, AccumulateConfig
from vendorfuse.lowering.ops.linear.config import LinearArgs
from vendorfuse.lowering.ops.materialize import MATERIALIZE, MaterializeConfig
from vendorfuse.lowering.runtime import dispatch, self_check
from vendorfuse.lowering.tag import compile_tag

TARGET = targets.choose("sm90" if DEVICE == "cpu" else "", torch.device(DEVICE))
EXAMPLES = {example.name: example for example in fused_ops.examples(TARGET)}
TAG = compile_tag(TARGET.name).to_json()
TRACING = "test_aot_dispatch_dynamic"  # takes most of the time
QUICK = ("test_schema", "test_autograd_registration", "test_faketensor")


def sample_of(name):
    return EXAMPLES[name].sample(6, 64, BF16)


FIRST_OF_EACH_OP = {op_of(sample_of(name).config).name: name for name in reversed(EXAMPLES)}.values()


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
    """(op, arguments) of an example's fused op, and of the kernels' ops in its forward and backward."""
    sample = sample_of(name)
    args = self_check.arguments(sample, torch.device(DEVICE), backward=True)
    with _KernelCalls() as kernels:
        self_check.run(self_check.caller(sample, TARGET.name), args)
    fused = op_of(sample.config).overload
    return [(fused, (*args, sample.config.to_json(), TAG)), *kernels.calls]


def calls_without_an_example():
    x = rand(6, 64)
    with _KernelCalls() as kernels:
        ops.quick_gelu(x, out=torch.empty_like(x))
    norm = (x.clone().requires_grad_(), 2.0, [-1], False, None, TAG)
    materialize = MATERIALIZE.overload, (x, MaterializeConfig().to_json(), TAG)
    linear = LinearArgs(x, rand(64, 64), residual=rand(6, 64))
    accumulate = LINEAR_ACCUMULATE.overload, (*linear, AccumulateConfig().to_json(), TAG)
    summary = LiveKeysConfig(Axes(1, 1, 1, 64, 64, (("mask", "b,s"),)), Masking(), dtype="bfloat16")
    live_keys = LIVE_KEYS.overload, (x.mT.contiguous().mT, None, summary.to_json(), TAG)
    heads = (rand(1, count, 6, 16).requires_grad_() for count in (2, 1, 1))
    axes, heads = Axes(1, 2, 6, 16, 16, ()), tuple(heads)
    sdpa = SDPA.overload, (*heads, None, SdpaConfig("float32", axes, 0.25, is_causal=True).to_json(), TAG)
    flash = FlashArgs(*(head.detach() for head in heads), bias=rand(1, 2, 6, 6))
    mask_summary = SUMMARY.overload, (*flash, SummaryConfig(FlashConfig("float32", axes, 1.0)).to_json(), TAG)
    vector_norm = torch.ops.vendorfuse.linalg_vector_norm.default, norm
    return [vector_norm, materialize, accumulate, live_keys, sdpa, mask_summary, *kernels.calls]


def opcheck(calls, checks):
    def allclose(a, b, *args, original=torch.allclose, **kwargs):
        """The schema's check looks for writes with it, and torch's takes no fp8."""
        return original(*(t.float() if t.itemsize == 1 else t for t in (a, b)), *args, **kwargs)

    assert calls
    for op, args in calls:
        with mock.patch("torch.allclose", allclose):
            torch.library.opcheck(op, args, test_utils=checks)


def cases(first, others):
    return [pytest.param(name, marks=first if name in FIRST_OF_EACH_OP else others) for name in EXAMPLES]


def test_no_registered_op_is_left_out():
    assert all(map(dispatch.load_kernels, OPS.values()))
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("vendorfuse::")}
    registered.discard("vendorfuse::store_and_sum")  # test_match_kinds.py's own
    registered -= {name for name in registered if name.endswith("_fallback")}  # after a fault: see `offline_faults`
    calls = calls_without_an_example()
    for name in (*FIRST_OF_EACH_OP, *EXAMPLES):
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
def test_ops_without_an_example(checks):
    opcheck(calls_without_an_example(), checks)
