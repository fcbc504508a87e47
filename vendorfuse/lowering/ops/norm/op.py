"""`torch.ops.vendorfuse.rms_norm`: broadcasting and layout around the kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vendorfuse.lowering import layout
from vendorfuse.lowering.availability import kernels_apply
from vendorfuse.lowering.fused_op import composite_op
from vendorfuse.lowering.rms_norm import autograd, definition
from vendorfuse.lowering.rms_norm.quant import GROUP_SIZES
from vendorfuse.lowering.rms_norm.variant import Arguments, RMSNorm
from vendorfuse.torch_compat import Size, hint

_FULL_SIZE = ("y", "sum", "codes")


def _spread(tensor: Tensor, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
    """Broadcast. As in eager, a gradient is summed in `dtype` and only then rounded to the tensor's."""
    if tensor.requires_grad and hint(tensor.numel()) < hint(math.prod(shape)):
        tensor = tensor.to(torch.promote_types(tensor.dtype, dtype))
    return tensor.expand(shape)


@composite_op(
    "rms_norm", ", ".join(["Tensor x", *(f"Tensor? {name}" for name in Arguments._fields[1:-1]), "float eps"])
)
def rms_norm(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    branch_weight: Tensor | None, smooth: Tensor | None, static_scale: Tensor | None, eps: float,
    encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    """What `variant.results` names. In a scale, one last dim for its groups stands in place of the row's dims."""
    variant = RMSNorm.decode(encoded)
    if residual is not None and x.shape != residual.shape:
        both, wide = torch.broadcast_shapes(x.shape, residual.shape), getattr(torch, variant.exact_sum_dtype)
        x, residual = _spread(x, both, wide), _spread(residual, both, wide)
    if gate is not None:
        gate = gate.reshape(x.shape)
    leading = x.dim() - variant.dims
    by_column = variant.quant and variant.quant.scales_by_column  # which needs the rows in their own order
    order = range(x.dim()) if by_column else variant.order or layout.dim_order(x)
    rows_order = variant.rows_order(order)
    shape = [x.shape[dim] for dim in rows_order]

    def from_rows(name: str, tensor: Tensor) -> Tensor:
        if name not in _FULL_SIZE:
            return layout.unpermuted(tensor, [*rows_order[:leading], leading])
        tensor = layout.unpermuted(tensor if variant.dims == 1 else tensor.unflatten(-1, shape[leading:]), rows_order)
        return tensor if list(order) == rows_order else layout.in_order(tensor, order)

    rows = [None if t is None else layout.permuted(t, rows_order).flatten(leading) for t in (x, residual, gate)]
    span = math.prod(shape[leading:])
    columns = [
        None if t is None else _spread(t.flatten(), (span,), torch.float32)
        for t in (weight, bias, branch_weight, smooth)
    ]
    args = Arguments._make([*rows, *columns, static_scale, eps])
    has_kernel = not variant.quant or variant.quant.group in (0, *GROUP_SIZES)
    if has_kernel and kernels_apply(variant, build, x, residual, *args[2:-1]):
        results = autograd.run(args, variant, build)
    else:
        defined = zip(variant.results, definition.results(args, variant))
        results = [tensor.contiguous() if name in _FULL_SIZE else tensor for name, tensor in defined]  # as the kernel's
    return list(map(from_rows, variant.results, results))
