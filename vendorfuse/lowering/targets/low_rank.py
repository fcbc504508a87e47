"""Launch settings for a large matrix times a narrow one."""

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, Tile, power_of_two


def product(shape: GemmShape, terms: int, cores: int, shared_bytes: int) -> GemmPlan:
    """Swept on an H200 at 8192 x 2048 and 8192 x 8192, with ranks of 16 and 48. The depth is cut to fill the card."""
    block = min(max(power_of_two(shape.width), 16), 64)
    height, step, programs = (64, 256 // shape.itemsize, cores) if terms == 1 else (128, 64, 2 * cores)
    stages = min(max(shared_bytes // (step * shape.itemsize * (height + terms * block)), 1), 4)
    parts = min(programs // (cdiv(shape.rows, height) * cdiv(shape.width, block)), shape.depth // (4 * step), 32)
    return GemmPlan(Tile(height, block, 4, options=(("num_stages", stages),)), step, parts=max(parts, 1))
