"""Launch settings of attention for many queries. Hopper's were swept on an H100 in bf16, at 128 to 4096 tokens.
The modest ones only fit a card.
"""

from dataclasses import dataclass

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


def hopper_forward(shape: FlashShape) -> Tile:
    if shape.has_terms:
        return _tile(64, 64, 4, 3 if shape.width <= 64 else 2)
    return _tile(64, 64, 4, 3, 168 if shape.width <= 64 else None)


def hopper_backward(shape: FlashShape) -> tuple[Tile, Tile]:
    if shape.width <= 64:
        return _tile(64, 32, 4, 3), _tile(64, 32, 4, 3) if shape.has_terms else _tile(64, 32, 4, 2, 168)
    if shape.width <= 128:
        return _tile(64, 32 if shape.has_terms else 64, 4, 2), _tile(64, 32, 4, 3)
    return _tile(128, 32, 8, 3), _tile(64, 64, 8, 2)


def modest_forward(shape: FlashShape) -> Tile:
    return _modest(shape, 64 if shape.width <= 64 else 32)


def modest_backward(shape: FlashShape) -> tuple[Tile, Tile]:
    return (_modest(shape, 32 if shape.width <= 64 else 16),) * 2


def _modest(shape: FlashShape, block: int) -> Tile:
    row_bytes = power_of_two(shape.width) * shape.itemsize
    return _tile(64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16, block if row_bytes <= 512 else 16, 4, 2)
