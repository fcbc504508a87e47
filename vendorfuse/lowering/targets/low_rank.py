"""Launch settings for a large matrix times a narrow one."""

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan, Tile, power_of_two


def product(target: Target, rows: int, depth: int, rank: int, narrow_bytes: int) -> GemmPlan:
    """`narrow_bytes` are those of each element of the narrow matrix. The depth is cut until each core has a program."""
    block, step = min(max(power_of_two(rank), 16), 64), 128 if narrow_bytes == 2 else 64
    if not target.times_decode:
        return GemmPlan(Tile(32, min(block, 32), 4), 64)
    stages = min(target.shared_bytes // (step * (64 * min(narrow_bytes, 4) + block * narrow_bytes)), 4)
    parts = min(2 * target.cores // (cdiv(rows, 64) * cdiv(rank, block)), depth // (4 * step), 32)
    return GemmPlan(Tile(64, block, 4, options=(("num_stages", max(stages, 1)),)), step, parts=max(parts, 1))
