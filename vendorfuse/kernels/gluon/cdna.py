"""The GEMM of `kernels/linear/gemm.py` for CDNA 3 (gfx942) and CDNA 4 (gfx950). docs/gemm.md walks through it.

Four waves multiply one step's tiles out of the LDS while the next step's are on their way: into registers on
CDNA 3, and straight into the LDS's other slot on CDNA 4. A masked buffer load gives zeros, in either place.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, buffer_store, mfma
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.gluon.compat import barrier, keep_order
from vendorfuse.kernels.linear.epilogue import as_stored, finish, tile_origin

SIDE = gl.constexpr(128)  # of the accumulator, which takes 64 of a thread's 256 registers
HALF = gl.constexpr(64)  # 128 bytes, a cache line: the depth of a step, and the width of a store
VECTOR = gl.constexpr(8)  # 128 bits
DIES = gl.constexpr(8)


@gluon.constexpr_function
def _memory_layout(by_column, cdna):
    if not by_column:
        return gl.BlockedLayout([1, 8], [8, 8], [4, 1], [1, 0])
    if cdna == 4:
        return gl.BlockedLayout([8, 1], [8, 8], [1, 4], [0, 1])
    return gl.BlockedLayout([8, 2], [4, 16], [2, 2], [0, 1])  # a thread writes pairs along the depth


@gluon.constexpr_function
def _lds_layout(by_column, cdna):
    """CDNA 4 has twice the banks, and transposes as it reads. CDNA 3 must do that as it writes."""
    return gl.SwizzledSharedLayout(8, 2 if cdna == 4 else 1, 8, [0, 1] if by_column and cdna == 4 else [1, 0])


@gluon.constexpr_function
def _product_layout(cdna):
    return AMDMFMALayout(cdna, [16, 16, 32 if cdna == 4 else 16], True, [2, 2])


@gluon.constexpr_function
def _operand_layout(index, cdna):
    return gl.DotOperandLayout(index, _product_layout(cdna), 8)


@gluon.jit
def _window(X, pitch, row, col, rows, cols, HEIGHT: gl.constexpr, BY_COLUMN: gl.constexpr, CDNA: gl.constexpr):
    """A tile's address, offsets and mask. Offsets have 32 bits, so they count from its corner, not from X."""
    layout: gl.constexpr = _memory_layout(BY_COLUMN, CDNA)
    down = gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))[:, None]
    across = gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    if BY_COLUMN:
        corner, offsets = X + pitch.to(gl.int64) * col + row, across * pitch + down
    else:
        corner, offsets = X + pitch.to(gl.int64) * row + col, down * pitch + across
    return corner, offsets, (down < rows) & (across < cols)


@gluon.jit
def _fetch(source, ring, slot, k, depth, BY_COLUMN: gl.constexpr, CDNA: gl.constexpr):
    """Start a tile on its way. Only `_land` may use the result."""
    X, pitch, row, end = source
    corner, offsets, mask = _window(X, pitch, row, k, end - row, depth, ring.shape[1], BY_COLUMN, CDNA)
    if CDNA == 4:
        async_copy.buffer_load_to_shared(ring.index(slot), corner, offsets, mask)
        tile = 0
    else:
        tile = buffer_load(corner, offsets, mask)
    return tile


@gluon.jit
def _fetch_step(sources, rings, slot, k, depth, BY_COLUMN: gl.constexpr, CDNA: gl.constexpr):
    return (
        _fetch(sources[0], rings[0], slot, k, depth, False, CDNA),
        _fetch(sources[1], rings[1], slot, k, depth, BY_COLUMN, CDNA),
        _fetch(sources[2], rings[2], slot, k, depth, BY_COLUMN, CDNA),
    )


@gluon.jit
def _land(tiles, rings, slot, CDNA: gl.constexpr):
    """After this, every wave can read the fetched tiles, and none still reads earlier ones."""
    if CDNA == 4:
        async_copy.commit_group()
        async_copy.wait_group(0)  # for this wave's share only
    else:
        barrier()  # there is one slot, and a wave may still be reading it
        for i in gl.static_range(3):
            rings[i].index(slot).store(tiles[i])
    barrier()


@gluon.jit
def _read(tile, INDEX: gl.constexpr, CDNA: gl.constexpr):
    if CDNA == 4:  # a plain load would wait for the copies into the other slot
        values = async_copy.load_shared_relaxed(tile, _operand_layout(INDEX, CDNA))
    else:
        values = tile.load(_operand_layout(INDEX, CDNA))
    return values


@gluon.jit
def _multiply(rings, slot, left, right, CDNA: gl.constexpr):
    a = _read(rings[0].index(slot), 0, CDNA)
    left = mfma(a, _read(rings[1].index(slot).permute((1, 0)), 1, CDNA), left)
    right = mfma(a, _read(rings[2].index(slot).permute((1, 0)), 1, CDNA), right)
    return left, right


