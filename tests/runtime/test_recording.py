"""Recording an op's launches, and compiling them with no GPU."""

import dataclasses
import os
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tests.support.compare import BF16, F32, rand
from tests.support.observe import launches
from vendorfuse import ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.op import call
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.runtime import offline
from vendorfuse.lowering.runtime.recording import Dynamic, Pointer, launches_of
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.lowering.targets.base import TritonTarget

GFX942 = TritonTarget("hip", "gfx942", 64)


def model(x, residual, weight):
    """Add and RMSNorm, rounded as Llama rounds them, then QuickGELU."""
    roundings = (("sum", "bfloat16"), ("partial", "bfloat16")) if x.dtype == BF16 else ()
    config = NormConfig(roundings=roundings, sum_dtype=dtype_name(x.dtype))
    tag = compile_tag(os.environ["VENDORFUSE_TARGET"])
    y, total = call(NormArgs(x, residual, weight=weight, eps=1e-6), config, tag)
    return ops.quick_gelu(y), total


def meta(rows, width, dtype=BF16, grad=True):
    shapes = (rows, width), (rows, width), (width,)
    return [torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad) for shape in shapes]


@pytest.fixture(autouse=True)
def sm90(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "sm90")


def test_recording_runs_nothing_and_lists_what_a_run_launches():
    with launches() as ran:
        recorded = launches_of(model, *meta(600, 40))
    assert not ran
    args = [rand(*arg.shape, dtype=BF16).requires_grad_() for arg in meta(600, 40)]
    with launches() as ran:
        sum(model(*args)).sum().backward()
    assert sorted(launch.kernel for launch in recorded) == sorted(ran.elements())
    assert [launch.backward for launch in recorded] == [False, False, True, True, True]


def test_a_launch_holds_its_settings_and_arguments():
    x, residual, weight = meta(8192, 4097, grad=False)
    norm, _ = launches_of(model, x[:, 1:], residual[:, :-1], weight[:-1])
    assert (norm.kernel, norm.grid, norm.options) == ("rms_norm_forward", (8192,), {"num_warps": 8})
    assert norm.constants["BLOCK"] == 4096 and norm.arguments["rows"] == 8192
    assert (norm.arguments["X"], norm.arguments["OTHER"]) == (Pointer(BF16, False, True), Pointer(BF16, True, True))


@pytest.mark.smoke
def test_dynamic_sizes_stay_dynamic_and_get_no_guard():
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.empty(6, 256, requires_grad=True), static_shapes=False)
    norm, *backward = launches_of(ops.rms_norm, x)
    assert norm.arguments["rows"] == Dynamic(6) and not norm.constants["WIDTH"]
    assert backward and not mode.shape_env.guards


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "problems"),
    [
        pytest.param("sm80", [(2048, 8192, F32), (2048, 1000, BF16)], marks=pytest.mark.slow),
        ("sm90", [(64, 4096, BF16), (4096, 16384, BF16), (256, 65536, BF16)]),
        pytest.param("sm100", [(65536, 128, BF16)], marks=pytest.mark.slow),
    ],
)
def test_nvidia_kernels_compile_with_wide_loads_and_no_spills(name, problems, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", name)
    target = targets.named(name)
    recorded = [launch for problem in problems for launch in launches_of(model, *meta(*problem))]
    assert len(recorded) >= 4 * len(problems)
    for launch, binary in zip(recorded, offline.build(recorded, target.offline), strict=True):
        assert isinstance(binary, offline.Binary), (launch, binary)
        assert binary.registers > 0 and binary.spilled_bytes == 0 and binary.shared_bytes <= target.shared_bytes, launch
        assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", binary.assembly), launch


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "wide_load"), [(GFX942, "load_dwordx4"), (targets.named("sm90").offline, ".v4.b32")])
def test_spills_and_failures_are_reported_for_each_launch(gpu, wide_load, tmp_path, monkeypatch):
    (tmp_path / "aborting.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    norm, _ = launches_of(model, *meta(64, 4096, grad=False))
    aborts = dataclasses.replace(norm, module="aborting")
    invalid = dataclasses.replace(norm, constants=norm.constants | {"BLOCK": 1000})
    crowded = dataclasses.replace(launches_of(model, *meta(4096, 16384, grad=False))[0], options={"num_warps": 1})
    good, aborted, rejected, spilling = offline.build([norm, aborts, invalid, crowded], gpu)
    assert good.spilled_bytes == 0 < spilling.spilled_bytes and 0 < good.registers < spilling.registers
    assert wide_load in good.assembly
    assert "status -6" in aborted.reason and "power of 2" in rejected.reason
