"""Without a GPU, take the GPU's path as far as it goes: trace the kernels that Inductor would host.

A script, because it needs a process without TRITON_INTERPRET.
"""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from triton.backends.compiler import GPUTarget

from formulas import add_rms_norm, quick_gelu
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import Options
from vendorfuse.lowering import availability

INPUTS = {"X", "R", "W", "H", "DY", "DY2", "DY3", "DSUM", "PARTS"}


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


def main():
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    availability.why_not_runnable = lambda *_: availability.triton_problem()

    guards = trace("sm90", 6, 256, torch.bfloat16, dynamic=True).guards
    guards = [guard for guard in guards if any(symbol.is_integer for symbol in guard.free_symbols)]  # not on eps
    assert not guards, f"another size would recompile: {guards}"

    for problem in [(64, 4096), (4096, 16384), (256, 65536)]:  # each has a backward of its own
        trace("sm90", *problem, torch.bfloat16)
    print("traced")


if __name__ == "__main__":
    main()
