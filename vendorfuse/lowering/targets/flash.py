"""Launch settings of attention for many queries. Those of a proven target were swept on an H200, in bf16."""

from dataclasses import dataclass

from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Tile


@dataclass(frozen=True)
class FlashShape:
    """At the sizes of one call."""

    heads: int  # of the queries, in all sequences
    group: int
    tokens: int
    slots: int
    width: int
    itemsize: int
    term_bytes: int  # of a mask and a bias, for each score


def _tile(rows: int, block: int, warps: int, stages: int) -> Tile:
    return Tile(rows, block, warps, options=(("num_stages", stages),))


def forward(target: Target, shape: FlashShape) -> Tile:
    """Queries by keys."""
    return _tile(64, 64, 4, 2)


def backward(target: Target, shape: FlashShape) -> tuple[Tile, Tile]:
    """Queries by keys for the gradient of q, and keys by queries for the others."""
    return _tile(64, 64, 4, 2), _tile(64, 32, 4, 2)


def parts(target: Target, shape: FlashShape) -> int:
    """How many programs share the query heads of a group, so that few heads of keys still fill the card."""
    programs = shape.heads // shape.group * -(-shape.slots // backward(target, shape)[1].rows)
    divisors = (count for count in range(1, shape.group + 1) if shape.group % count == 0)
    return next((count for count in divisors if count * programs >= 3 * target.cores), shape.group)
