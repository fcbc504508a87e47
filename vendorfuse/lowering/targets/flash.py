"""Launch settings of attention for many queries. Those of a proven target were swept on an H100 in bf16, at
128 to 4096 tokens. The others only fit the card.
"""

from dataclasses import dataclass

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Tile, power_of_two


@dataclass(frozen=True)
class FlashShape:
    """At the sizes of one call."""

    heads: int  # of the queries, in all sequences
    group: int
    slots: int
    width: int
    itemsize: int
    has_terms: bool  # the kernels load tiles of a mask or a bias


def _tile(rows: int, block: int, warps: int, stages: int, registers: int | None = None) -> Tile:
    """A limit on the registers lets three programs share an SM."""
    return Tile(rows, block, warps, options=(("num_stages", stages), *[("maxnreg", registers)] * bool(registers)))


def _is_tuned(target: Target, shape: FlashShape) -> bool:
    return target.proven and shape.itemsize == 2 and (shape.width <= 128 or not shape.has_terms)


def why_sdpa_is_faster(
    target: Target, shape: FlashShape, is_triangular: bool, has_mask: bool, trains: bool
) -> str | None:
    """Or may be, with a dense mask. Tuned, the kernels are ahead of it even under a mask that hides nothing."""
    if not has_mask:
        return "with a bias and no mask to skip by, torch's own kernels are faster"
    if not _is_tuned(target, shape):
        # Half the work makes up for untuned tiles, but perhaps not for wide heads, or against Blackwell's cuDNN.
        is_safe = is_triangular and shape.width <= 128 and (target.family or target.name) != "sm100"
        return None if is_safe else f"its kernel has not been timed on {target.name} for such a mask and such heads"
    # At a width of 96 and with nothing to skip, they are still 14% ahead.
    if trains and not is_triangular and 3 * power_of_two(shape.width) > 4 * shape.width:
        return f"its mask may hide nothing, and its backward would pad each head from {shape.width} columns"
    return None


def forward(target: Target, shape: FlashShape) -> Tile:
    """Queries by keys."""
    if not _is_tuned(target, shape):
        return _modest(shape, 64 if shape.width <= 64 else 32)
    if shape.has_terms:
        return _tile(64, 64, 4, 3 if shape.width <= 64 else 2)
    return _tile(64, 64, 4, 3, 168 if shape.width <= 64 else None)


def backward(target: Target, shape: FlashShape) -> tuple[Tile, Tile]:
    """Queries by keys for the gradient of q, and keys by queries for the others."""
    if not _is_tuned(target, shape):
        return (_modest(shape, 32 if shape.width <= 64 else 16),) * 2
    if shape.width <= 64:
        return _tile(64, 32, 4, 3), _tile(64, 32, 4, 3) if shape.has_terms else _tile(64, 32, 4, 2, 168)
    if shape.width <= 128:
        return _tile(64, 32 if shape.has_terms else 64, 4, 2), _tile(64, 32, 4, 3)
    return _tile(128, 32, 8, 3), _tile(64, 64, 8, 2)


def _modest(shape: FlashShape, block: int) -> Tile:
    row_bytes = power_of_two(shape.width) * shape.itemsize
    return _tile(64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16, block if row_bytes <= 512 else 16, 4, 2)


def parts(target: Target, shape: FlashShape) -> int:
    """How many programs share the query heads of a group, so that few heads of keys still fill the card."""
    programs = shape.heads // shape.group * cdiv(shape.slots, backward(target, shape)[1].rows)
    divisors = (count for count in range(1, shape.group + 1) if shape.group % count == 0)
    return next((count for count in divisors if count * programs >= 3 * target.cores), shape.group)
