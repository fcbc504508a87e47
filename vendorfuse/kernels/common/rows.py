"""Addressing, loading and storing tiles of rows. Offsets are 64-bit throughout."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import narrow, widen


@triton.jit
def aligned(value, ALIGN: tl.constexpr):
    """Show the compiler that `value` is a multiple of ALIGN, which it needs for vector accesses."""
    return value // ALIGN * ALIGN


@triton.jit
def tiles_per_program(tiles, PERSISTENT: tl.constexpr):
    """How many tiles this program takes. Unless it is PERSISTENT, the grid has a program for each."""
    return tl.cdiv(tl.cast(tiles, tl.int32) - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1


@triton.jit
def tile_of(turn):
    return tl.program_id(0) + turn * tl.num_programs(0)


@triton.jit
def tile_rows(tile, ROWS: tl.constexpr):
    return (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def tile_columns(start, BLOCK: tl.constexpr):
    return (start + tl.arange(0, BLOCK))[None, :]


@triton.jit
def row_offsets(row, inner_rows, outer_stride, inner_stride, ALIGN: tl.constexpr):
    """Where rows start in a tensor seen as [outer, inner_rows, width]."""
    return row // inner_rows * aligned(outer_stride, ALIGN) + row % inner_rows * aligned(inner_stride, ALIGN)


@triton.jit
def load(pointers, mask, EVICT: tl.constexpr = None):
    return widen(tl.load(pointers, mask, other=0.0, eviction_policy=EVICT))


@triton.jit
def store(pointers, value, mask, EVICT: tl.constexpr = None):
    tl.store(pointers, narrow(value, pointers.dtype.element_ty), mask, eviction_policy=EVICT)


@triton.jit
def masked(terms, mask):
    """For whatever feeds a reduction: Kunlunxin may ignore the `other` of a masked load."""
    return tl.where(mask, terms, 0.0)


@triton.jit
def load_per_row(VALUES, tile, rows, group, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """One fp32 value a row, or 0. Loaded as a vector: as a column, each thread would fetch it many times."""
    if VALUES is None:
        values = 0.0
    else:
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        values = tl.load(VALUES + row * GROUPS + group, row < rows, other=0.0)[:, None]
    return values
