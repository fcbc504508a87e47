"""The kernel ops of the norm with the rotary embedding. The tables have x's leading dims, and equal strides."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Activation, Float, Number, Table
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import alignment, cdiv, contiguous, merged_dims, present, with_dense_rows
from vendorfuse.lowering.ops.norm.plan import sum_partial_sums, summing_programs
from vendorfuse.lowering.ops.rope.config import (
    RopeArgs,
    RopeCatArgs,
    RopeCatConfig,
    RopeConfig,
    cat_shape,
    rotated,
    rotated_cat,
    rotated_gradients,
)
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Plan, launch, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem, Tile, power_of_two
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true


class BackwardArgs(NamedTuple):
    dy: Activation
    x: Activation
    cos: Table = None
    sin: Table = None
    weight: Float = None
    eps: Number = 0.0


@dataclasses.dataclass(frozen=True)
class RopeBackwardConfig(OpConfig):
    rope: RopeConfig
    needs_weight_gradient: bool


class PairArgs(NamedTuple):
    q: Activation
    k: Activation
    q_cos: Table
    k_cos: Table
    q_sin: Table = None
    k_sin: Table = None
    q_weight: Float = None
    k_weight: Float = None
    eps: Number = 0.0

    @property
    def each(self) -> tuple[RopeArgs, RopeArgs]:
        q = RopeArgs(self.q, self.q_cos, self.q_sin, self.q_weight, self.eps)
        return q, RopeArgs(self.k, self.k_cos, self.k_sin, self.k_weight, self.eps)


class _Walk(NamedTuple):
    """Three dims of rows, and the strides in them of each of some tensors: x, the tables and one more."""

    sizes: list[Size]
    x: list[Size]
    tables: list[Size]
    other: list[Size]

    @classmethod
    def of(cls, dims: Sequence[tuple[Size, Sequence[Size]]]) -> "_Walk":
        sizes, strides = zip(*[*dims, *[(1, [0, 0, 0])] * 3][:3])
        return cls(list(sizes), *map(list, zip(*strides)))

    @property
    def rows(self) -> Size:
        return math.prod(self.sizes)

    @property
    def strides(self) -> list[Size]:
        return [*self.x, *self.tables, *self.other]

    def repeated(self, dim: int, repeats: int) -> tuple["_Walk", Size, Size]:
        """Over one of so many equal stretches of that dim; and the steps between them, in x and in the other."""
        sizes = [size // repeats if d == dim else size for d, size in enumerate(self.sizes)]
        return self._replace(sizes=sizes), sizes[dim] * self.x[dim], sizes[dim] * self.other[dim]


def _as_heads(args: RopeArgs, other: Tensor) -> tuple[RopeArgs, Tensor, _Walk]:
    """The tensors, copied if they must be. Without tables, x stands in for them in the walk."""
    x, cos, sin, other = map(with_dense_rows, (args.x, args.cos, args.sin, other))
    dims = merged_dims([x, x if cos is None else cos, other], range(x.dim() - 1))
    if len(dims) > 3:
        return _as_heads(args._replace(x=x.contiguous(), cos=contiguous(cos), sin=contiguous(sin)), other.contiguous())
    return RopeArgs(x, cos, sin, contiguous(args.weight), args.eps), other, _Walk.of(dims)


def _constants(args: RopeArgs, config: RopeConfig, strides: list[Size], target: Target) -> dict[str, Any]:
    width, half = int(args.x.shape[-1]), config.half
    return {
        "WIDTH": width, "HALF": half, "SECOND": 0 if args.cos is None else int(args.cos.shape[-1]) - half,
        "OFFSET": config.offset, "ALIGN": alignment(*strides), "UNSIGNED": target.divides_unsigned,
        "REST_BLOCK": power_of_two(width - 2 * half) if width > 2 * half else 0, "INTERLEAVED": config.interleaved,
    }  # fmt: skip


def _problem(rows: Size, config: RopeConfig, x: Tensor, *read: Tensor | None, plain: bool = True) -> Problem:
    rest = hint(x.shape[-1]) - 2 * config.half
    pieces = (config.half, config.half, rest) if rest else (config.half, config.half)
    return Problem.sized(rows, x.shape[-1], x, *read, pieces=pieces, plain=plain)


def _fitted(tile: Tile, config: RopeConfig) -> Tile:
    return dataclasses.replace(tile, block=power_of_two(config.half))


def _eps(args: RopeArgs, config: RopeConfig) -> float | None:
    return args.eps if config.normed else None


def _allocate(args: RopeArgs | RopeCatArgs, config: RopeConfig, shape: Sequence[Size] | None = None) -> Tensor:
    return args.x.new_empty(shape or args.x.shape, dtype=named_dtype(config.dtype, args.x.dtype))


def _sharing(walks: Sequence[_Walk], args: RopeArgs, config: RopeConfig, target: Target) -> tuple[int, int]:
    """A dim along which the tables repeat, and how many of its heads are turned with one load of them."""
    problem = _problem(sum(walk.rows for walk in walks), config, args.x)
    for repeats in range(target.rope_repeats(problem) if config.interleaved else 1, 1, -1):
        for dim in (2, 1, 0):
            if all(statically_known_true(n == 0) for w in walks for n in (w.tables[dim], w.sizes[dim] % repeats)):
                return dim, repeats
    return 0, 1


def _forward_settings(
    rows: Size, args: RopeArgs, config: RopeConfig, strides: list[Size], target: Target, repeats: int = 1
) -> tuple[Tile, dict[str, Any]]:
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.norm.steps import POINTS

    tile = _fitted(target.rope_forward(_problem(rows, config, args.x, plain=repeats == 1)), config)
    own = {"ROUNDS": pack_roundings(POINTS, config.roundings), "BROADCAST_WEIGHT": tile.spreads}
    return tile, _constants(args, config, strides, target) | own


def _arguments(args: RopeArgs, config: RopeConfig, y: Tensor, walk: _Walk) -> list[Any]:
    tensors = args.x, args.weight, args.cos, args.sin, y
    return [*tensors, walk.rows, _eps(args, config), *walk.sizes[1:], *walk.x, *walk.tables]


def _forward_plan(args: RopeArgs, config: RopeConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.rope import rope_forward

    args, y, walk = _as_heads(args, *results)
    dim, repeats = _sharing([walk], args, config, target)
    walk, *steps = walk.repeated(dim, repeats)
    placed = [*walk.other, *steps] if repeats > 1 else [None] * 5
    tile, constants = _forward_settings(
        walk.rows, args, config, [*walk.x, *walk.tables, *present(placed)], target, repeats
    )
    arguments = *_arguments(args, config, y, walk), *placed
    tiles = cdiv(walk.rows, tile.rows)
    return [launch_tiles(rope_forward, tiles, tile, *arguments, writes=results, REPEATS=repeats, **constants)]


def _pair_plan(args: PairArgs, config: RopeConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.rope_pair import rope_pair

    (q, q_y, q_walk), (k, k_y, k_walk) = map(_as_heads, args.each, results)
    rows, strides = torch.sym_max(q_walk.rows, k_walk.rows), [*q_walk.x, *q_walk.tables, *k_walk.x, *k_walk.tables]
    tile, constants = _forward_settings(rows, k, config, strides, target)
    arguments = *_arguments(q, config, q_y, q_walk), *_arguments(k, config, k_y, k_walk)
    tiles = cdiv(rows, tile.rows)
    programs = torch.sym_min(tiles, max(tile.programs // 2, 1)) if tile.programs else tiles
    return [launch(rope_pair, (programs, 2), tile, *arguments, PERSISTENT=bool(tile.programs), **constants)]


def _cat_plan(args: RopeCatArgs, config: RopeCatConfig, results: list[Tensor], target: Target) -> Plan:
    """One launch takes the whole result: Inductor would copy each part that was given as a view."""
    from vendorfuse.kernels.rope_cat import rope_cat

    (y,), rope = results, config.rope
    streams = [s._replace(x=with_dense_rows(s.x), weight=contiguous(s.weight)) for s in args.streams]
    tables = y if args.cos is None else args.cos
    dims = [d for d in range(y.dim() - 1) if not statically_known_true(y.shape[d] == 1)]
    walks = [_Walk.of([(s.x.shape[d], [t.stride(d) for t in (s.x, tables, y)]) for d in dims]) for s in streams]
    dim, repeats = _sharing(walks, streams[0], rope, target)
    if dim < len(dims) and dims[dim] == config.dim:  # the streams' steps would differ
        repeats = 1
    (first, x_step, y_step), (second, x2_step, _) = (walk.repeated(dim, repeats) for walk in walks)
    starts = [args.x.shape[config.dim] * tensor.stride(config.dim) for tensor in (tables, y)]
    strides = [*first.strides, *second.x]
    tile, constants = _forward_settings(first.rows + second.rows, streams[0], rope, strides, target, repeats)
    return [
        launch_tiles(
            rope_cat, cdiv(first.rows, tile.rows) + cdiv(second.rows, tile.rows), tile,
            streams[0].x, streams[0].weight, first.rows, *first.sizes[1:], *first.x, x_step,
            streams[1].x, streams[1].weight, second.rows, *second.sizes[1:], *second.x, x2_step,
            args.cos, args.sin, y, args.eps, *first.tables, *first.other, y_step, *starts,
            REPEATS=repeats, **constants,
        )
    ]  # fmt: skip


def _allocate_gradients(args: BackwardArgs, config: RopeBackwardConfig) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in present([args.x, args.weight if config.needs_weight_gradient else None])]


def _backward_reference(args: BackwardArgs, config: RopeBackwardConfig) -> list[Tensor | None]:
    dx, dweight = rotated_gradients(RopeArgs(*args[1:]), config.rope, args.dy)
    return [dx, dweight] if config.needs_weight_gradient else [dx]


def _backward_plan(args: BackwardArgs, config: RopeBackwardConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.rope import rope_backward

    given, dy, walk = _as_heads(RopeArgs(*args[1:]), args.dy)
    (x, cos, sin, weight, _), rows, (dx, *totals) = given, walk.rows, results
    problem = _problem(rows, config.rope, x, dy, cos, cos if sin is None else sin)
    settings = target.rope_backward(problem)
    programs = summing_programs(settings, problem)
    is_persistent = settings.tile.programs is None or not statically_known_true(
        cdiv(rows, settings.tile.rows) <= programs
    )
    partial_sums = x.new_empty((programs, x.shape[-1]), dtype=torch.float32) if totals else None
    main = launch(
        rope_backward, (programs,), _fitted(settings.tile, config.rope),
        x, weight, cos, sin, dy, dx, partial_sums, rows, _eps(given, config.rope),
        *walk.sizes[1:], *walk.x, *walk.other, *walk.tables,
        writes=[dx, partial_sums], STAGES=settings.stages, PERSISTENT=is_persistent,
        **_constants(given, config.rope, walk.strides, target),
    )  # fmt: skip
    return [main, *sum_partial_sums(present([partial_sums]), totals, target)]


FORWARD = KernelOp(
    name="rope_forward",
    args=RopeArgs,
    allocate=lambda args, config: [_allocate(args, config)],
    plan=_forward_plan,
    reference=lambda args, config: [rotated(args, config)],
)
PAIR = KernelOp(
    name="paired_rope_kernel",
    args=PairArgs,
    allocate=lambda args, config: [_allocate(one, config) for one in args.each],
    plan=_pair_plan,
    reference=lambda args, config: [rotated(one, config) for one in args.each],
)
CAT = KernelOp(
    name="concatenated_rope_kernel",
    args=RopeCatArgs,
    allocate=lambda args, config: [_allocate(args, config.rope, cat_shape(args, config.dim))],
    plan=_cat_plan,
    reference=lambda args, config: [rotated_cat(args, config)],
)
BACKWARD = KernelOp(
    name="rope_backward",
    args=BackwardArgs,
    allocate=_allocate_gradients,
    plan=_backward_plan,
    reference=_backward_reference,
)
