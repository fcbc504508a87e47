"""Kernel ops whose launches Inductor takes over. Needs Triton.

Inductor traces into such an op, then allocates and launches by itself. It cannot launch an interpreted kernel, so
under the interpreter the op stays opaque.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED, accepted_options
from vendorfuse.lowering.runtime import backward_fallback, eager, fallback
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch
from vendorfuse.torch_compat.patches.kernel_table import cache_kernels_with_backwards
from vendorfuse.torch_compat.tensors import is_functional, is_traced


def register(op: KernelOp) -> None:
    run = fallback.guarded(op, functools.partial(eager.run, op))

    def opaque(name: str, body: Callable[..., list[Tensor]]) -> Any:
        defined = torch.library.custom_op(f"vendorfuse::{name}", op.declared(body), mutates_args=op.written)
        defined.register_fake(op.declared(op.fake))
        return getattr(torch.ops.vendorfuse, name).default

    fallback_op = functools.cache(lambda: opaque(f"{op.name}_fallback", op.fall_back))

    def traced_or_run(*inputs: Any) -> list[Tensor]:
        if any(map(is_functional, inputs)):
            return backward_fallback.annotated(functools.partial(_trace, op), fallback_op, inputs)
        return op.fake(*inputs) if is_traced(inputs[0]) or inputs[0].is_meta else run(*inputs)

    if INTERPRETED:
        opaque(op.name, run)
    else:
        torch.library.triton_op(f"vendorfuse::{op.name}", op.declared(traced_or_run), mutates_args=op.written)


def _trace(op: KernelOp, *inputs: Any) -> list[Tensor]:
    cache_kernels_with_backwards()
    results = op.results_for(inputs)
    for launch in op.plan_for(inputs, results):
        assert isinstance(launch, Launch)
        kernel = torch.library.wrap_triton(launch.kernel)
        kernel[launch.grid](*launch.args, **accepted_options(launch.options), **launch.constants)
    return results
