"""start + a @ b in the vendor's BLAS, in start's own memory. It needs an op, as Inductor would make `addmm_` copy."""

from typing import NamedTuple

from torch import Tensor

from vendorfuse.lowering.args import Float, Written
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import TorchCall
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.tensors import below_autograd, shares_storage


class _Args(NamedTuple):
    total: Written
    start: Float
    a: Float
    b: Float


def _accumulate(total: Tensor, start: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    # Inductor may have dropped a copy that kept them apart.
    if shares_storage(total, a) or shares_storage(total, b):
        a, b = a.clone(), b.clone()
    with below_autograd():
        if total.data_ptr() != start.data_ptr():  # where Inductor puts the copy back, it forgets a view's offset
            total.copy_(start)
        return [total.addmm_(a, b)]


ACCUMULATE = KernelOp(
    name="blas_accumulate",
    args=_Args,
    allocate=lambda args, config: [],
    plan=lambda args, config, results, target: [TorchCall(_accumulate, args)],
    reference=lambda args, config: _accumulate(*args),
    replayed=True,
)


def accumulated(start: Tensor, a: Tensor, b: Tensor, tag: CompileTag) -> Tensor:
    """Inductor drops the copy if nothing else reads `start` later."""
    start = start.contiguous()
    total = start.clone()
    ACCUMULATE(_Args(total, start, a, b), OpConfig(), tag)
    return total
