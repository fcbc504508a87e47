"""Allocate the results of the norm with the rotary embedding, and launch its kernels. Needs Triton."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.norm_steps import POINTS
from vendorfuse.kernels.rope import rope_backward, rope_forward
from vendorfuse.kernels.rope_pair import rope_pair
from vendorfuse.kernels.rounding import pack_roundings
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.hosting import kernel_op, launch, launch_tiles, target_for
from vendorfuse.lowering.layout import alignment, cdiv, contiguous, merged_dims
from vendorfuse.lowering.rms_norm.launch import sharing_programs, sum_shares
from vendorfuse.lowering.rope import fallback
from vendorfuse.lowering.rope.definition import Rope
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem, Tile, power_of_two
from vendorfuse.torch_compat import Size, hint, known


def _as_heads(*tensors: Tensor) -> tuple[list[Tensor], list[Size], list[Size]]:
    """The tensors, copied if they must be; the sizes of three dims of rows; and each tensor's strides in those."""
    given = [tensor if known(tensor.stride(-1) == 1) else tensor.contiguous() for tensor in tensors]
    dims = merged_dims(given, range(given[0].dim() - 1))
    if len(dims) > 3:
        return _as_heads(*(tensor.contiguous() for tensor in given))
    unused: tuple[Size, list[Size]] = (1, [0] * len(given))
    sizes, strides = zip(*[*dims, unused, unused, unused][:3])
    return given, list(sizes), [stride for own in zip(*strides) for stride in own]


def _constants(x: Tensor, cos: Tensor, variant: Rope, strides: list[Size], target: Target) -> dict[str, Any]:
    width, half = int(x.shape[-1]), variant.half
    return {
        "WIDTH": width, "HALF": half, "SECOND": int(cos.shape[-1]) - half, "OFFSET": variant.offset,
        "ALIGN": alignment(*strides), "REST_BLOCK": power_of_two(width - 2 * half) if width > 2 * half else 0,
        "UNSIGNED": target.divides_unsigned,
    }  # fmt: skip


def _problem(rows: Size, variant: Rope, x: Tensor, *read: Tensor) -> Problem:
    rest = hint(x.shape[-1]) - 2 * variant.half
    pieces = (variant.half, variant.half, rest) if rest else (variant.half, variant.half)
    return Problem.sized(rows, x.shape[-1], x, *read, pieces=pieces)


def _fitted(tile: Tile, variant: Rope) -> Tile:
    return dataclasses.replace(tile, block=power_of_two(variant.half))


@kernel_op("rope_forward", fallback.forward)
def forward(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, encoded: str, build: str) -> Tensor:
    """The tables have x's leading dims, and equal strides. The result is contiguous."""
    variant, target = Rope.decode(encoded), target_for(build, x)
    (x, cos, sin), sizes, strides = _as_heads(x, cos, sin)
    rows = math.prod(sizes)
    tile = _fitted(target.rope_forward(_problem(rows, variant, x)), variant)
    y = x.new_empty(x.shape, dtype=named_dtype(variant.dtype, x.dtype))
    launch_tiles(
        rope_forward, cdiv(rows, tile.rows), tile,
        x, contiguous(weight), cos, sin, y, rows, eps, *sizes[1:], *strides[:6], writes=[y],
        ROUNDS=pack_roundings(POINTS, variant.roundings), SPREADS=tile.spreads,
        **_constants(x, cos, variant, strides, target),
    )  # fmt: skip
    return y


@kernel_op("paired_rope_kernel", fallback.pair)
def pair(
    q: Tensor, q_weight: Tensor | None, q_cos: Tensor, q_sin: Tensor,
    k: Tensor, k_weight: Tensor | None, k_cos: Tensor, k_sin: Tensor, eps: float, encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    """`forward` for each."""
    variant, target = Rope.decode(encoded), target_for(build, q)
    args: list[Any] = []
    results, counts, all_strides = [], [], []
    for x, weight, cos, sin in ((q, q_weight, q_cos, q_sin), (k, k_weight, k_cos, k_sin)):
        (x, cos, sin), sizes, strides = _as_heads(x, cos, sin)
        results.append(x.new_empty(x.shape, dtype=named_dtype(variant.dtype, x.dtype)))
        counts.append(math.prod(sizes))
        args += [x, contiguous(weight), cos, sin, results[-1], counts[-1], eps, *sizes[1:], *strides[:6]]
        all_strides += strides
    rows = torch.sym_max(*counts)
    tile = _fitted(target.rope_forward(_problem(rows, variant, q)), variant)
    tiles, most = cdiv(rows, tile.rows), tile.programs and max(tile.programs // 2, 1)
    launch(
        rope_pair, (torch.sym_min(tiles, most) if most else tiles, 2), tile, *args, LOOPS=bool(most),
        ROUNDS=pack_roundings(POINTS, variant.roundings), SPREADS=tile.spreads,
        **_constants(q, q_cos, variant, all_strides, target),
    )  # fmt: skip
    return results


@kernel_op("rope_backward", fallback.backward)
def backward(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, dy: Tensor,
    eps: float, needs_dw: bool, encoded: str, build: str,
) -> list[Tensor]:  # fmt: skip
    """dx, which is contiguous, then dw if it is needed."""
    variant, target = Rope.decode(encoded), target_for(build, x)
    (x, dy, cos, sin), sizes, strides = _as_heads(x, dy, cos, sin)
    rows = math.prod(sizes)
    problem = _problem(rows, variant, x, dy, cos, sin)
    plan = target.rope_backward(problem)
    programs = sharing_programs(plan, problem)
    loops = plan.tile.programs is None or not known(cdiv(rows, plan.tile.rows) <= programs)
    dx = x.new_empty(x.shape)
    shares = x.new_empty((programs, x.shape[-1]), dtype=torch.float32) if needs_dw else None
    launch(
        rope_backward, (programs,), _fitted(plan.tile, variant),
        x, contiguous(weight), cos, sin, dy, dx, shares, rows, eps, *sizes[1:], *strides[:9], writes=[dx, shares],
        STAGES=plan.stages, LOOPS=loops, **_constants(x, cos, variant, strides, target),
    )  # fmt: skip
    return [dx, *sum_shares([shares], [weight if needs_dw else None], target)]
