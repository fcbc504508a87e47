"""Inductor's entry points, settings and caches."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from vendorfuse.torch_compat.sizes import is_static


def inductor_wrapper(mode: str | None, options: dict[str, Any]) -> Any:
    """The callable that `torch.compile` uses for this mode and these options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def inductor_through(wrapper: Any, each_graph: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper`, but AOTAutograd's graphs go to `each_graph(build, gm, is_backward)`, where `build()` compiles gm."""
    from torch._inductor import compile_fx

    def inner(gm: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        return each_graph(lambda: compile_fx.compile_fx_inner(gm, inputs, **kwargs), gm, kwargs.get("is_backward"))

    return functools.partial(compile_fx.compile_fx, inner_compile=inner, config_patches=wrapper.config)


def compiled_without_dynamo(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """For use inside a backend, where Dynamo holds its lock."""
    from torch._inductor import compile as compile_graph
    from torch.fx.experimental.proxy_tensor import make_fx

    return compile_graph(make_fx(function)(*tensors), list(tensors), options)


def in_memory(x: torch.Tensor) -> torch.Tensor:
    """x, which Inductor then neither inlines into its readers nor computes again in the backward."""
    from torch._inductor.inductor_prims import force_stride_order

    if all(map(is_static, x.stride())):
        return force_stride_order(x, x.stride())
    return force_stride_order(x.flatten(), (1,)).view(x.shape)  # its lowering fails to sort some symbolic strides


def uncached() -> contextlib.AbstractContextManager[None]:
    """Neither Inductor nor AOTAutograd stores a graph that is compiled inside the block."""
    from torch._inductor import config

    return config.patch(fx_graph_cache=False, fx_graph_remote_cache=False)


def mode_options(mode: str) -> dict[str, Any]:
    """What a mode means, for use beside other options, which `torch.compile` does not allow."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


@contextlib.contextmanager
def caches_in(folder: str) -> Iterator[None]:
    """Inside the block, Inductor and Triton have only what that folder holds. What they build stays in it."""
    from unittest import mock

    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=os.path.join(folder, "triton")), temporary_cache_dir(folder):
        yield


def room_for_backends(count: int) -> contextlib.AbstractContextManager[None]:
    """Dynamo counts the compiles of a function by all backends against one limit."""
    config = torch._dynamo.config
    return config.patch(recompile_limit=count * config.recompile_limit)


def aot_eager(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """AOTAutograd's graphs, run op by op. Our Triton ops stay whole: taken apart, they copy each result."""
    from torch._dynamo.backends.debugging import aot_eager
    from torch._functorch import config

    with config.patch(decompose_custom_triton_ops=False):
        return aot_eager(gm, list(inputs))


def inductor_knows(device: torch.device) -> bool:
    """Whether a backend is registered for the device. Ascend's is once `torch_npu._inductor` is imported."""
    from torch._inductor.codegen.common import get_scheduling_for_device, init_backend_registration

    init_backend_registration()
    return get_scheduling_for_device(device.type) is not None


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def autotunes_gemms(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return any(options.get(name, getattr(config, name)) for name in ("max_autotune", "max_autotune_gemm"))


def _is_on(options: dict[str, Any], name: str) -> bool:
    from torch._inductor import config

    return bool(options.get(name, getattr(config, name, False)))


def multiplies_by_reduction(options: dict[str, Any], one_row: bool) -> bool:
    return one_row and _is_on(options, "coordinate_descent_tuning")


def fuses_into_matmuls(options: dict[str, Any], one_row: bool) -> bool:
    """Whether Inductor writes a matmul's kernel itself, and so can compute its operands in it."""
    as_template = autotunes_gemms(options) and _is_on(options, "prologue_fusion")
    return multiplies_by_reduction(options, one_row) or _is_on(options, "triton.native_matmul") or as_template


def is_deterministic(options: dict[str, Any]) -> bool:
    """Whether the user wants the same bits from every run, so that no choice may depend on a timing."""
    return torch.are_deterministic_algorithms_enabled() or _is_on(options, "deterministic")


def allows_tf32() -> bool:
    """For fp32 products on a GPU. Asking by the older name raises once the newer one has been set."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def emulates_precision_casts(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(options.get("emulate_precision_casts", config.emulate_precision_casts))
