"""(Add and) RMSNorm, backward.

With n = h * scale and g = dy * gain:  dh = scale * (g - n * mean(g * n)) + dsum,  dw = sum of dy * n
over the rows. dy arrives in up to three parts, one for each reader of the norm. There are no
atomics: dw is summed in a fixed order, so two runs give the same bits.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.rounding import widen
from vendorfuse.kernels.rows import aligned, load, load_per_row, row_offsets, store, tile_columns, tile_rows


@triton.jit
def _load_gain(W, cols, width, OFFSET: tl.constexpr):
    if W is not None:
        gain = load(W + cols, cols < width)
        if OFFSET != 0:
            gain += OFFSET
    else:
        gain = 1.0
    return gain


@triton.jit
def _load_terms(H, h_step, DY, DY2, DY3, out, cols, mask, scale):
    """The normalised rows and their gradient."""
    n = load(H + cols.to(tl.int64) * h_step, mask) * scale
    dy = load(DY + out + cols, mask)
    if DY2 is not None:
        dy += load(DY2 + out + cols, mask)
    if DY3 is not None:
        dy += load(DY3 + out + cols, mask)
    return n, dy


@triton.jit
def _sum_dw_columns(
    H, SCALE, DY, DY2, DY3, DW, cols, rows, width, inner_rows, h_outer, h_inner, h_step,
    ALIGN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    dw = tl.zeros([ROWS, cols.shape[1]], tl.float32)
    for tile in range(tl.cdiv(rows, ROWS)):
        row = tile_rows(tile, ROWS)
        h_rows = H + row_offsets(row, inner_rows, h_outer, h_inner, ALIGN)
        scale = load_per_row(SCALE, tile, rows, ROWS)
        mask = (row < rows) & (cols < width)
        n, dy = _load_terms(h_rows, h_step, DY, DY2, DY3, row * width, cols, mask, scale)
        dw += dy * n
    store(DW + cols, tl.sum(dw, 0)[None, :], cols < width)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    H, W, SCALE, DY, DY2, DY3, DSUM, DOTS, DX, DR, DW,
    rows, width, eps, inner_rows, h_outer, h_inner, h_step,
    OFFSET: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    DW_ROWS: tl.constexpr, DW_BLOCK: tl.constexpr,
):  # fmt: skip
    """Write dh to DX, and to DR when the residual has another dtype.

    The programs of grid axis 0 share out the row tiles, and each leaves its share of dw in its own
    row of DW. A program holds whole rows, unless DOTS brings mean(g * n): then axis 1 splits them.

    With DW_BLOCK, for few rows, the first programs instead sum that many columns of dw over all rows.
    """
    width = aligned(width, ALIGN)
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    if DW_BLOCK:
        dw_programs = tl.cdiv(width, DW_BLOCK)
        if program < dw_programs:
            _sum_dw_columns(
                H, SCALE, DY, DY2, DY3, DW, tile_columns(program * DW_BLOCK, DW_BLOCK),
                rows, width, inner_rows, h_outer, h_inner, h_step, ALIGN, DW_ROWS,
            )  # fmt: skip
            return
        program -= dw_programs
        programs -= dw_programs

    cols = tile_columns(tl.program_id(1) * BLOCK, BLOCK)
    dw = tl.zeros([ROWS, BLOCK], tl.float32)
    if STAGES > 1:
        gain = _load_gain(W, cols, width, OFFSET)
    for tile in tl.range(program, tl.cdiv(rows, ROWS), programs, num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        out = row * width
        mask = (row < rows) & (cols < width)
        h_rows = H + row_offsets(row, inner_rows, h_outer, h_inner, ALIGN)
        scale = load_per_row(SCALE, tile, rows, ROWS)
        n, dy = _load_terms(h_rows, h_step, DY, DY2, DY3, out, cols, mask, scale)
        if DSUM is not None:
            dsum = tl.load(DSUM + out + cols, mask, other=0.0)
        if STAGES == 1:  # the widest rows leave no registers to keep the gain in
            gain = _load_gain(W, cols, width, OFFSET)
        dw += dy * n
        g = dy * gain
        if DOTS is None:
            dot = tl.sum(g * n, 1)[:, None] / width
        else:
            dot = load_per_row(DOTS, tile, rows, ROWS)
        if BLOCK == 1 and DOTS is None:  # in a row of one, all but the share of eps cancels
            dh = g * (tl.cast(eps, tl.float32) * scale * scale) * scale
        else:
            dh = (g - n * dot) * scale
        if DSUM is not None:
            dh += widen(dsum)
        store(DX + out + cols, dh, mask)
        if DR is not None:
            store(DR + out + cols, dh, mask)

    if DW is not None and DW_BLOCK == 0:
        store(DW + program.to(tl.int64) * width + cols, tl.sum(dw, 0)[None, :], cols < width)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_dots(
    H, W, SCALE, DY, DY2, DY3, DOTS,
    rows, width, inner_rows, h_outer, h_inner, h_step,
    OFFSET: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """mean(g * n) of rows of any width.

    Programs start from the last row, so that the cache holds the first ones for the next kernel.
    """
    width = aligned(width, ALIGN)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    row = tile_rows(tile, ROWS)
    live = row < rows
    H += row_offsets(row, inner_rows, h_outer, h_inner, ALIGN)
    scale = load_per_row(SCALE, tile, rows, ROWS)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = tile_columns(start, BLOCK)
        n, dy = _load_terms(H, h_step, DY, DY2, DY3, row * width, cols, live & (cols < width), scale)
        sums += dy * _load_gain(W, cols, width, OFFSET) * n
    tl.store(DOTS + row, tl.sum(sums, 1)[:, None] / width, live)


@triton.jit(do_not_specialize=["rows"])
def sum_rows(PARTS, OUT, rows, width, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Add up the programs' shares of dw."""
    width = aligned(width, ALIGN)
    cols = tile_columns(tl.program_id(0) * BLOCK, BLOCK)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in range(tl.cdiv(rows, ROWS)):
        row = tile_rows(tile, ROWS)
        sums += load(PARTS + row * width + cols, (row < rows) & (cols < width))
    store(OUT + cols, tl.sum(sums, 0)[None, :], cols < width)
