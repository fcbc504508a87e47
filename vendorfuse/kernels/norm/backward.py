"""The row norms, backward.

With n = (h - mean) * scale and g = dy * gain:  dh = scale * (g - mean(g) - n * mean(g * n)) + dsum,
where mean(g) belongs to LayerNorm alone. dw and db are the sums of dy * n and of dy over the rows.
dy arrives in up to three parts, one for each reader of the norm. There are no atomics: dw and db are
summed in a fixed order, so two runs give the same bits.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.activations import activate_gate
from vendorfuse.kernels.common.powers import power
from vendorfuse.kernels.common.rounding import widen
from vendorfuse.kernels.common.rows import (
    aligned,
    load,
    load_per_row,
    masked,
    row_offsets,
    store,
    tile_columns,
    tile_of,
    tile_rows,
    tiles_per_program,
)


@triton.jit
def load_gain(W, cols, mask, OFFSET: tl.constexpr):
    if W is not None:
        gain = load(W + cols, mask)
        if OFFSET != 0:
            gain += OFFSET
    else:
        gain = 1.0
    return gain


@triton.jit
def _load_strided(H, row, cols, mask, inner_rows, outer, inner, step, ALIGN: tl.constexpr):
    if H is None:
        h = 0.0
    else:
        h = load(H + row_offsets(row, inner_rows, outer, inner, ALIGN) + cols.to(tl.int64) * step, mask)
    return h


@triton.jit
def _load_dy(DY, DY2, DY3, at, mask):
    dy = load(DY + at, mask)
    if DY2 is not None:
        dy += load(DY2 + at, mask)
    if DY3 is not None:
        dy += load(DY3 + at, mask)
    return dy


@triton.jit
def _terms(h, gate, dy, mask, MEAN, mean, scale, GATE: tl.constexpr, GATE_FIRST: tl.constexpr):
    """The normalised rows, and the gradient of their product with the gain. Both are 0 outside the mask."""
    if GATE is not None:
        activation, _ = activate_gate(gate, GATE)
        if GATE_FIRST:
            h *= activation
        else:
            dy *= activation
    if MEAN is not None:
        h -= mean
    return masked(h * scale, mask), masked(dy, mask)


@triton.jit
def _store_column_sums(OUT, at, terms, mask):
    if OUT is not None:
        store(OUT + at, tl.sum(terms, 0)[None, :], mask)


@triton.jit
def _norm_slope(h, root, eps, FLOORED: tl.constexpr, POWER: tl.constexpr, SUBGRADIENT: tl.constexpr):
    """The derivative of the divisor, a vector norm `root` with an eps, by h."""
    slope = h * (1 / root)
    if POWER != 2:
        sign = tl.where(slope > 0, 1.0, tl.where(slope < 0, -1.0, slope))
        slope = sign * power(tl.abs(slope), POWER - 1)
    if FLOORED:
        slope *= tl.where(root < tl.cast(eps, tl.float32), 0.0, 1.0)
    if SUBGRADIENT:  # as torch's norms have it; a hand-written root gives NaN
        slope = tl.where(root == 0, 0.0, slope)
    return slope


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    H, G, W, SCALE, MEAN, DY, DY2, DY3, B, ROOT, DSUM, DOTS, G_SUMS, DX, DR, DG, DW, DB,
    rows, width, inner_rows, h_outer, h_inner, h_step, g_outer, g_inner, g_step, eps,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, DW_ROWS: tl.constexpr, DW_BLOCK: tl.constexpr,
    OFFSET: tl.constexpr, GATE: tl.constexpr, GATE_FIRST: tl.constexpr,
    DIVISOR: tl.constexpr, POWER: tl.constexpr, SUBGRADIENT: tl.constexpr, FACTOR: tl.constexpr,
):  # fmt: skip
    """Write dh * FACTOR to DX, dh to DR if the residual needs another tensor, and the gate's gradient to DG.

    The programs of grid axis 0 share out the row tiles, and each leaves its share of dw and db in its
    own row of DW and DB. Axis 1 counts the groups. A program holds whole rows, unless DOTS and G_SUMS
    bring sum(g * n) and sum(g): then axis 1 also splits the rows.

    With DW_BLOCK, for few rows, the first programs instead sum that many columns over all rows.
    """
    width = aligned(WIDTH if WIDTH else width, ALIGN)
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    if DW_BLOCK:
        dw_programs = tl.cdiv(width, DW_BLOCK)
        if program < dw_programs:
            _sum_columns_directly(
                H, SCALE, MEAN, DY, DY2, DY3, DW, DB, tile_columns(program * DW_BLOCK, DW_BLOCK),
                rows, width, inner_rows, h_outer, h_inner, h_step, ALIGN, DW_ROWS,
            )  # fmt: skip
            return
        program -= dw_programs
        programs -= dw_programs

    group = tl.program_id(1) % GROUPS
    cols = tile_columns(0 if DOTS is None else tl.program_id(1) // GROUPS * BLOCK, BLOCK)
    in_row = cols < width
    cols += group * width
    dw = tl.zeros([ROWS, BLOCK], tl.float32)
    db = tl.zeros([ROWS, BLOCK], tl.float32)
    if GATE is not None and B is not None:
        bias = load(B + cols, in_row)
    if STAGES > 1:
        gain = masked(load_gain(W, cols, in_row, OFFSET), in_row)
    for tile in tl.range(program, tl.cdiv(rows, ROWS), programs, num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        out = row * (width * GROUPS) + cols
        mask = (row < rows) & in_row
        scale = load_per_row(SCALE, tile, rows, group, ROWS, GROUPS)
        mean = load_per_row(MEAN, tile, rows, group, ROWS, GROUPS)
        h = _load_strided(H, row, cols, mask, inner_rows, h_outer, h_inner, h_step, ALIGN)
        gate = _load_strided(G, row, cols, mask, inner_rows, g_outer, g_inner, g_step, ALIGN)
        dy = _load_dy(DY, DY2, DY3, out, mask)
        if DSUM is not None:
            dsum = tl.load(DSUM + out, mask, other=0.0)
        if STAGES == 1:  # the widest rows leave no registers to keep the gain in
            gain = masked(load_gain(W, cols, in_row, OFFSET), in_row)

        n, du = _terms(h, gate, dy, mask, MEAN, mean, scale, GATE, GATE_FIRST)
        dw += du * n
        db += du
        g = du * gain
        if DOTS is None:
            dot = tl.sum(g * n, 1)[:, None]
        else:
            dot = load_per_row(DOTS, tile, rows, group, ROWS, GROUPS)
        if MEAN is not None:
            if DOTS is None:
                g -= tl.sum(g, 1)[:, None] / width
            else:
                g -= load_per_row(G_SUMS, tile, rows, group, ROWS, GROUPS) / width

        if ROOT is not None:
            root = load_per_row(ROOT, tile, rows, group, ROWS, GROUPS)
            measured = h
            if GATE_FIRST:
                activation, _ = activate_gate(gate, GATE)
                measured = h * activation
            dh = (g - _norm_slope(measured, root, eps, DIVISOR == "floored", POWER, SUBGRADIENT) * dot) * scale
        elif WIDTH == 1:  # in a row of one, all but the share of eps cancels
            dh = g * (tl.cast(eps, tl.float32) * scale * scale) * scale
        else:
            dh = (g - n * (dot / width if DIVISOR == "rms" else dot)) * scale
        if DSUM is not None:
            dh += widen(dsum)

        if GATE is not None:
            activation, slope = activate_gate(gate, GATE)
            if GATE_FIRST:
                dgate = dh * h * slope
                dh *= activation
            else:
                dgate = dy * (n * gain if B is None else n * gain + bias) * slope
            if DG is not None:
                store(DG + out, dgate, mask)
        store(DX + out, dh if FACTOR == 1 else dh * FACTOR, mask)
        if DR is not None:
            store(DR + out, dh, mask)

    if DW_BLOCK == 0:
        share = program.to(tl.int64) * (width * GROUPS) + cols
        _store_column_sums(DW, share, dw, in_row)
        _store_column_sums(DB, share, db, in_row)


@triton.jit
def _sum_columns_directly(
    H, SCALE, MEAN, DY, DY2, DY3, DW, DB, cols, rows, width, inner_rows, h_outer, h_inner, h_step,
    ALIGN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Knows neither gates nor groups."""
    dw = tl.zeros([ROWS, cols.shape[1]], tl.float32)
    db = tl.zeros([ROWS, cols.shape[1]], tl.float32)
    for tile in range(tl.cdiv(rows, ROWS)):
        row = tile_rows(tile, ROWS)
        mask = (row < rows) & (cols < width)
        scale = load_per_row(SCALE, tile, rows, 0, ROWS, 1)
        mean = load_per_row(MEAN, tile, rows, 0, ROWS, 1)
        h = _load_strided(H, row, cols, mask, inner_rows, h_outer, h_inner, h_step, ALIGN)
        dy = _load_dy(DY, DY2, DY3, row * width + cols, mask)
        n, du = _terms(h, 0.0, dy, mask, MEAN, mean, scale, None, False)
        dw += du * n
        db += du
    _store_column_sums(DW, cols, dw, cols < width)
    _store_column_sums(DB, cols, db, cols < width)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_dots(
    H, G, W, SCALE, MEAN, DY, DY2, DY3, DOTS, G_SUMS,
    rows, width, inner_rows, h_outer, h_inner, h_step, g_outer, g_inner, g_step,
    GROUPS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
    OFFSET: tl.constexpr, GATE: tl.constexpr, GATE_FIRST: tl.constexpr,
):  # fmt: skip
    """sum(g * n) and sum(g) of rows of any width.

    Programs start from the last row, so that the cache holds the first ones for the next kernel.
    """
    width = aligned(width, ALIGN)
    for turn in range(tiles_per_program(tl.cdiv(rows, ROWS) * GROUPS, PERSISTENT)):
        tile = tl.cdiv(rows, ROWS) - 1 - tile_of(turn) // GROUPS
        group = tile_of(turn) % GROUPS
        row = tile_rows(tile, ROWS)
        scale = load_per_row(SCALE, tile, rows, group, ROWS, GROUPS)
        mean = load_per_row(MEAN, tile, rows, group, ROWS, GROUPS)
        dots = tl.zeros([ROWS, BLOCK], tl.float32)
        sums = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            in_row = tile_columns(start, BLOCK) < width
            cols = tile_columns(start, BLOCK) + group * width
            mask = (row < rows) & in_row
            h = _load_strided(H, row, cols, mask, inner_rows, h_outer, h_inner, h_step, ALIGN)
            gate = _load_strided(G, row, cols, mask, inner_rows, g_outer, g_inner, g_step, ALIGN)
            dy = _load_dy(DY, DY2, DY3, row * (width * GROUPS) + cols, mask)
            n, du = _terms(h, gate, dy, mask, MEAN, mean, scale, GATE, GATE_FIRST)
            g = du * masked(load_gain(W, cols, in_row, OFFSET), in_row)
            dots += g * n
            sums += g
        tl.store(DOTS + row * GROUPS + group, tl.sum(dots, 1)[:, None], row < rows)
        if MEAN is not None:
            tl.store(G_SUMS + row * GROUPS + group, tl.sum(sums, 1)[:, None], row < rows)


@triton.jit(do_not_specialize=["rows"])
def sum_rows(
    PARTS, OUT, PARTS2, OUT2, rows, width,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """Add up the programs' shares of one or two gradients."""
    width = aligned(width, ALIGN)
    for turn in range(tiles_per_program(tl.cdiv(width, BLOCK), PERSISTENT)):
        cols = tile_columns(tile_of(turn) * BLOCK, BLOCK)
        sums = tl.zeros([ROWS, BLOCK], tl.float32)
        sums2 = tl.zeros([ROWS, BLOCK], tl.float32)
        for tile in range(tl.cdiv(rows, ROWS)):
            row = tile_rows(tile, ROWS)
            mask = (row < rows) & (cols < width)
            sums += masked(load(PARTS + row * width + cols, mask), mask)
            if PARTS2 is not None:
                sums2 += masked(load(PARTS2 + row * width + cols, mask), mask)
        _store_column_sums(OUT, cols, sums, cols < width)
        _store_column_sums(OUT2, cols, sums2, cols < width)
