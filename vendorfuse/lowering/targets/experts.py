"""Launch settings for the experts of a few tokens. None has been measured, so each must win a timing on the card."""

from dataclasses import replace

from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, Problem, Tile, power_of_two

# The weights in a program's step, the most that they reach along the depth, and its warps.
_TILES = (8192, 2048, 4), (4096, 512, 4), (4096, 1024, 4)
_BY_COLUMN = (8192, 256, 8), (4096, 256, 4), (8192, 512, 8)
CANDIDATES = len(_TILES)
MOST_PREFETCHED = 2048  # of each row of the down projection


def routes_apart(candidate: int) -> bool:
    """Whether the router has a launch of its own. Otherwise each program repeats it."""
    return candidate == CANDIDATES - 1


def router(target: Target, choices: int) -> Tile:
    """With one warp, its reductions need no barrier."""
    tile = target.pointwise(Problem(1, choices, True, True, loads=4))
    return replace(tile, rows=1, block=power_of_two(choices), warps=tile.warps and 1)


def product(target: Target, shape: GemmShape, candidate: int) -> GemmPlan:
    """For one pair of a token and an expert. The block is even, as the columns of a gate may come in twos."""
    if not target.times_decode:
        plan = target.few_rows(shape)
        return GemmPlan(replace(plan.tile, block=max(plan.tile.block, 2)), max(plan.depth, 2))
    weights, longest, warps = (_BY_COLUMN if shape.by_column else _TILES)[candidate]
    step = min(max(power_of_two(shape.depth), 16), longest)
    if candidate and step > 256 and -shape.depth % step * 4 >= shape.depth:  # too many lanes would idle
        step //= 2
    bits = shape.bits or 8 * shape.itemsize
    weights = max(weights // (1 + shape.gated), warps * 32 * 128 // bits)  # 128 bits for each thread
    if shape.by_column:  # 32 bytes of each row: fewer would waste half of each sector
        step = min(step, weights * max(bits, 8) // 256)
    block = min(weights // step, power_of_two(shape.width))
    ahead = 0 if shape.by_column else min(max(power_of_two(shape.depth * min(bits, 8) // 8), 32), MOST_PREFETCHED)
    return GemmPlan(Tile(1, max(block, 2), warps), step, prefetch=ahead)
