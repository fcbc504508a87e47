"""The short way from Inductor's code to torch's static launcher."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.compare import DEVICE
from tests.support.observe import launches, needs_hopper
from vendorfuse.torch_compat import launching_by_address

pytestmark = pytest.mark.skipif(
    not (torch.__version__.startswith("2.11.") and torch.version.cuda), reason="other releases keep Inductor's way"
)


def made(kind, **attributes):
    instance = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def loaded(is_static=True, **changes):
    """A kernel as Inductor's code finds it: torch's own classes, down to the C++, whose arguments are listed."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner, CompileResult, Config

    seen = []
    binary = made(
        StaticallyLaunchedCudaKernel, function=11, num_warps=4, shared=512, arg_tys="OiOf", has_global_scratch=True,
        has_profile_scratch=True, C_impl=SimpleNamespace(_launch_kernel=lambda *args: seen.append(args)),
    )  # fmt: skip
    config = Config({"XBLOCK": 8})
    names = ["x", "xnumel", "y", "eps"]
    launcher = made(CompileResult, inductor_meta={"grid_type": "Grid1D"}, config=config)._gen_launcher_code(
        {"runner": binary.run}, names, ["grid_0", "grid_1", "grid_2", "stream", *names]
    )
    vars(launcher).update(config=config, store_cubin=False, _is_static=is_static)
    settings = {"triton_interpret": False, "dump_launch_params": False, "dump_launch_tensors": False} | changes
    tuner = made(
        CachingAutotuner, launchers=[launcher], inductor_meta={}, get_profiler_kwargs=lambda *_: {}, **settings
    )
    scope = {"kernel": tuner}
    with launching_by_address(), launching_by_address():  # a graph's block lies inside the backend's
        AsyncCompile().wait(scope)
    return scope["kernel"], tuner, seen


@pytest.fixture(autouse=True)
def tritons_allocator_stays():
    with mock.patch("triton.set_allocator"):
        yield


def test_later_launches_differ_only_in_passing_addresses():
    kernel, _, seen = loaded()
    x, y = torch.ones(20), torch.ones(40)[7:]
    kernel.run(x, 20, y, 0.5, stream=3)
    kernel.run(y, 33, x, 0.25, stream=5)
    assert seen == [
        (11, 3, 1, 1, 4, 512, "OiOfOO", (x, 20, y, 0.5, None, None), 3),
        (11, 5, 1, 1, 4, 512, "OiOfOO", (y.data_ptr(), 33, x.data_ptr(), 0.25, None, None), 5),
    ]


def test_tritons_launcher_and_inductors_tools_keep_the_long_way():
    x = torch.ones(8)
    kernel, tuner, _ = loaded(is_static=False)
    kernel.run(x, 8, x, 0.5, stream=0)
    assert kernel.run == tuner.run

    for setting in ("dump_launch_params", "triton_interpret"):
        kernel, tuner, _ = loaded(**{setting: True})
        assert kernel is tuner

    kernel, tuner, _ = loaded()
    kernel.run(x, 8, x, 0.5, stream=0)
    with torch.autograd.profiler.profile():
        assert kernel.run == tuner.run
    assert kernel.run != tuner.run and kernel.launchers is tuner.launchers


@needs_hopper
def test_on_the_card_the_short_way_gives_the_same_bits_forward_and_backward():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def layer(x, weight):
        return torch.nn.functional.rms_norm(x.sin(), weight.shape, weight, 1e-6)

    args = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(1030, 256), (256,)]]
    compiled = torch.compile(layer, backend="vendorfuse", options={"vendorfuse.force": True})

    def step():
        with mock.patch.object(CachingAutotuner, "run", autospec=True, side_effect=CachingAutotuner.run) as run:
            y = compiled(*args)
            results = [y, *torch.autograd.grad(y, args, y.detach())]
        return results, {call.args[0].fn.__name__ for call in run.call_args_list}

    first, by_the_tuner = step()
    with launches() as ran:  # as the other tests watch
        second, again = step()
    assert {"rms_norm_forward", "rms_norm_backward", "sum_rows"} <= (by_the_tuner & ran.keys()) - again
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(second[0], layer(*args))
