"""The GEMM of `kernels/linear/gemm.py` for sm90: persistent, with TMA and wgmma. docs/gemm.md walks through it.

One warp fills a ring of operand tiles. Two teams of four warps take turns on the tensor cores, so that
one's epilogue runs during the other's products. In a deep product they share a tile of twice the height instead,
and with it each tile of B. TMA pads loads with zeros and clips stores, so nothing is masked.
An epilogue can make ptxas wait for every wgmma, which costs 40%, so a test reads its log.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vendorfuse.kernels.gluon.compat import barrier, tma_load, tma_store
from vendorfuse.kernels.linear.epilogue import finish, tile_origin

SIDE = gl.constexpr(128)  # of the accumulator, which takes 128 of a thread's 232 registers
HALF = gl.constexpr(64)  # 128 bytes, the widest swizzle: the depth of a step, and the width of a store
HALF_BYTES = gl.constexpr(128 * 64 * 2)


@gluon.jit
def _fill(A, B, B_UP, a_ring, b_ring, full, free, m, n, K, step, BY_COLUMN: gl.constexpr):
    """The steps of one tile, from the ring's `step` on. Returns the next."""
    STAGES: gl.constexpr = b_ring.shape[0]
    SHARERS: gl.constexpr = a_ring.shape[0] // STAGES
    for k in range(0, K, HALF):
        slot = step % STAGES
        mbarrier.wait(free.index(slot), (step // STAGES & 1) ^ 1)
        mbarrier.expect(full.index(slot), (SHARERS + 1) * HALF_BYTES)
        for share in gl.static_range(SHARERS):
            tma_load(A, [m + share * SIDE, k], full.index(slot), a_ring.index(share * STAGES + slot))
        if B_UP is not None:  # side by side, so that one product serves both
            tma_load(B, [n, k], full.index(slot), b_ring.index(slot).slice(0, HALF))
            tma_load(B_UP, [n, k], full.index(slot), b_ring.index(slot).slice(HALF, HALF))
        elif BY_COLUMN:
            tma_load(B, [k, n], full.index(slot), b_ring.index(slot))
        else:
            tma_load(B, [n, k], full.index(slot), b_ring.index(slot))
        step += 1
    return step


@gluon.jit
def _produce(
    A, B, B_UP, A2, B2, B2_UP, a_ring, b_ring, full, free, M, N, K, K2: gl.constexpr, BLOCK: gl.constexpr,
    BY_COLUMN: gl.constexpr,
):  # fmt: skip
    SHARERS: gl.constexpr = a_ring.shape[0] // b_ring.shape[0]
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, SHARERS * SIDE) * gl.cdiv(N, BLOCK), gl.num_programs(0)):
        m, n = tile_origin(tile, M, N, SHARERS * SIDE, BLOCK)
        step = _fill(A, B, B_UP, a_ring, b_ring, full, free, m, n, K, step, BY_COLUMN)
        if A2 is not None:
            step = _fill(A2, B2, B2_UP, a_ring, b_ring, full, free, m, n, K2, step, BY_COLUMN)


@gluon.jit
def _multiply(a_ring, b_ring, full, free, next_turn, step, steps, BY_COLUMN: gl.constexpr, SHARE: gl.constexpr):
    """One team's product, from the ring's `step` on, as its left and right halves."""
    STAGES: gl.constexpr = b_ring.shape[0]
    acc = gl.zeros([SIDE, SIDE], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIDE, 16]))
    for k in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES & 1)
        if BY_COLUMN:
            b = b_ring.index(slot)
        else:
            b = b_ring.index(slot).permute((1, 0))
        acc = warpgroup_mma(a_ring.index(SHARE * STAGES + slot), b, acc, is_async=True)
        acc = warpgroup_mma_wait(1, (acc,))
        barrier()  # one thread frees the slot before this one, for all four warps
        mbarrier.arrive(free.index((step + STAGES - 1) % STAGES), pred=k > 0)
        step += 1
    if a_ring.shape[0] == STAGES:
        mbarrier.arrive(next_turn)
    acc = warpgroup_mma_wait(0, (acc,))
    barrier()
    mbarrier.arrive(free.index((step + STAGES - 1) % STAGES))
    return _halves(acc)


