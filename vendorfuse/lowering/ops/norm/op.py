"""The row norm's record, and the broadcasting and layout around its kernels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vendorfuse.lowering import layout
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.ops.norm import autograd, plan, reference, samples
from vendorfuse.lowering.ops.norm.config import MODULATION_ARGS, NormArgs, NormConfig
from vendorfuse.lowering.ops.norm.quant import GROUP_SIZES
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true

MAX_COLUMN_BLOCKS = 65535  # the backward's second grid axis, on every device
_FULL_SIZE = ("y", "y2", "sum", "quantized")


def _spread(tensor: Tensor, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
    """Broadcast. As in eager, a gradient is summed in `dtype` and only then rounded to the tensor's."""
    if tensor.requires_grad and hint(tensor.numel()) < hint(math.prod(shape)):
        tensor = tensor.to(torch.promote_types(tensor.dtype, dtype))
    return tensor.expand(shape)


def _on_rows(run: Callable[..., list[Tensor]], args: NormArgs, config: NormConfig, *tag: object) -> list[Tensor]:
    """`run` over the last dim. In a scale, one last dim for its groups stands in place of the row's dims."""
    x, residual = args.x, args.residual
    if residual is not None and x.shape != residual.shape:
        both, wide = torch.broadcast_shapes(x.shape, residual.shape), getattr(torch, config.exact_sum_dtype)
        x, residual = _spread(x, both, wide), _spread(residual, both, wide)
    gate = None if args.gate is None else args.gate.reshape(x.shape)
    leading = x.dim() - config.dims
    by_column = config.quant and config.quant.scales_by_column  # which needs the rows in their own order
    order = range(x.dim()) if by_column else config.order or layout.dim_order(x)
    rows_order = config.rows_order(order)
    shape = [x.shape[dim] for dim in rows_order]

    def from_rows(name: str, tensor: Tensor) -> Tensor:
        if name not in _FULL_SIZE:
            return layout.unpermuted(tensor, [*rows_order[:leading], leading])
        tensor = tensor.contiguous()
        tensor = layout.unpermuted(tensor if config.dims == 1 else tensor.unflatten(-1, shape[leading:]), rows_order)
        return tensor if list(order) == rows_order else layout.in_order(tensor, order)

    rows = [None if t is None else layout.permuted(t, rows_order).flatten(leading) for t in (x, residual, gate)]
    span = math.prod(shape[leading:])
    columns = [
        None if t is None else _spread(t.flatten(), (span,), torch.float32)
        for t in (args.weight, args.bias, args.branch_weight, args.smooth)
    ]
    modulating = [
        None if t is None else layout.permuted(t[(None,) * (x.dim() - t.dim())], rows_order)
        for t in (getattr(args, name) for name in MODULATION_ARGS)
    ]
    results = run(NormArgs._make([*rows, *columns, args.static_scale, *modulating, args.eps]), config, *tag)
    return list(map(from_rows, config.results, results))


def _implementation(args: NormArgs, config: NormConfig, tag: CompileTag) -> list[Tensor]:
    if not (config.untransposes and any(map(layout.is_transposed, layout.present([args.x, args.residual, args.x2])))):
        return _on_rows(autograd.run, args, config, tag)
    # Inductor transposes in tiles, and computes the terms on the way.
    assert config.order
    total = layout.in_order(reference.summed(args, config, {}).to(getattr(torch, config.exact_sum_dtype)), config.order)
    alone = args._replace(x=total, residual=None, mod_gate=None, x2=None, mod_gate2=None)
    roundings = tuple(rounding for rounding in config.roundings if rounding[0] != "branch")
    results = _on_rows(
        autograd.run, alone, replace(config, branch_factor=1.0, sum_dtype=None, roundings=roundings), tag
    )
    if not config.sum_dtype:
        return results
    return [*results, total.to(getattr(torch, config.sum_dtype))]


def _why_unsupported(args: NormArgs, config: NormConfig, target: Target) -> str | None:
    group = config.quant.group if config.quant else 0
    if group not in (0, *GROUP_SIZES):
        return f"no kernel quantizes in groups of {group}"
    rows, width = samples.rows_and_width(args, config)
    span = hint(width)
    if span > MAX_COLUMN_BLOCKS:
        problem = Problem(config.groups, span // config.groups, True, True, loads=20, plain=False)
        if config.groups * layout.cdiv(problem.width, target.norm_backward(problem).tile.block) > MAX_COLUMN_BLOCKS:
            return f"a row of {span} needs more than {MAX_COLUMN_BLOCKS} programs"
    return target.why_too_many(rows, config.groups, width if group else 1)


def _estimate(args: NormArgs, config: NormConfig, target: Target, trains: bool) -> float | str:
    x = max(layout.present([args.x, args.residual, args.gate]), key=lambda t: (t.dim(), hint(t.numel())))
    order = list(config.order or layout.dim_order(x))
    x = layout.in_order(x, order) if config.untransposes and len(order) == x.dim() else x
    if any(config.rows_order(dims) != list(dims) for dims in (order, layout.dim_order(x))):
        return "the normalised axis is not innermost in memory"
    read = [x, *(t.expand(x.shape) for t in layout.present(getattr(args, name) for name in MODULATION_ARGS))]
    is_ordered = len(order) == x.dim()
    rows = layout.as_rows(*(layout.permuted(t, order).flatten(-config.dims) for t in read)) if is_ordered else None
    if rows is None:
        return "its rows need a copy: two strides do not describe them"
    problem = Problem.sized(rows.count * config.groups, rows.width // config.groups, x)
    if problem.width > target.widest_row and problem.rows < target.cores:
        return "a few long rows leave most of the device idle, and Inductor splits them"
    return 1.0


def _splits(args: NormArgs, config: NormConfig) -> Iterator[Split]:
    """Between rows. The gate is reshaped to x, so it must have x's dims up to the one that is cut."""
    x, gate = args.x, args.gate
    rank = max(x.dim(), 0 if args.residual is None else args.residual.dim())
    for dim in config.rows_order(range(rank))[: -config.dims]:
        if gate is None or (
            dim < gate.dim() and all(statically_known_true(gate.shape[d] == x.shape[d]) for d in range(dim + 1))
        ):
            yield Split(NormArgs(gate=dim, **dict.fromkeys(("x", "residual", *MODULATION_ARGS), dim - rank)), dim)


NORM = register(
    FusedOp(
        name="rms_norm",
        kernel="rms_norm_forward",
        args=NormArgs,
        config=NormConfig,
        reference=functools.partial(_on_rows, reference.results),
        implementation=_implementation,
        kernel_ops=(plan.FORWARD, plan.BACKWARD),
        has_backward=True,
        why_unsupported=_why_unsupported,
        estimate=_estimate,
        splits=_splits,
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
