"""The kernel ops of the norm with the rotary embedding. The tables have x's leading dims, and equal strides."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Activation, Float, Number, Table
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import alignment, cdiv, contiguous, merged_dims, present
from vendorfuse.lowering.ops.norm.plan import sum_partial_sums, summing_programs
from vendorfuse.lowering.ops.rope.config import RopeArgs, RopeConfig, rotated, rotated_gradients
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Plan, launch, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem, Tile, power_of_two
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true


class BackwardArgs(NamedTuple):
    dy: Activation
    x: Activation
    cos: Table
    sin: Table
    weight: Float = None
    eps: Number = 0.0


@dataclasses.dataclass(frozen=True)
class RopeBackwardConfig(OpConfig):
    rope: RopeConfig
    needs_weight_gradient: bool


class PairArgs(NamedTuple):
    q: Activation
    q_cos: Table
    q_sin: Table
    k: Activation
    k_cos: Table
    k_sin: Table
    q_weight: Float = None
    k_weight: Float = None
    eps: Number = 0.0

    @property
    def each(self) -> tuple[RopeArgs, RopeArgs]:
        q = RopeArgs(self.q, self.q_cos, self.q_sin, self.q_weight, self.eps)
        return q, RopeArgs(self.k, self.k_cos, self.k_sin, self.k_weight, self.eps)


def _as_heads(*tensors: Tensor) -> tuple[list[Tensor], list[Size], list[Size]]:
    """The tensors, copied if they must be; the sizes of three dims of rows; and each tensor's strides in those."""
    given = [tensor if statically_known_true(tensor.stride(-1) == 1) else tensor.contiguous() for tensor in tensors]
    dims = merged_dims(given, range(given[0].dim() - 1))
    if len(dims) > 3:
        return _as_heads(*(tensor.contiguous() for tensor in given))
    unused: tuple[Size, list[Size]] = (1, [0] * len(given))
    sizes, strides = zip(*[*dims, unused, unused, unused][:3])
    return given, list(sizes), [stride for own in zip(*strides) for stride in own]


def _constants(x: Tensor, cos: Tensor, config: RopeConfig, strides: list[Size], target: Target) -> dict[str, Any]:
    width, half = int(x.shape[-1]), config.half
    return {
        "WIDTH": width, "HALF": half, "SECOND": int(cos.shape[-1]) - half, "OFFSET": config.offset,
        "ALIGN": alignment(*strides), "REST_BLOCK": power_of_two(width - 2 * half) if width > 2 * half else 0,
        "UNSIGNED": target.divides_unsigned,
    }  # fmt: skip


def _problem(rows: Size, config: RopeConfig, x: Tensor, *read: Tensor) -> Problem:
    rest = hint(x.shape[-1]) - 2 * config.half
    pieces = (config.half, config.half, rest) if rest else (config.half, config.half)
    return Problem.sized(rows, x.shape[-1], x, *read, pieces=pieces)


def _fitted(tile: Tile, config: RopeConfig) -> Tile:
    return dataclasses.replace(tile, block=power_of_two(config.half))


def _allocate(args: RopeArgs, config: RopeConfig) -> Tensor:
    return args.x.new_empty(args.x.shape, dtype=named_dtype(config.dtype, args.x.dtype))


def _forward_plan(each: tuple[RopeArgs, ...], config: RopeConfig, results: list[Tensor], target: Target) -> Plan:
    """For one tensor, or for two in one launch."""
    from vendorfuse.kernels.common.rounding import pack_roundings
    from vendorfuse.kernels.norm.steps import POINTS
    from vendorfuse.kernels.rope import rope_forward
    from vendorfuse.kernels.rope_pair import rope_pair

    arguments: list[Any] = []
    counts, all_strides = [], []
    for args, y in zip(each, results):
        (x, cos, sin), sizes, strides = _as_heads(args.x, args.cos, args.sin)
        counts.append(math.prod(sizes))
        arguments += [x, contiguous(args.weight), cos, sin, y, counts[-1], args.eps, *sizes[1:], *strides[:6]]
        all_strides += strides
    rows = counts[0] if len(each) == 1 else torch.sym_max(*counts)
    tile = _fitted(target.rope_forward(_problem(rows, config, x)), config)
    tiles = cdiv(rows, tile.rows)
    constants = _constants(x, cos, config, all_strides, target)
    constants |= {"ROUNDS": pack_roundings(POINTS, config.roundings), "BROADCAST_WEIGHT": tile.spreads}
    if len(each) == 1:
        return [launch_tiles(rope_forward, tiles, tile, *arguments, writes=results, **constants)]
    programs = torch.sym_min(tiles, max(tile.programs // 2, 1)) if tile.programs else tiles
    return [launch(rope_pair, (programs, 2), tile, *arguments, PERSISTENT=bool(tile.programs), **constants)]


def _allocate_gradients(args: BackwardArgs, config: RopeBackwardConfig) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in present([args.x, args.weight if config.needs_weight_gradient else None])]


def _backward_reference(args: BackwardArgs, config: RopeBackwardConfig) -> list[Tensor | None]:
    dx, dweight = rotated_gradients(RopeArgs(*args[1:]), config.rope, args.dy)
    return [dx, dweight] if config.needs_weight_gradient else [dx]


def _backward_plan(args: BackwardArgs, config: RopeBackwardConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.rope import rope_backward

    (x, dy, cos, sin), sizes, strides = _as_heads(args.x, args.dy, args.cos, args.sin)
    rows, (dx, *totals) = math.prod(sizes), results
    problem = _problem(rows, config.rope, x, dy, cos, sin)
    settings = target.rope_backward(problem)
    programs = summing_programs(settings, problem)
    is_persistent = settings.tile.programs is None or not statically_known_true(
        cdiv(rows, settings.tile.rows) <= programs
    )
    partial_sums = x.new_empty((programs, x.shape[-1]), dtype=torch.float32) if totals else None
    main = launch(
        rope_backward, (programs,), _fitted(settings.tile, config.rope),
        x, contiguous(args.weight), cos, sin, dy, dx, partial_sums, rows, args.eps, *sizes[1:], *strides[:9],
        writes=[dx, partial_sums], STAGES=settings.stages, PERSISTENT=is_persistent,
        **_constants(x, cos, config.rope, strides, target),
    )  # fmt: skip
    return [main, *sum_partial_sums(present([partial_sums]), totals, target)]


FORWARD = KernelOp(
    name="rope_forward",
    args=RopeArgs,
    allocate=lambda args, config: [_allocate(args, config)],
    plan=lambda args, *rest: _forward_plan((args,), *rest),
    reference=lambda args, config: [rotated(args, config)],
)
PAIR = KernelOp(
    name="paired_rope_kernel",
    args=PairArgs,
    allocate=lambda args, config: [_allocate(one, config) for one in args.each],
    plan=lambda args, *rest: _forward_plan(args.each, *rest),
    reference=lambda args, config: [rotated(one, config) for one in args.each],
)
BACKWARD = KernelOp(
    name="rope_backward",
    args=BackwardArgs,
    allocate=_allocate_gradients,
    plan=_backward_plan,
    reference=_backward_reference,
)