@gluon.jit
def _halves(acc):
    left, right = gl.split(acc.reshape(SIDE, 2, HALF).permute(0, 2, 1))
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
    return gl.convert_layout(left, layout, assert_trivial=True), gl.convert_layout(right, layout, assert_trivial=True)


@gluon.jit
def _with_bias(acc, BIAS, n, N, dtype: gl.constexpr):
    if BIAS is not None:
        cols = n + gl.arange(0, HALF, gl.SliceLayout(0, acc.type.layout))
        acc += gl.load(BIAS + cols, cols < N, other=0.0).to(gl.float32)[None, :]
    return acc.to(dtype)  # as a GEMM would have left it, and in half the registers


@gluon.jit
def _store(OUT, m, n, values, buffer):
    if OUT is not None:
        values = values.to(buffer.dtype)
        tma.store_wait(0)
        barrier()  # only the thread that started a store can wait for it
        buffer.store(values)
        fence_async_shared()
        barrier()
        tma_store(OUT, [m, n], buffer)


@gluon.jit
def _fetch(AUX, AUX_UP, m, n, fetched, first, second):
    """Both halves of a tile of AUX, or one half of each of two."""
    tma.store_wait(0)
    barrier()
    mbarrier.expect(fetched, 2 * HALF_BYTES)
    tma_load(AUX, [m, n], fetched, first)
    if AUX_UP is None:
        tma_load(AUX, [m, n + HALF], fetched, second)
    else:
        tma_load(AUX_UP, [m, n], fetched, second)


@gluon.jit
def _consume(
    BIAS, BIAS_UP, AUX, AUX_UP, OUT, OUT2, OUT3, a_ring, b_ring, buffers, full, free, turns, fetched,
    M, N, steps, TEAM: gl.constexpr, ACTIVATION: gl.constexpr, BACKWARD: gl.constexpr, BLOCK: gl.constexpr,
    BY_COLUMN: gl.constexpr, MARGIN: gl.constexpr,
):  # fmt: skip
    """A result leaves from the buffer in which its half of AUX arrived. Without AUX, a team has one buffer."""
    EACH: gl.constexpr = buffers.shape[0] // 2
    own, other = buffers.index(EACH * TEAM), buffers.index(EACH * TEAM + EACH - 1)
    SHARERS: gl.constexpr = a_ring.shape[0] // b_ring.shape[0]
    SHARE: gl.constexpr = TEAM % SHARERS
    TURNS: gl.constexpr = 2 // SHARERS
    TURN: gl.constexpr = TEAM % TURNS
    done = 0
    programs, tiles = gl.num_programs(0), gl.cdiv(M, SHARERS * SIDE) * gl.cdiv(N, BLOCK)
    for tile in range(gl.program_id(0) + TURN * programs, tiles, TURNS * programs):
        m, n = tile_origin(tile, M, N, SHARERS * SIDE, BLOCK)
        m += SHARE * SIDE
        if AUX is not None:
            _fetch(AUX, AUX_UP, m, n, fetched, own, other)

        if TURNS == 2:
            mbarrier.wait(turns.index(TEAM), (done & 1) ^ (1 - TEAM))
        left, right = _multiply(
            a_ring, b_ring, full, free, turns.index(1 - TEAM), (TURNS * done + TURN) * steps, steps, BY_COLUMN, SHARE
        )
        left = _with_bias(left, BIAS, n, N, OUT.dtype)
        if BLOCK == HALF:
            right = _with_bias(right, BIAS_UP, n, N, OUT.dtype)
        else:
            right = _with_bias(right, BIAS, n + HALF, N, OUT.dtype)
        if AUX is not None and AUX_UP is None:
            mbarrier.wait(fetched, done & 1)

        for part in gl.static_range(BLOCK // HALF):
            start = n + part * HALF
            product = (right if part else left).to(gl.float32)
            up, aux = right.to(gl.float32), gl.zeros_like(product)
            buffer = other if part and AUX_UP is None else own
            if AUX_UP is not None:  # by halves: buffers for both would leave a ring of three
                if part:
                    _fetch(AUX, AUX_UP, m, start, fetched, own, other)
                mbarrier.wait(fetched, part)
                up = other.load(product.type.layout).to(gl.float32)
            if AUX is not None:
                aux = buffer.load(product.type.layout).to(gl.float32)
            first, second = finish(
                product, up, aux, ACTIVATION, BLOCK == HALF or AUX_UP is not None, BACKWARD, OUT.dtype
            )
            _store(OUT, m, MARGIN + start, first, buffer)
            _store(OUT2, m, start, second, other)
            _store(OUT3, m, start, up, own)
        done += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "N", "K"])
