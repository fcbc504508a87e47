"""The package in a fresh process: imports, the entry point, missing Triton, and the compile caches."""

import ast
import json
import re
import shutil
from unittest import mock

import pytest

from tests.support.compare import DEVICE
from tests.support.observe import ROOT, needs_hopper, run_python
from vendorfuse.lowering.runtime.availability import triton_problem
from vendorfuse.lowering.runtime.recording import kernel_names
from vendorfuse.torch_compat.patches.static_launch import launching_statically

INTERPRETER = {"TRITON_INTERPRET": "1", "VENDORFUSE_TARGET": "sm90"} if DEVICE == "cpu" else {}

COMPILE = f"""
import json, torch
from torch._dynamo.utils import counters
x = torch.ones(4, 8, device="{DEVICE}", requires_grad=True)
compiled = torch.compile(lambda x: x * torch.sigmoid(1.702 * x), backend="vendorfuse")
import vendorfuse
with vendorfuse.record() as report:
    compiled(x).sum().backward()
print(json.dumps([x.grad[0, 0].item(), counters["aot_autograd"]["autograd_cache_hit"], report.to_dict()["sites"]]))
"""
GRADIENT_AT_ONE = 1.06778


def test_importing_changes_nothing():
    run_python(
        "-c",
        """
import os, sys, torch
before = dict(os.environ)
import vendorfuse
assert dict(os.environ) == before and not torch.cuda.is_initialized()
assert not {"triton", "torch._dynamo", "torch._inductor"} & set(sys.modules)
""",
    )


@pytest.mark.smoke
@pytest.mark.slow
def test_without_triton_everything_goes_to_inductor_with_one_warning():
    script = f"""
import sys, warnings
sys.modules["triton"] = None
warnings.simplefilter("always")
{COMPILE.replace(DEVICE, "cpu")}
torch.compile(lambda x: torch.nn.functional.rms_norm(x, (8,)), backend="vendorfuse")(x)
assert torch.allclose(vendorfuse.ops.rms_norm(x), x)
"""
    out, err = run_python("-c", script, VENDORFUSE_TARGET="sm90")
    gradient, _, (site,) = json.loads(out)
    assert gradient == pytest.approx(GRADIENT_AT_ONE, abs=1e-4) and "Triton is not installed" in site["reason"]
    assert len(re.findall("Warning: vendorfuse .* Triton is not installed", err)) == 1


@pytest.mark.slow
def test_a_named_target_on_a_cpu_needs_the_interpreter():
    out, _ = run_python("-c", COMPILE.replace(DEVICE, "cpu"), VENDORFUSE_TARGET="sm90")
    assert "TRITON_INTERPRET=1" in json.loads(out)[2][0]["reason"]


@pytest.mark.smoke
@pytest.mark.slow
def test_caches_hit_but_never_across_versions(tmp_path):
    shutil.copytree(ROOT / "vendorfuse", tmp_path / "vendorfuse", ignore=shutil.ignore_patterns("__pycache__"))
    script = tmp_path / "script.py"  # beside the copy, which it therefore imports
    script.write_text(COMPILE)

    def run():
        out, _ = run_python(script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"), **INTERPRETER)
        gradient, hits, (site,) = json.loads(out)
        assert site["kernel"] == "quick_gelu"
        return round(gradient / GRADIENT_AT_ONE, 3), hits

    assert [run(), run()] == [(1, 0), (1, 1)]
    backward = tmp_path / "vendorfuse/lowering/ops/quick_gelu.py"
    backward.write_text(backward.read_text().replace("_KernelArgs(x, dy)", "_KernelArgs(x, 2 * dy)"))
    assert run() == (2, 0)


def test_only_our_kernels_are_built_for_the_static_launcher():
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    def settings(*_):
        return config.static_launch_user_defined_triton_kernels, config.compile_threads

    assert triton_problem() is None
    with mock.patch.object(AsyncCompile, "triton", settings), config.patch(compile_threads=4):
        with launching_statically(kernel_names()):
            found = [AsyncCompile().triton(name, "") for name in ("rms_norm_forward", "a_users_kernel")]
        assert found == [(True, 1), (False, 4)] and AsyncCompile.triton is settings


@needs_hopper
@pytest.mark.slow
def test_with_compile_workers_no_launch_goes_through_tritons_launcher(tmp_path):
    script = f"""
from torch._inductor.async_compile import AsyncCompile
from triton.backends.nvidia.driver import CudaLauncher
AsyncCompile.warm_pool()
AsyncCompile.wait_pool_ready()
assert AsyncCompile.use_process_pool()
CudaLauncher.__call__ = None
{COMPILE}
"""
    settings = {
        "TORCHINDUCTOR_COMPILE_THREADS": "2",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "VENDORFUSE_STRICT": "1",
    }
    for hits in (0, 1):
        gradient, found, (site,) = json.loads(run_python("-c", script, **settings)[0])
        assert gradient == pytest.approx(GRADIENT_AT_ONE, abs=1e-4) and found == hits and site["kernel"]


def test_imports_run_one_way():
    below = {"kernels": set(), "lowering": {"kernels", "torch_compat"}, "compiler": {"lowering", "torch_compat"}}
    for stage, allowed in below.items():
        for path in (ROOT / "vendorfuse" / stage).rglob("*.py"):
            imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
            names = [f"{node.module}.{alias.name}".split(".") for node in imports for alias in node.names]
            assert {name[1] for name in names if name[0] == "vendorfuse"} <= allowed | {stage, "env", "names"}, path


@pytest.mark.smoke
@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, every other test takes this path")
@pytest.mark.slow
def test_the_gpu_path_traces():
    out, _ = run_python("-m", "tests.scripts.offline")
    assert "traced" in out