@gluon.jit
def _products(sources, K, dtype: gl.constexpr, BY_COLUMN: gl.constexpr, CDNA: gl.constexpr):
    """Of the first source with each of the others. The ragged step goes first, so the loop masks no depth."""
    SLOTS: gl.constexpr = 2 if CDNA == 4 else 1
    rings = (
        gl.allocate_shared_memory(dtype, [SLOTS, SIDE, HALF], _lds_layout(False, CDNA)),
        gl.allocate_shared_memory(dtype, [SLOTS, HALF, HALF], _lds_layout(BY_COLUMN, CDNA)),
        gl.allocate_shared_memory(dtype, [SLOTS, HALF, HALF], _lds_layout(BY_COLUMN, CDNA)),
    )
    left = gl.zeros([SIDE, HALF], gl.float32, _product_layout(CDNA))
    right = left
    last = (K - 1) // HALF * HALF
    slot = 0
    _land(_fetch_step(sources, rings, slot, last, K - last, BY_COLUMN, CDNA), rings, slot, CDNA)
    for k in range(0, last, HALF):
        following = (slot + 1) % SLOTS
        tiles = _fetch_step(sources, rings, following, k, HALF, BY_COLUMN, CDNA)
        keep_order()
        left, right = _multiply(rings, slot, left, right, CDNA)
        keep_order()
        _land(tiles, rings, following, CDNA)
        slot = following
    return _multiply(rings, slot, left, right, CDNA)


@gluon.jit
def _with_bias(acc, BIAS, n, N, dtype: gl.constexpr, CDNA: gl.constexpr):
    """In the layout of memory, so that the epilogue reads and writes whole cache lines."""
    layout: gl.constexpr = _memory_layout(False, CDNA)
    acc = widen(gl.convert_layout(acc, layout))
    if BIAS is not None:
        cols = gl.arange(0, HALF, gl.SliceLayout(0, layout))
        acc += widen(buffer_load(BIAS + n, cols, cols < N - n))[None, :]
    return as_stored(acc, dtype)


@gluon.jit
def _load(X, m, n, M, N, CDNA: gl.constexpr):
    corner, offsets, mask = _window(X, N, m, n, M - m, N - n, SIDE, False, CDNA)
    return widen(buffer_load(corner, offsets, mask))


@gluon.jit
def _store(X, values, m, n, M, N, CDNA: gl.constexpr):
    if X is not None:
        corner, offsets, mask = _window(X, N, m, n, M - m, N - n, SIDE, False, CDNA)
        buffer_store(narrow(values, X.dtype.element_ty), corner, offsets, mask)


@gluon.jit
def _own_tile():
    """Programs are dealt out to the dies in turn. Each die has a cache of its own, so it gets a run of tiles."""
    die, tiles = gl.program_id(0) % DIES, gl.num_programs(0)
    return die * (tiles // DIES) + gl.minimum(die, tiles % DIES) + gl.program_id(0) // DIES


@gluon.jit(do_not_specialize=["M", "n_vectors", "k_vectors", "a_vectors", "b_vectors"])
def linear_cdna(
    A, B, B_UP, BIAS, BIAS_UP, AUX, AUX_UP, OUT, OUT2, OUT3, M, n_vectors, k_vectors, a_vectors, b_vectors,
    ACTIVATION: gl.constexpr, BACKWARD: gl.constexpr, BY_COLUMN: gl.constexpr, CDNA: gl.constexpr,
):  # fmt: skip
    """N, K and the pitches of A and B come in vectors, which tells the compiler that it may load those whole."""
    dtype: gl.constexpr = A.dtype.element_ty
    BLOCK: gl.constexpr = SIDE if B_UP is None else HALF
    N, K, a_pitch, b_pitch = n_vectors * VECTOR, k_vectors * VECTOR, a_vectors * VECTOR, b_vectors * VECTOR
    m, n = tile_origin(_own_tile(), M, N, SIDE, BLOCK)
    if B_UP is None:
        beside = (B, b_pitch, n + HALF, N)
    else:
        beside = (B_UP, b_pitch, n, N)
    halves = _products(((A, a_pitch, m, M), (B, b_pitch, n, N), beside), K, dtype, BY_COLUMN, CDNA)
    if AUX_UP is not None:  # it has no bias to wait for, and needs the registers
        halves = (narrow(halves[0], dtype), narrow(halves[1], dtype))

    for part in gl.static_range(BLOCK // HALF):
        keep_order()  # both halves at once would spill
        start = n + part * HALF
        product = _with_bias(halves[part], BIAS, start, N, dtype, CDNA)
        up, aux = product, product
        if B_UP is not None:
            up = _with_bias(halves[1], BIAS_UP, start, N, dtype, CDNA)
        if AUX is not None:
            aux = _load(AUX, m, start, M, N, CDNA)
        if AUX_UP is not None:
            up = _load(AUX_UP, m, start, M, N, CDNA)
        first, second = finish(product, up, aux, ACTIVATION, B_UP is not None or AUX_UP is not None, BACKWARD, dtype)
        _store(OUT, first, m, start, M, N, CDNA)
        _store(OUT2, second, m, start, M, N, CDNA)
        _store(OUT3, up, m, start, M, N, CDNA)
