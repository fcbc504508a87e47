"""Launch settings for a large matrix times a narrow one."""

from dataclasses import replace

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, Tile, power_of_two


def product(target: Target, rows: int, depth: int, rank: int, terms: int, itemsize: int) -> GemmPlan:
    """Swept on an H200 at 8192 x 2048 and 8192 x 8192, with ranks of 16 and 48. The depth is cut to fill the card."""
    block = min(max(power_of_two(rank), 16), 64)
    if not target.times_decode:
        plan = target.matmul(GemmShape(rows, rank, depth, itemsize))
        return replace(plan, tile=replace(plan.tile, rows=32, block=min(block, 32)))
    height, step, programs = (64, 256 // itemsize, target.cores) if terms == 1 else (128, 64, 2 * target.cores)
    stages = min(max(target.shared_bytes // (step * itemsize * (height + terms * block)), 1), 4)
    parts = min(programs // (cdiv(rows, height) * cdiv(rank, block)), depth // (4 * step), 32)
    return GemmPlan(Tile(height, block, 4, options=(("num_stages", stages),)), step, parts=max(parts, 1))
