"""What offline.py does for the row kernels, for the vector norm's."""

import re
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from triton.backends.compiler import GPUTarget

from offline import TracedError, build, stack_bytes
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import Options
from vendorfuse.lowering import availability


def trace(shape, p, dim, dynamic=False):
    """The launches in the joint forward and backward graph, and the guards on its sizes."""
    launches, guards = [], []

    def stop(joint, *args, **kwargs):
        launches.extend(node.kwargs for node in joint.graph.nodes if "kernel_idx" in node.kwargs)
        guards.extend(guard.expr for guard in torch._guards.TracingContext.get().fake_mode.shape_env.guards)
        raise TracedError

    def backend(gm, inputs):
        fuse(gm, Options(target="sm90", force=True))
        try:
            aot_autograd(fw_compiler=stop, partition_fn=stop)(gm, inputs)
        except TracedError:
            return lambda *args: (args[-1],)

    torch.compiler.reset()
    x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.dim())))
    torch.compile(lambda x: x.norm(p, dim), backend=backend)(x)
    assert len(launches) >= 2
    for launch in launches:
        assert not {"X", "X_TIES", "DY"} & set(launch["tensors_to_clone"]), "Inductor would copy an input"
    return launches, guards


def main():
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    availability.why_not_runnable = lambda *_: availability.triton_problem()

    for dim in (1, (0, 2)):
        launches, guards = trace((300, 2000, 50), 2, dim, dynamic=True)
        assert isinstance(launches[0]["kwargs"]["width"], torch.fx.Node), "the sizes were made constants"
        assert not guards, f"another size would recompile: {guards}"

    for problem in [((16384, 4096), 1.5, 1), ((16384, 4096), -torch.inf, 0), ((64, 256, 1000), -2.1, (0, 2))]:
        for launch in trace(*problem)[0]:
            binary = build(launch, 90)
            assert stack_bytes(binary) == 0, launch
            assert re.search(r"ld\.global\S*\.v4\.b32", binary.asm["ptx"]), launch
    print("compiled")


if __name__ == "__main__":
    main()
