"""Launch settings for the experts of a few tokens. Each must win a timing on the card."""

from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, Tile, power_of_two

# The weights in a program's step, the most that they reach along the depth, and its warps.
_TILES = (4096, 1024, 4), (8192, 2048, 4)  # the best of 17 for Qwen3-30B-A3B on an H200, at 1 and at 8 tokens
_BY_COLUMN = (8192, 256, 8), (4096, 256, 4)  # not swept
CANDIDATES = len(_TILES)


def product(shape: GemmShape, candidate: int) -> GemmPlan:
    weights, longest, warps = (_BY_COLUMN if shape.by_column else _TILES)[candidate]
    step = min(max(power_of_two(shape.depth), 16), longest)
    while step > 256 and -shape.depth % step * 4 >= shape.depth:  # too many lanes would idle
        step //= 2
    bits = shape.bits or 8 * shape.itemsize
    weights = max(weights // (1 + shape.gated), warps * 32 * 128 // bits)  # 128 bits for each thread
    if shape.by_column:  # 32 bytes of each row: fewer would waste half of each sector
        step = min(step, weights * max(bits, 8) // 256)
    block = min(weights // step, power_of_two(shape.width))
    return GemmPlan(Tile(1, max(block, 2), warps), step)
