"""Tensors, fake ones included, and ops."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
current_device_index = torch._C._accelerator_getDeviceIndex
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
copy_all = torch._foreach_copy_  # in one launch
add_to_all = torch._foreach_add_  # likewise


def is_plain(tensor: torch.Tensor) -> bool:
    """Neither a subclass, nor sparse or nested, nor wrapped by a transform."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def plain_alias(value: Any) -> Any:
    """A tensor's memory as another tensor, outside autograd and without its subclass. Any other value stays.

    Compiled code passes on a subclass as it is, and AOTAutograd's watch over a graph's first run refuses ops on one.
    """
    if not isinstance(value, torch.Tensor):
        return value
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return value.detach()


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold a subclass's data, however deeply they are wrapped. For any other tensor, itself."""
    return list(named_inner_tensors(tensor).values())


def named_inner_tensors(tensor: torch.Tensor) -> dict[tuple[str, ...], torch.Tensor]:
    """`inner_tensors`, each by the attributes that lead to it."""
    if not is_traceable_wrapper_subclass(tensor):
        return {(): tensor}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {
        (name, *path): inner
        for name, part in parts.items()
        if isinstance(part, torch.Tensor)
        for path, inner in named_inner_tensors(part).items()
    }


def wrapper_settings(tensor: Any) -> list[Any]:
    """All that a subclass knows besides its tensors' values, however deeply they are wrapped."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor.dtype, tensor.shape, tensor.stride()] if isinstance(tensor, torch.Tensor) else [tensor]
    names, settings = tensor.__tensor_flatten__()
    return [type(tensor), names, settings, *(wrapper_settings(getattr(tensor, name)) for name in names)]


def is_wrapper(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__")


def dtensors() -> Any:
    """`torch.distributed.tensor`, if the program has imported it. That takes a second, and some builds lack it."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(dtensors(), "DTensor", ()))


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor, outside autograd. For any other tensor, itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def is_functional(value: Any) -> bool:
    """Whether AOTAutograd is tracing it."""
    return isinstance(value, FunctionalTensor)


def inside_transform() -> bool:
    """Under torch.func or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def viewable(value: Any) -> Any:
    """AOTAutograd fails on a view, in inference mode, of a tensor from before the graph entered that mode.

    So such a tensor is copied, and Inductor drops the copy.
    """
    is_older = isinstance(value, FunctionalTensor) and "_inference_mode_base" not in vars(value)
    return value.clone() if is_older and torch.is_inference_mode_enabled() else value


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def without_dynamo(fn: Function) -> Function:
    """Dynamo leaves alone any function with fn's code, and all that it calls. Unlike `disable`, this costs no time."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return fn


def constant_when_compiled(fn: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Takes sizes, strides and a dtype. For CUDA it is Inductor's faster one, which uses the current device."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def schema(op: OpOverload) -> Any:
    return op._schema


def is_functional_op(target: Any) -> bool:
    """Whether this is a registered op whose schema says that it mutates nothing, or only counts a use."""
    if target is torch._C._log_api_usage_once:  # wherever a forward builds a module, as `ACT2FN[name]` does
        return True
    if isinstance(target, OpOverloadPacket):
        return all(is_functional_op(getattr(target, name)) for name in target.overloads())
    return isinstance(target, OpOverload) and not schema(target).is_mutable


@functools.cache
def cast_saturates(dtype: torch.dtype) -> bool:
    """Whether a value too large for this fp8 type becomes its largest. On older releases it becomes NaN."""
    with unset_fake_temporarily():
        return bool(torch.tensor(1e9, device="cpu").to(dtype).float().isfinite())


def decomposition(op: OpOverload) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


@contextlib.contextmanager
def fake_mode_of(values: Any) -> Iterator[None]:
    """Run ops on these fake tensors as Dynamo does, but outside autograd."""
    from torch._dispatch.python import enable_python_dispatcher

    modes = [v.fake_mode for v in tree_leaves(values) if isinstance(v, FakeTensor)]
    with modes[0], enable_python_dispatcher(), torch.no_grad():
        yield


@contextlib.contextmanager
def fake_run(values: Any) -> Iterator[None]:
    """Run ops on these fake or meta tensors, with autograd but not the user's hooks, and add no guard."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    with _disable_saved_tensors_hooks_during_tracing(), contextlib.ExitStack() as stack:
        if mode := next((v.fake_mode for v in tree_leaves(values) if isinstance(v, FakeTensor)), None):
            stack.enter_context(mode)
            stack.enter_context(enable_python_dispatcher())
            if mode.shape_env:
                stack.enter_context(mode.shape_env.suppress_guards())
        yield


def real_tensors() -> Any:
    """Inside the block, ops run on real tensors although a graph is being compiled."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def without_data() -> Any:
    """Tensors made inside the block have a device and a shape, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def needs_data(error: BaseException) -> bool:
    """Whether code failed because it asked a fake tensor for its values."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

    return isinstance(error, (DataDependentOutputException, DynamicOutputShapeException))
