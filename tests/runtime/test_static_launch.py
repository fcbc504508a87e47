"""Inductor launches our kernels with its static launcher, and its own as it always does."""

import pytest
import torch

from tests.support.compare import DEVICE
from tests.support.observe import launches, needs_hopper

OURS = {"rms_norm_forward", "rms_norm_backward", "sum_rows"}


@needs_hopper
@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="it reads Inductor's private attributes")
def test_our_kernels_get_the_static_launcher_and_inductors_own_stay_plain():
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.utils import fresh_cache

    def layer(x, weight):
        return torch.nn.functional.rms_norm(x.sin(), weight.shape, weight, 1e-6)

    args = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(1030, 256), (256,)]]
    compiled = torch.compile(layer, backend="vendorfuse", options={"vendorfuse.force": True})

    def step():
        y = compiled(*args)
        return [y, *torch.autograd.grad(y, args, y.detach())]

    with fresh_cache():
        first = step()
        with launches() as ran:
            second = step()
        graphs = [vars(module) for module in PyCodeCache.modules if hasattr(module, "call")]

    kernels = {name: value for graph in graphs for name, value in graph.items() if name.startswith(("triton_", *OURS))}
    ours = [kernel for name, kernel in kernels.items() if not name.startswith("triton_")]
    theirs = [kernel for name, kernel in kernels.items() if name.startswith(("triton_poi", "triton_per", "triton_red"))]
    assert {kernel.fn.__name__ for kernel in ours} == OURS <= ran.keys()
    assert all(kernel.launchers and all(launcher._is_static for launcher in kernel.launchers) for kernel in ours)
    assert theirs and all(type(kernel) is CachingAutotuner and "run" not in vars(kernel) for kernel in theirs)
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(second[0], layer(*args))
