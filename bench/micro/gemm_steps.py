"""What each step from the simple loop to the Hopper GEMM earns: `python -m bench.micro.gemm_steps`."""

import functools
import sys
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from bench import timing
from bench.operators.cases import select
from bench.operators.contenders import compiled
from bench.operators.linears import linear_quick_gelu, swiglu
from vendorfuse import ops, targets
from vendorfuse.benchmark.timing import time_interleaved
from vendorfuse.kernels.common.activations import activate
from vendorfuse.kernels.gluon.compat import barrier, descriptor, tma_load
from vendorfuse.kernels.gluon.hopper import HALF, HALF_BYTES, SIDE, _halves, _multiply, _produce, _store, _with_bias
from vendorfuse.kernels.linear.epilogue import tile_origin
from vendorfuse.lowering.ops.linear import hopper
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.linear.op import LINEAR
from vendorfuse.lowering.ops.linear.plan import GEMM
from vendorfuse.lowering.runtime import dispatch
from vendorfuse.lowering.tag import compile_tag

GATED_SHAPES = [(8192, 6912, 1152), (8192, 8192, 2048), (32768, 8192, 2048), (8192, 14336, 4096)]


@gluon.jit
def _epilogue(left, right, BIAS, OUT, buffers, m, n, N):
    for part in gl.static_range(2):
        product = _with_bias(right if part else left, BIAS, n + part * HALF, N, OUT.dtype)
        values, _ = activate(product.to(gl.float32), "quick_gelu", OUT.dtype)
        _store(OUT, m, n + part * HALF, values, buffers.index(part))


@gluon.jit
def _simple(A, B, BIAS, OUT, M, N, K):
    buffers = gl.allocate_shared_memory(A.dtype, [2, SIDE, HALF], A.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    fence_async_shared()
    m, n = tile_origin(gl.program_id(0), M, N, SIDE, SIDE)
    acc = gl.zeros([SIDE, SIDE], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIDE, 16]))
    for step in range(gl.cdiv(K, HALF)):
        mbarrier.expect(full, 2 * HALF_BYTES)
        tma_load(A, [m, step * HALF], full, buffers.index(0))
        tma_load(B, [n, step * HALF], full, buffers.index(1))
        mbarrier.wait(full, step & 1)
        acc = warpgroup_mma(buffers.index(0), buffers.index(1).permute((1, 0)), acc)
        barrier()
    left, right = _halves(acc)
    _epilogue(left, right, BIAS, OUT, buffers, m, n, N)
    tma.store_wait(0)


@gluon.jit
def _consume_alone(BIAS, OUT, a_ring, b_ring, buffers, full, free, unheard, M, N, K):
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, SIDE) * gl.cdiv(N, SIDE), gl.num_programs(0)):
        m, n = tile_origin(tile, M, N, SIDE, SIDE)
        left, right = _multiply(a_ring, b_ring, full, free, unheard, step, gl.cdiv(K, HALF), False, 0)
        _epilogue(left, right, BIAS, OUT, buffers, m, n, N)
        step += gl.cdiv(K, HALF)
    tma.store_wait(0)


@gluon.jit
def _one_team(A, B, BIAS, OUT, M, N, K, STAGES: gl.constexpr):
    a_ring = gl.allocate_shared_memory(A.dtype, [STAGES, SIDE, HALF], A.layout)
    b_ring = gl.allocate_shared_memory(A.dtype, [STAGES, SIDE, HALF], A.layout)
    buffers = gl.allocate_shared_memory(A.dtype, [2, SIDE, HALF], A.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    unheard = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(unheard, count=1)
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume_alone, (BIAS, OUT, a_ring, b_ring, buffers, full, free, unheard, M, N, K)),
            (_produce, (A, B, None, a_ring, b_ring, full, free, M, N, K, SIDE, False)),
        ],
        [1], [40],
    )  # fmt: skip


def _launch(kernel: Any, programs: int | None, x: Tensor, weight: Tensor, bias: Tensor, **constants: int) -> Tensor:
    y = x.new_empty(len(x), len(weight))
    a, b, out = (descriptor(matrix, (128, 64)) for matrix in (x, weight, y))
    tiles = -(-len(x) // 128) * -(-len(weight) // 128)
    kernel[(programs or tiles,)](a, b, bias, out, *y.shape, x.shape[1], **constants)
    return y


def steps(cores: int) -> dict[str, timing.Call]:
    return {
        "1. the loop": functools.partial(_launch, _simple, None),
        "2. a ring and a producer": functools.partial(_launch, _one_team, None, STAGES=6),
        "3. persistence": functools.partial(_launch, _one_team, cores, STAGES=6),
        "4. two teams": ops.linear_quick_gelu,
    }


def _gated(tall: bool, x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    dispatch.load_kernels(LINEAR)
    return GEMM(GemmArgs(x, gate, up), GemmConfig("silu", block_m_256=tall), compile_tag("sm90"))[0]


def _check(calls: dict[str, timing.Call], definition: timing.Call, args: list[Tensor]) -> None:
    expected = definition(*args).float()
    for name, call in calls.items():
        assert (call(*args) - expected).norm() < 0.01 * expected.norm(), name


def steps_table(cores: int) -> str:
    calls, columns = steps(cores), {}
    for case in select(["linear_quick_gelu"], None, torch.bfloat16):
        input_sets = [args for args, _ in case.input_sets(timing.input_set_count(case.bytes_moved))]
        _check(calls, linear_quick_gelu, input_sets[0])
        columns["x".join(map(str, case.shape))] = timing.time_us(calls | {"cuBLAS, bare": F.linear}, input_sets)
    rows = [[name, *(times[name] for times in columns.values())] for name in (*calls, "cuBLAS, bare")]
    return tabulate(rows, ["microseconds", *columns], tablefmt="github", floatfmt=".0f")


@mock.patch.object(hopper, "_tall_tiles_pay", lambda *_: False)  # the rule that these times are for
def tall_tiles_table() -> str:
    """Each round is long enough for the card to reach its power cap."""
    calls: dict[str, timing.Call] = {
        "Taking turns": functools.partial(_gated, False),
        "Tall tiles": functools.partial(_gated, True),
        "cuBLAS and a pass": compiled(swiglu),
    }
    rows = []
    for case in select(["swiglu"], GATED_SHAPES, torch.bfloat16):
        ((args, _),) = case.input_sets(1)
        _check(calls, swiglu, args)
        timed = {name: (functools.partial(call, *args), 0.5) for name, call in calls.items()}
        times = time_interleaved(timed, rounds=2, wait=torch.cuda.synchronize)
        rows.append(["x".join(map(str, case.shape)), *(1e3 * times[name]["median"] for name in calls)])
    return tabulate(rows, ["microseconds", *calls], tablefmt="github", floatfmt=".0f")


def main() -> None:
    if not torch.cuda.is_available() or (target := targets.target_of(torch.device("cuda"))).name != "sm90":
        sys.exit("bench.micro.gemm_steps needs a Hopper GPU")
    torch.cuda.set_stream(torch.cuda.Stream())
    print(steps_table(target.cores), tall_tiles_table(), sep="\n\n")


if __name__ == "__main__":
    main()
