"""QuickGELU: x * sigmoid(1.702 x) in fp32, rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.args import Activation, Written
from vendorfuse.lowering.config import DimOrder, OpConfig, named_dtype
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.activations import activated
from vendorfuse.lowering.runtime.dispatch import kernels_apply, register
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Plan, launch_tiles
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem
from vendorfuse.torch_compat.tensors import is_plain


class QuickGeluArgs(NamedTuple):
    x: Activation


@dataclass(frozen=True)
class QuickGeluConfig(OpConfig):
    dtype: str | None = None  # of the result; None for the input's
    order: DimOrder | None = None  # likewise


class _KernelArgs(NamedTuple):
    x: Activation
    dy: Activation = None  # if it is given, the result is the gradient of x


class _IntoArgs(NamedTuple):
    x: Activation
    out: Written


def _quick_gelu(x: Tensor, dtype: torch.dtype) -> Tensor:
    return activated(x, "quick_gelu", dtype=dtype)


def _gradient(x: Tensor, dy: Tensor) -> Tensor | None:
    return gradients.by_reference(lambda x: [_quick_gelu(x, dy.dtype)], [x], [dy])[0]


def reference(args: QuickGeluArgs, config: QuickGeluConfig) -> list[Tensor]:
    y = _quick_gelu(args.x, named_dtype(config.dtype, args.x.dtype))
    return [layout.in_order(y, config.order or layout.dim_order(args.x))]


def _plan(x: Tensor, dy: Tensor | None, out: Tensor, target: Target) -> Plan:
    from vendorfuse.kernels.quick_gelu import quick_gelu

    rows = layout.as_rows_or_copy(x, out, elementwise=True)
    tile = target.pointwise(Problem.of(rows, x, dy))
    tiles = layout.cdiv(rows.count, tile.rows) * layout.cdiv(rows.width, tile.block)
    args = rows.tensors[0], dy, out, rows.count, rows.width, rows.inner, *rows.strides[0], *rows.strides[1]
    return [launch_tiles(quick_gelu, tiles, tile, *args, writes=[out], ALIGN=rows.align, EVICT=tile.evict)]


_KERNEL = KernelOp(
    name="quick_gelu_kernel",
    args=_KernelArgs,
    allocate=lambda args, config: [args.x.new_empty(args.x.shape, dtype=named_dtype(config.dtype, args.x.dtype))],
    plan=lambda args, config, results, target: _plan(args.x, layout.contiguous(args.dy), results[0], target),
    reference=lambda args, config: [_quick_gelu(args.x, torch.float32) if args.dy is None else _gradient(*args)],
)
_INTO = KernelOp(
    name="quick_gelu_into",
    args=_IntoArgs,
    allocate=lambda args, config: [],
    plan=lambda args, config, results, target: _plan(args.x, None, args.out, target),
    reference=lambda args, config: [args.out.copy_(_quick_gelu(args.x, args.out.dtype))],
)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, config: QuickGeluConfig, tag: CompileTag) -> Tensor:
        ctx.save_for_backward(x)
        ctx.tag = tag
        return _KERNEL(_KernelArgs(x), config, tag)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if gradients.need_reference(dy):
            return _gradient(x, dy), None, None
        return _KERNEL(_KernelArgs(x, dy), QuickGeluConfig(), ctx.tag)[0], None, None


def _implementation(args: QuickGeluArgs, config: QuickGeluConfig, tag: CompileTag) -> list[Tensor]:
    order = config.order or layout.dim_order(args.x)
    return [layout.unpermuted(_Function.apply(layout.permuted(args.x, order), config, tag), order)]


def write_into(x: Tensor, out: Tensor, tag: CompileTag) -> bool:
    """Eagerly and outside autograd, write the result straight into `out`, if the kernel can."""
    if not (is_plain(out) and kernels_apply(QUICK_GELU, QuickGeluArgs(x), QuickGeluConfig(), tag)):
        return False
    shares_memory = x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
    if shares_memory and (x.data_ptr(), x.stride()) != (out.data_ptr(), out.stride()):
        return False  # one program might overwrite what another has yet to read
    order = layout.dim_order(out)
    x, out = layout.permuted(x, order), layout.permuted(out, order)
    if layout.as_rows(x, out, elementwise=True) is None:
        return False
    _INTO(_IntoArgs(x, out), QuickGeluConfig(), tag)
    return True


def _estimate(args: QuickGeluArgs, config: QuickGeluConfig, target: Target, trains: bool) -> float | str:
    rows = layout.as_rows(layout.permuted(args.x, config.order or layout.dim_order(args.x)), elementwise=True)
    return 1.0 if rows else "its input needs a copy: three strides do not describe it"


def _splits(args: QuickGeluArgs, config: QuickGeluConfig) -> Iterator[Split]:
    return (Split(QuickGeluArgs(dim), dim) for dim in range(args.x.dim()))


def _example(rows: int, width: int, dtype: torch.dtype) -> Sample:
    return Sample(QuickGeluConfig(), QuickGeluArgs(TensorSpec((rows, width), dtype)))


QUICK_GELU = register(
    FusedOp(
        name="quick_gelu",
        kernel="quick_gelu",
        args=QuickGeluArgs,
        config=QuickGeluConfig,
        reference=reference,
        implementation=_implementation,
        kernel_ops=(_KERNEL, _INTO),
        has_backward=True,
        estimate=_estimate,
        splits=_splits,
        examples=lambda target: [Example("quick_gelu", _example)],
    )
)
