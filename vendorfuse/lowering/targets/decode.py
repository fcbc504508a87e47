"""Launch settings for decode linears that are worth timing on any GPU. They came first in sweeps on an H100."""

from dataclasses import replace

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape, Tile, power_of_two

WIDE = 64  # columns: one wgmma's, and enough that the input is read no more often than the weights


def alternatives(product: GemmShape, cores: int, shared_bytes: int) -> list[GemmPlan]:
    """The likeliest first."""
    if product.rows == 1 and not product.by_column:
        return [in_steps(product), *filter(None, [whole_rows(product)])]
    found = [by_column(product)] if product.rows == 1 else []
    if found and product.itemsize == 4:  # the tensor cores would spill
        return found
    parts = [parts_for(product, cores), 1 if product.passes else parts_for(product, 2 * cores)]
    return found + [wide(product, count, cores, shared_bytes) for count in parts]


def quantized(product: GemmShape, cores: int, shared_bytes: int) -> list[GemmPlan]:
    """Swept on an H200 over Llama-3.1-8B's linears. At one row the tensor cores took twice as long."""
    if product.rows > 1:
        parts = parts_for(product, cores), parts_for(product, 2 * cores)
        found = [wide(product, count, cores, shared_bytes) for count in parts]
        return list(dict.fromkeys([*found, _narrower(wide(product, 1, cores, shared_bytes))]))
    whole, weights, is_normed = max(power_of_two(product.depth), 16), 1 + product.gated, bool(product.passes)
    if product.by_column:  # 32 bytes of each row. Not swept
        by_columns = GemmPlan(Tile(1, 32, 8), min(whole, 512 // weights), norm_apart=is_normed)
        on_tensor_cores = wide(product, parts_for(product, 2 * cores), cores, shared_bytes)
        return [by_columns, on_tensor_cores] if product.itemsize == 2 else [by_columns]

    def plan(codes: int, longest: int, warps: int, norm_apart: bool = is_normed) -> GemmPlan:
        step = min(whole, longest)
        return GemmPlan(Tile(1, min(codes // step // weights, 16), warps), step, norm_apart=norm_apart)

    row_of_2_kib = 2048 * 8 // product.bits
    found = [plan(4 * row_of_2_kib, row_of_2_kib // weights, 4), plan(16384, 2048, 8 if product.bits == 8 else 4)]
    if whole <= 4096:
        found.append(plan(32768, whole, 8, norm_apart=False))
    return list(dict.fromkeys(found))


def _narrower(plan: GemmPlan) -> GemmPlan:
    """Twice the programs, for a width that leaves cores idle."""
    return replace(plan, tile=replace(plan.tile, block=plan.tile.block // 2, warps=2))


def whole_rows(product: GemmShape) -> GemmPlan | None:
    """For one row. A program loads all its weights at once, and repeats the norm."""
    whole = power_of_two(product.depth)
    row_bytes = whole * product.itemsize * (1 + product.gated)
    return GemmPlan(Tile(1, min(max(16384 // row_bytes, 1), 16), 4), whole) if row_bytes <= 32768 else None


def in_steps(product: GemmShape) -> GemmPlan:
    """For one row. Short steps leave few lanes masked off, whatever the depth."""
    step = min(max(power_of_two(product.depth) // 2, 16), 1024)
    return GemmPlan(Tile(1, min(2048 // step, 16), 4), step, norm_apart=bool(product.passes))


def by_column(product: GemmShape) -> GemmPlan:
    """For one row. A program takes 32 bytes of each row of the weight: fewer would waste half of each sector."""
    is_long = product.depth > 1024  # 4800x1600: 9.7 us with the norm apart, against 10.6
    return GemmPlan(Tile(1, 16, 8), min(power_of_two(product.depth), 1024), norm_apart=bool(product.passes) and is_long)


def wide(product: GemmShape, parts: int, cores: int, shared_bytes: int) -> GemmPlan:
    """On the tensor cores. A program that has its core to itself takes a deeper pipeline."""
    rows = max(power_of_two(product.rows), 16)
    held = WIDE * (1 + product.gated) + rows  # of the weights and the input, in each stage
    step_bytes = 256 if 3 * 256 * held <= shared_bytes else 128
    is_alone = parts == 1 and cdiv(product.width, WIDE) <= cores and not product.gated
    stages = min(6 if is_alone else 4, shared_bytes // (step_bytes * held))
    tile = Tile(rows, WIDE, 4, options=(("num_stages", stages),))
    plan = GemmPlan(tile, step_bytes // product.itemsize, parts=parts, norm_apart=bool(product.passes))
    return plan if product.by_column else replace(plan, prefetch=512 if parts == 1 else 256)


def parts_for(product: GemmShape, programs: int) -> int:
    """The most that give no more programs, and each of them a few steps. Only a single linear can be cut so."""
    if product.gated or product.linears > 1:
        return 1
    most = min(programs // cdiv(product.width, WIDE), product.depth // 192, 8)
    return next((parts for parts in range(most, 1, -1) if product.depth % (16 * parts) == 0), 1)
