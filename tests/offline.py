"""Without a GPU, take the GPU's path as far as it goes: trace the hosted kernels, then compile each to a binary.

A script, because it needs a process without TRITON_INTERPRET.
"""

import inspect
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from formulas import add_rms_norm, quick_gelu
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import Options
from vendorfuse.lowering import availability, targets

INPUTS = {"X", "R", "W", "H", "DY", "DY2", "DY3", "DSUM", "PARTS"}
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}


class TracedError(Exception):
    pass


def model(x, residual, w):
    y, total = add_rms_norm(x, residual, w)
    return quick_gelu(y), total


def trace(target, rows, width, dtype, dynamic=False):
    """The launches in the joint forward and backward graph, and the guards on its sizes."""
    found = SimpleNamespace()

    def stop(joint, *args, **kwargs):
        found.launches = [node.kwargs for node in joint.graph.nodes if "kernel_idx" in node.kwargs]
        found.guards = [guard.expr for guard in torch._guards.TracingContext.get().fake_mode.shape_env.guards]
        raise TracedError

    def backend(gm, inputs):
        fuse(gm, Options(target=target, force=True))
        try:
            aot_autograd(fw_compiler=stop, partition_fn=stop)(gm, inputs)
        except TracedError:
            return lambda *args: (args[-1], args[-1])

    torch.compiler.reset()
    args = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in ((rows, width), (rows, width), (width,))]
    torch.compile(model, backend=backend, dynamic=dynamic)(*args)
    assert len(found.launches) >= 4
    for launch in found.launches:
        assert not INPUTS & set(launch["tensors_to_clone"]), "Inductor would copy an input"
    return found


def build(launch, capability):
    kernel = kernel_side_table.get_kernel(launch["kernel_idx"])
    given = kernel_side_table.get_constant_args(launch["constant_args_idx"]) | launch["kwargs"]
    warps = given["num_warps"] if "num_warps" in given else kernel.configs[0].num_warps
    kernel = kernel if isinstance(kernel, triton.JITFunction) else kernel.fn
    signature, constants, hints = {}, {}, {}
    for i, (name, parameter) in enumerate(inspect.signature(kernel.fn).parameters.items()):
        value = given[name]
        if parameter.annotation is triton.language.constexpr or value is None or (value == 1 and name != "rows"):
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, torch.fx.Node):
            signature[name], hints[i,] = TYPES[value.meta["val"].dtype], [["tt.divisibility", 16]]
        else:
            signature[name] = "i32" if isinstance(value, int) else "fp64"
    source = ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps})


def stack_bytes(binary):
    """Registers that spill go to the stack."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main():
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    availability.why_not_runnable = lambda *_: availability.triton_problem()

    guards = trace("sm90", 6, 256, torch.bfloat16, dynamic=True).guards
    guards = [guard for guard in guards if any(symbol.is_integer for symbol in guard.free_symbols)]  # not on eps
    assert not guards, f"another size would recompile: {guards}"

    shapes = {
        "sm80": [(2048, 8192, torch.float32), (2048, 1000, torch.bfloat16)],
        "sm90": [(64, 4096, torch.bfloat16), (4096, 16384, torch.bfloat16), (256, 65536, torch.bfloat16)],
        "sm100": [(65536, 128, torch.bfloat16)],
    }
    for target, problems in shapes.items():
        for launch in (launch for problem in problems for launch in trace(target, *problem).launches):
            binary = build(launch, int(target[2:]))
            assert binary.metadata.shared <= targets.named(target).shared_bytes, (target, launch)
            assert stack_bytes(binary) == 0, (target, launch)
            assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", binary.asm["ptx"]), (target, launch)
    print(*shapes, "compiled")


if __name__ == "__main__":
    main()
