"""Without a GPU, take the GPU's path as far as it goes: trace the kernels that Inductor would host.

A script, because it needs a process without TRITON_INTERPRET.
"""

import os
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from triton.backends.compiler import GPUTarget

from tests.patterns import test_modulation, test_norm_family, test_quant, test_rope, test_rope_streams
from tests.support.formulas import add_rms_norm, quick_gelu
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.lowering.runtime import availability
from vendorfuse.torch_compat.patches.kernel_ir_cache import caching_kernel_ir

INPUTS = {
    "X", "OTHER", "W", "B", "BRANCH_W", "SMOOTH", "STATIC_SCALE", "H", "G", "DY", "DY2", "DY3", "DSUM", "PARTS",
    "PARTS2", "COS", "SIN", "X_TIES", "X2", "MOD_GATE", "MOD_GATE2", "MOD_SCALE", "MOD_SHIFT", "MOD_SCALE2",
    "MOD_SHIFT2", "W2",
}  # fmt: skip


class TracedError(Exception):
    pass


def trace(fn, *shapes, dynamic=False, trained=4, target="sm90"):
    """Check the launches in the joint forward and backward graph, and return the guards on its sizes."""
    found = SimpleNamespace()

    def stop(joint, *args, **kwargs):
        found.launches = [node.kwargs for node in joint.graph.nodes if "kernel_idx" in node.kwargs]
        found.guards = [guard.expr for guard in torch._guards.TracingContext.get().fake_mode.shape_env.guards]
        raise TracedError

    def backend(gm, inputs):
        fuse(gm, Options(target=target, force=True))
        try:
            with caching_kernel_ir():
                aot_autograd(fw_compiler=stop, partition_fn=stop)(gm, inputs)
        except TracedError:
            return lambda *args: [None] * len(gm.graph.output_node().args[0])

    torch.compiler.reset()
    args = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=i < trained) for i, shape in enumerate(shapes)]
    for arg in args * dynamic:
        torch._dynamo.maybe_mark_dynamic(arg, list(range(arg.dim())))
    torch.compile(fn, backend=backend)(*args)
    assert len(found.launches) >= (2 if trained else 1)
    for launch in found.launches:
        assert not INPUTS & set(launch["tensors_to_clone"]), "Inductor would copy an input"
    assert any(isinstance(launch["kwargs"]["rows"], torch.fx.Node) for launch in found.launches) == dynamic
    return found.guards


def norm_and_gelu(x, residual, w, _):
    y, total = add_rms_norm(x, residual, w)
    return quick_gelu(y), total


def rows_and_columns(rows, width):
    return (rows, width), (rows, width), (width,), (width,)


def layers_that_are_alike_share_their_analysis():
    source = triton.compiler.compiler.ASTSource
    with mock.patch.object(
        source, "make_ir", mock.create_autospec(source.make_ir, side_effect=source.make_ir)
    ) as built:
        trace(lambda x: quick_gelu(quick_gelu(quick_gelu(x))), (6, 256))
    assert built.call_count == 2  # forward and backward


def stays_whole_without_inductor():
    """Each op reaches its kernel at run time, with the options that this Triton knows."""
    x = torch.empty(6, 256, requires_grad=True)
    compiled = torch.compile(quick_gelu, backend="vendorfuse", options={"vendorfuse.target": "kunlunxin"}, dynamic=True)
    no_device = mock.patch("torch.cpu.device", create=True)
    with mock.patch("triton.JITFunction.run") as run, no_device:
        compiled(x).sum().backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x).sum().backward()
    calls = [event.name for event in profile.events()]
    assert run.call_count == 4 and calls.count("vendorfuse::quick_gelu_kernel") == 2, calls
    assert "isOpenCmpNan" not in run.call_args.kwargs


def pretend_there_is_a_gpu():
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    os.environ["VENDORFUSE_SELF_CHECK"] = "0"
    availability.why_not_runnable = lambda *_: availability.triton_problem()


def main():
    pretend_there_is_a_gpu()
    guards = trace(lambda x, w: norm_and_gelu(x, x.cumsum(0), w, w), (6, 256), (256,), dynamic=True)
    guards += trace(lambda x: x.norm(2, (0, 2)), (300, 2000, 50), dynamic=True)
    for fn in (test_modulation.twice, test_modulation.two_branches):
        shapes = (2, 6, 256), (2, 6, 256), *[(2, 1, 256)] * 5
        guards += trace(lambda x, r, *m, fn=fn: fn(x, r, m), *shapes, dynamic=True, trained=0)
    guards = [guard for guard in guards if not (guard.is_Equality and guard.lhs.is_Symbol and guard.rhs.is_Symbol)]
    assert not guards, f"another size would recompile: {guards}"

    for sizes in [(64, 4096), (4096, 16384), (256, 65536)]:  # each has a backward of its own
        trace(norm_and_gelu, *rows_and_columns(*sizes))
    for name in ("gated layer norm", "norm, add, norm", "normalize"):
        trace(test_norm_family.CASES[name][1], *rows_and_columns(2048, 512))
    trace(test_quant.after_add("groups"), *rows_and_columns(2048, 512), trained=0)
    trace(test_rope.partial, (2, 64, 512), (128,), (1, 64, 128), (1, 64, 128), trained=2)
    streams = (1, 512, 24, 128), (1, 4096, 24, 128), (128,), (128,), (4608, 128, 2)
    trace(test_rope_streams.double(test_rope_streams.diffusers), *streams)
    for target in ("gfx942", "ascend"):  # their grids are capped
        guards = trace(norm_and_gelu, *rows_and_columns(6, 256), dynamic=True, target=target)
        assert all(guard.is_Equality for guard in guards), guards
    layers_that_are_alike_share_their_analysis()
    stays_whole_without_inductor()
    print("traced")


if __name__ == "__main__":
    main()
