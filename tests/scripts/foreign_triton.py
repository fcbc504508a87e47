"""Compile launches with another Triton than the project's: Huawei's, or 3.0, from which the other forks stem.

A script for an environment without torch. It reads a JSON list of launches and prints a JSON line for each.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
import traceback
import types
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

SOC = "Ascend910B3"  # of the A2 and A3 chips; the 950 has a larger buffer

# The kernels alone, without the package's `__init__`, which imports torch.
sys.modules["vendorfuse"] = types.ModuleType("vendorfuse")
sys.modules["vendorfuse"].__path__ = [str(Path(__file__).parents[2] / "vendorfuse")]


def lower(launch, target, stage_names):
    """The IR after these stages. Both releases take arguments by their position."""
    kernel = getattr(importlib.import_module(launch["module"]), launch["kernel"])
    given, pointers = launch["values"], launch["pointers"]
    signature, constants = {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, given.get(parameter.name)
        key = name if target.backend == "npu" else index
        if name in pointers:
            signature[key] = "*" + pointers[name]
        elif parameter.is_constexpr or value is None or (value == 1 and not parameter.do_not_specialize):
            constants[key] = value
        else:
            signature[key] = "fp32" if isinstance(value, float) else "i32" if value < 2**31 else "i64"

    backend, context, stages = make_backend(target), ir.context(), {}
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options)
    modules = [backend.get_module_map()] if target.backend == "npu" else []
    source = ASTSource(kernel, signature, constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), *modules, context)
    metadata = dict(vars(options))
    for name in stage_names:
        module = stages[name](module, metadata)
    return str(module)


def ascend_linalg(launch, attempts=4):
    """Huawei's triton-adapter-opt 3.2.0 reads freed memory in its pass `triton-to-unstructure`. That kills about 2 in
    100 runs on some kernels, and the other runs all give the same IR. A crash that repeats is ours to avoid.
    """
    try:
        return lower(launch, GPUTarget("npu", SOC, 0), ["ttir", "ttadapter"])
    except subprocess.CalledProcessError as error:
        if error.returncode > 0 or attempts == 1:  # a signal's code is negative
            raise
    return ascend_linalg(launch, attempts - 1)


def ascend(launch):
    """Up to the plan of the buffers. The last step, to a binary, needs CANN, so the exit code says nothing."""
    import ascendnpuir

    linalg = ascend_linalg(launch)
    compiler = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
    flags = [f"--enable-{name}=true" for name in ("auto-multi-buffer", "hfusion-compile", "triton-kernel-compile")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [compiler, "kernel.mlir", f"--target={SOC}", *flags, "--save-temps=.", "-o", "kernel"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        log = done.stdout + done.stderr
        if not Path(folder, "module.hivm.opt.mlir").exists():
            raise RuntimeError((re.findall(r"ub overflow.*|LLVM ERROR.*", log) or [log[:2000]])[0])
    return {"ir": linalg, "log": log}


def triton_3_0(launch):
    """As far as the forks share upstream's code."""
    import triton

    assert triton.__version__.startswith("3.0."), triton.__version__
    return {"ir": lower(launch, GPUTarget("cuda", 80, 32), ["ttir"])}


def main():
    build = {"ascend": ascend, "triton-3.0": triton_3_0}[sys.argv[1]]
    for launch in json.load(sys.stdin):
        try:
            result = build(launch)
        except Exception as error:
            said = getattr(error, "stderr", None) or b""  # by a tool that Triton ran
            result = {"error": traceback.format_exc(limit=0)[:2000] + said.decode()[:2000]}
        print("result", json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
