"""Results of `aot_compile` are saved and loaded, and a stack without Inductor says that it runs eagerly."""

import os
import warnings

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support.compare import BF16, build, check, rand
from tests.support.observe import ROOT, fusing, launches, run_python
from vendorfuse.lowering import tag
from vendorfuse.lowering.runtime import availability

saves_backwards = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 saves no graph that has a backward")


def plain(x, w):
    return (x * w).exp()


def norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def projected(x, w):
    return F.silu(F.linear(norm(x, w[0]), w))


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr("torch._dynamo.convert_frame.initial_global_state", None)  # 2.9 would take the last compile's
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr(availability, "has_inductor", lambda *_: False)


def save(fn, args, path, grad=False):
    compiled = build(fn).aot_compile((tuple(arg.detach().requires_grad_(grad) for arg in args), {}))
    compiled.save_compiled_function(str(path))
    return compiled


def load(path):
    with open(path, "rb") as file:
        return torch.compiler.load_compiled_function(file)


@pytest.mark.parametrize(
    "grad", [pytest.param(False, marks=pytest.mark.smoke), pytest.param(True, marks=saves_backwards)]
)
@pytest.mark.parametrize(("fn", "patterns"), [(plain, []), (norm, ["rms_norm"])])
def test_saved_and_loaded(fn, patterns, grad, tmp_path):
    args = rand(8, 64), rand(64)
    with fusing(*patterns, backward=grad):
        compiled = save(fn, args, tmp_path / "saved", grad)
        check(fn, *args, grad=grad, compiled=load(tmp_path / "saved"))
    check(fn, *args, grad=grad, compiled=compiled)


@saves_backwards
def test_a_loaded_backward_refuses_an_overwritten_input(tmp_path):
    x, w = rand(8, 64).requires_grad_(), rand(64).requires_grad_()
    save(norm, (x, w), tmp_path / "saved", grad=True)
    y = load(tmp_path / "saved")(x, w)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="the backward of a compiled graph reads its input"):
        y.sum().backward()


def test_another_version_loads_only_what_has_no_fused_op(tmp_path, monkeypatch):
    args = rand(8, 64), rand(64)
    for fn in (plain, norm):
        save(fn, args, tmp_path / fn.__name__)
    monkeypatch.setattr(tag, "_digest", lambda: "other")
    check(plain, *args, compiled=load(tmp_path / "plain"))
    with pytest.raises(RuntimeError, match="another version of vendorfuse"):
        load(tmp_path / "norm")


LOADER = """
import sys, torch
torch._dynamo.config.enable_aot_compile = True
loaded = torch.compiler.load_compiled_function(open(sys.argv[1], "rb"))
args = torch.load(sys.argv[2])
from tests.support.observe import launches
with launches() as ran:
    y = loaded(*args)
    grads = torch.autograd.grad(y.sum(), args) if y.requires_grad else ()
torch.save([dict(ran), y, *grads], sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "grad"), [(1, False), pytest.param(32, True, marks=saves_backwards)])
def test_loaded_in_a_fresh_process_with_empty_caches(rows, grad, tmp_path):
    args = [rand(n, 64, dtype=BF16).requires_grad_(grad) for n in (rows, 32)]
    compiled = save(projected, args, tmp_path / "saved", grad)
    with launches() as ran:
        y = compiled(*args)
        grads = torch.autograd.grad(y.sum(), args) if grad else ()
    torch.save(args, tmp_path / "tensors")
    kept = {name: os.environ[name] for name in ("TRITON_INTERPRET", "VENDORFUSE_STRICT") if name in os.environ}
    kept["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # a guard of the saved function
    run_python(
        "-c", LOADER, tmp_path / "saved", tmp_path / "tensors", **kept,
        PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")]), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"),
    )  # fmt: skip
    ran_there, *got = torch.load(tmp_path / "tensors")
    assert ran and ran_there == dict(ran)
    torch.testing.assert_close(got, [y, *grads])


def test_without_inductor_the_error_names_the_cause(no_inductor, tmp_path):
    with pytest.raises(RuntimeError, match=r"only what Inductor builds\. Inductor has no backend"):
        save(norm, (rand(8, 64), rand(64)), tmp_path / "saved")


def test_running_eagerly_is_told_once_and_reported_for_each_graph(no_inductor):
    with warnings.catch_warnings(record=True) as caught, vendorfuse.record() as report:
        warnings.simplefilter("always")
        for fn in (plain, norm):
            check(fn, rand(8, 64), rand(64))
    assert sum("runs eagerly" in str(warning.message) for warning in caught) == 1
    assert ["Inductor has no backend" in line for line in report.to_dict()["faults"]] == [True, True]
    assert "runs eagerly" in str(report)
