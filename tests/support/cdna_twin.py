"""The CDNA GEMM's own source, with NVIDIA's instructions for AMD's and eight warps of 32 for four waves of 64.

Its loop, barriers, slots and LDS swizzle stay, and so does the asynchrony of CDNA 4's copies.
"""

import importlib.util
from types import ModuleType

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from vendorfuse.kernels.gluon import cdna

OPTIONS = {"num_warps": 8}


@gluon.constexpr_function
def memory_layout(by_column, generation):
    layout = cdna._memory_layout(by_column, generation)
    threads, warps, outer = list(layout.threads_per_warp), list(layout.warps_per_cta), layout.order[1]
    threads[outer], warps[outer] = threads[outer] // 2, warps[outer] * 2
    return gl.BlockedLayout(layout.size_per_thread, threads, warps, layout.order)


@gluon.constexpr_function
def product_layout(generation):
    return gl.NVMMADistributedLayout([2, 0], [4, 2], [16, 8])


@gluon.constexpr_function
def operand_layout(index, generation):
    return gl.DotOperandLayout(index, product_layout(generation), 2)


@gluon.jit
def load(corner, offsets, mask):
    return gl.load(corner + offsets, mask, other=0.0)


@gluon.jit
def store(values, corner, offsets, mask):
    gl.store(corner + offsets, values, mask)


@gluon.jit
def copy(tile, corner, offsets, mask):
    start_copy(tile, corner + offsets, mask)


@gluon.jit
def read(tile, layout: gl.constexpr):
    return tile.load(layout)


@gluon.jit
def nothing():
    pass


start_copy = getattr(ampere.async_copy, "async_load", None) or ampere.async_copy.async_copy_global_to_shared
copies = ModuleType("copies")
vars(copies).update(
    buffer_load_to_shared=copy, load_shared_relaxed=read,
    commit_group=ampere.async_copy.commit_group, wait_group=ampere.async_copy.wait_group,
)  # fmt: skip

spec = importlib.util.spec_from_file_location("cdna_for_nvidia", cdna.__file__)
twin = importlib.util.module_from_spec(spec)
spec.loader.exec_module(twin)
vars(twin).update(
    _memory_layout=memory_layout, _product_layout=product_layout, _operand_layout=operand_layout,
    buffer_load=load, buffer_store=store, mfma=ampere.mma_v2, async_copy=copies, keep_order=nothing,
)  # fmt: skip
linear_cdna = twin.linear_cdna
