"""Launching Triton kernels from ops, in a way that Inductor can take over. Needs Triton."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vendorfuse.kernels.compat import INTERPRETED
from vendorfuse.lowering import launches, targets
from vendorfuse.lowering.fused_op import target_name
from vendorfuse.torch_compat import Size, is_traced


def kernel_op(name: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Register a function that allocates tensors and calls `launch`.

    Inductor traces into it, then allocates and launches by itself. It cannot launch an interpreted
    kernel, so under the interpreter the op stays opaque.
    """

    def register(fn: Callable[..., Any]) -> Any:
        if not INTERPRETED:
            return torch.library.triton_op(f"vendorfuse::{name}", fn, mutates_args=mutates)
        op = torch.library.custom_op(f"vendorfuse::{name}", fn, mutates_args=mutates)
        op.register_fake(fn)
        return op

    return register


def target_for(build: str, tensor: torch.Tensor) -> targets.Target:
    return targets.choose(target_name(build), tensor.device)


def launch(kernel: Any, grid: tuple[Size, ...], warps: int, first: torch.Tensor, *args: Any, **constants: Any) -> None:
    if launches.is_recording():
        launches.record(kernel, grid, {"num_warps": warps}, (first, *args), constants)
    elif INTERPRETED:
        import numpy

        if not is_traced(first):
            with numpy.errstate(all="ignore"):  # NaN and overflow are results, not warnings
                kernel[grid](first, *args, **constants)
    elif is_traced(first):
        torch.library.wrap_triton(kernel)[grid](first, *args, num_warps=warps, **constants)
    else:
        with torch.get_device_module(first.device).device(first.device):  # Triton uses the current one
            kernel[grid](first, *args, num_warps=warps, **constants)
