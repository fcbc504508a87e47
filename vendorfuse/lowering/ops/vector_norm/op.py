"""The vector norm's record, and the layout and autograd around its kernels."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients, layout
from vendorfuse.lowering.args import KERNEL_FLOATS, needs_gradient
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.op import FusedOp, call
from vendorfuse.lowering.ops.vector_norm import plan
from vendorfuse.lowering.ops.vector_norm.axes import Axes, copied_to_matrix, reduced_last
from vendorfuse.lowering.ops.vector_norm.config import VectorNormArgs, VectorNormConfig, norm, norm_gradient
from vendorfuse.lowering.runtime.dispatch import define_composite, register
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import statically_known_true

LAUNCH_BOUND = 2**20  # elements; up to here a second launch takes about as long as the reading


class _Function(torch.autograd.Function):
    """Over the trailing dims."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, config: VectorNormConfig, tag: CompileTag) -> Tensor:
        y, *statistics = plan.FORWARD(VectorNormArgs(x), config, tag)
        if statistics:
            ctx.save_for_backward(x, *statistics)
        ctx.state = config, tag
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        config, tag = ctx.state
        if config.p == 0:
            return None, None, None
        x, *statistics = ctx.saved_tensors
        if gradients.need_reference(dy):
            return norm_gradient(x, config, dy), None, None
        shape = x.shape
        if Axes.with_gradient(x, kept=dy.dim()) is None:
            x, dy, config = copied_to_matrix(x, dy.dim()), dy.flatten(), replace(config, dims=(1,))
        (dx,) = plan.BACKWARD(plan.BackwardArgs(x, dy, *statistics), config, tag)
        return layout.unpermuted(dx, layout.dim_order(x)).view(shape), None, None


def _implementation(args: VectorNormArgs, config: VectorNormConfig, tag: CompileTag) -> list[Tensor]:
    x = args.x
    order, kept = reduced_last(x, config.dims), x.dim() - len(config.dims)
    saves = needs_gradient(args) and config.p != 0
    trailing = replace(config, dims=tuple(range(kept, x.dim())), keepdim=False, save_statistics=saves)
    y = layout.unpermuted(_Function.apply(layout.permuted(x, order), trailing, tag), order[:kept]).contiguous()
    return [y.view([1 if dim in config.dims else size for dim, size in enumerate(x.shape)]) if config.keepdim else y]


def _why_unsupported(args: VectorNormArgs, config: VectorNormConfig, target: Target) -> str | None:
    if all(statically_known_true(args.x.shape[dim] == 1) for dim in config.dims):
        return "for a lone element torch takes no power, so that nothing overflows"
    return target.why_too_many(math.prod(n for dim, n in enumerate(args.x.shape) if dim not in config.dims))


def _estimate(args: VectorNormArgs, config: VectorNormConfig, target: Target, trains: bool) -> float | str:
    x = args.x
    axes = Axes.of(layout.permuted(x, reduced_last(x, config.dims)), kept=x.dim() - len(config.dims))
    if axes is None:
        return "its input needs a copy: two strides do not describe the kept dims, or the reduced ones"
    problem = axes.problem(x)
    if target.reduction(problem, axes.by_columns).splits == 1:
        return 1.0
    if problem.is_at_most(LAUNCH_BOUND):
        return "it is too small for two launches of ours to beat Inductor's"
    if config.p == 2 and not axes.by_columns:  # H200, 2^26 elements in one row or in eight: by 3% to 5%
        return "Inductor's two launches are faster for the 2-norm of a few long rows"
    return 1.0


def _splits(args: VectorNormArgs, config: VectorNormConfig) -> Iterator[Split]:
    kept = [dim for dim in range(args.x.dim()) if dim not in config.dims]
    return (Split(VectorNormArgs(dim), dim if config.keepdim else place) for place, dim in enumerate(kept))


def _self_check_samples(args: VectorNormArgs, config: VectorNormConfig, target: Target) -> list[Sample]:
    """Along rows, down columns, and one row that is long enough for two stages."""
    return [
        Sample(replace(config, dims=(dim,), keepdim=False), VectorNormArgs(TensorSpec(shape, args.x.dtype)))
        for shape, dim in (((9, 1000), 1), ((100, 72), 0), ((1, 41000), 1))
    ]


def _examples(target: Target) -> Iterator[Example]:
    def sample(p: float, dims: tuple[int, ...], rows: int, width: int, dtype: torch.dtype) -> Sample:
        return Sample(VectorNormConfig(p=p, dims=dims), VectorNormArgs(TensorSpec((rows, width), dtype, p != 0)))

    rows, columns, whole = (1,), (0,), (0, 1)
    finite = (2, rows), (2, whole), (1, columns), (0, rows), (1.7, rows), (-2, rows)
    for p, dims in (*finite, (math.inf, whole), (-math.inf, columns)):
        yield Example(f"vector_norm (p={p}, dim={','.join(map(str, dims))})", functools.partial(sample, float(p), dims))


VECTOR_NORM = register(
    FusedOp(
        name="vector_norm",
        kernel="vector_norm_forward",
        args=VectorNormArgs,
        config=VectorNormConfig,
        reference=lambda args, config: [norm(args.x, config)],
        implementation=_implementation,
        kernel_ops=(plan.FORWARD, plan.BACKWARD),
        has_backward=True,
        why_unsupported=_why_unsupported,
        estimate=_estimate,
        splits=_splits,
        self_check_samples=_self_check_samples,
        examples=_examples,
    )
)


def _linalg_vector_norm(
    x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: torch.dtype | None, tag: str
) -> list[Tensor]:
    """With torch's arguments, for the functional API: under Dynamo they may be symbolic, and a config cannot be."""
    dims = [dim + x.dim() if -x.dim() <= dim < 0 else dim for dim in map(int, dims or range(x.dim()))]
    are_valid = len(set(dims).intersection(range(x.dim()))) == len(dims)
    if not (are_valid and x.dtype in KERNEL_FLOATS and dtype in (None, x.dtype, torch.float32)) or math.isnan(p):
        return [torch.linalg.vector_norm(x, p, dims, keepdim, dtype=dtype)]  # torch takes the rare and the wrong
    if dtype is None and x.device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32  # as torch's
    config = VectorNormConfig(dtype_name(dtype or x.dtype), p=p, dims=tuple(dims), keepdim=keepdim)
    return call(VectorNormArgs(x), config, CompileTag.from_json(tag))


define_composite("linalg_vector_norm", _linalg_vector_norm, written=[])