def linear_hopper(
    A, B, B_UP, BIAS, BIAS_UP, AUX, AUX_UP, A2, B2, B2_UP, OUT, OUT2, OUT3, M, N, K, K2: gl.constexpr,
    ACTIVATION: gl.constexpr, BACKWARD: gl.constexpr, BY_COLUMN: gl.constexpr, BLOCK: gl.constexpr,
    SHARERS: gl.constexpr, STAGES: gl.constexpr, BUFFERS: gl.constexpr, MARGIN: gl.constexpr,
):  # fmt: skip
    """All but the biases are TMA descriptors. B is K x N if BY_COLUMN.

    BLOCK is HALF with a B_UP, and else SIDE. SHARERS is the number of teams to a tile.
    The result starts at column MARGIN of OUT.
    """
    a_ring = gl.allocate_shared_memory(A.dtype, [SHARERS * STAGES, SIDE, HALF], A.layout)
    b_ring = gl.allocate_shared_memory(B.dtype, [STAGES, HALF, SIDE] if BY_COLUMN else [STAGES, SIDE, HALF], B.layout)
    buffers = gl.allocate_shared_memory(OUT.dtype, [BUFFERS, SIDE, HALF], OUT.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    fetched = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=SHARERS)
    for team in gl.static_range(2):
        mbarrier.init(turns.index(team), count=1)
        mbarrier.init(fetched.index(team), count=1)
    fence_async_shared()

    steps = gl.cdiv(K, HALF) + (K2 + HALF - 1) // HALF
    gl.warp_specialize(
        [
            (_consume, (
                BIAS, BIAS_UP, AUX, AUX_UP, OUT, OUT2, OUT3, a_ring, b_ring, buffers, full, free, turns,
                fetched.index(0), M, N, steps, 0, ACTIVATION, BACKWARD, BLOCK, BY_COLUMN, MARGIN,
            )),
            (_consume, (
                BIAS, BIAS_UP, AUX, AUX_UP, OUT, OUT2, OUT3, a_ring, b_ring, buffers, full, free, turns,
                fetched.index(1), M, N, steps, 1, ACTIVATION, BACKWARD, BLOCK, BY_COLUMN, MARGIN,
            )),
            (_produce, (A, B, B_UP, A2, B2, B2_UP, a_ring, b_ring, full, free, M, N, K, K2, BLOCK, BY_COLUMN)),
        ],
        [4, 1], [232, 40],  # the warps and registers of the second team and of the producer
    )  # fmt: skip

    # Until this, the memory of a barrier that no role uses would count as free, and the card may write it at any time.
    # compute-sanitizer's racecheck does not see that hazard.
    for slot in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(slot))
        mbarrier.invalidate(free.index(slot))
    for team in gl.static_range(2):
        mbarrier.invalidate(turns.index(team))
        mbarrier.invalidate(fetched.index(team))
