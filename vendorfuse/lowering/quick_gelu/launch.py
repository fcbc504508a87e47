"""Launch the QuickGELU kernel. Needs Triton."""

import torch
from torch import Tensor

from vendorfuse.kernels.quick_gelu import quick_gelu
from vendorfuse.lowering.hosting import kernel_op, launch_tiles, target_for
from vendorfuse.lowering.layout import as_rows_or_copy, cdiv
from vendorfuse.lowering.quick_gelu import fallback
from vendorfuse.lowering.targets.plans import Problem


def _run(x: Tensor, dy: Tensor | None, out: Tensor, build: str) -> None:
    rows = as_rows_or_copy(x, out, elementwise=True)
    tile = target_for(build, x).pointwise(Problem.of(rows, x, dy))
    launch_tiles(
        quick_gelu, cdiv(rows.count, tile.rows) * cdiv(rows.width, tile.block), tile,
        rows.tensors[0], dy, out, rows.count, rows.width, rows.inner, *rows.strides[0], *rows.strides[1],
        writes=[out], ALIGN=rows.align, EVICT=tile.evict,
    )  # fmt: skip


@kernel_op("quick_gelu_kernel", fallback.allocating)
def allocating(x: Tensor, dy: Tensor | None, dtype: torch.dtype, build: str) -> Tensor:
    """quick_gelu(x) or, given dy, the gradient of x. Contiguous."""
    out = x.new_empty(x.shape, dtype=dtype)
    _run(x, None if dy is None else dy.contiguous(), out, build)
    return out


@kernel_op("quick_gelu_into", fallback.into, mutates=["out"])
def into(x: Tensor, out: Tensor, build: str) -> None:
    """`as_rows` must be able to describe x and out."""
    _run(x, None, out, build)
