"""Gluon's private names and the differences between its releases, from 3.6 on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def _opaque():
    gl.inline_asm_elementwise("", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


# AMD's scheduler moves nothing across it. Before that hint, an empty asm holds at least loads and stores in place.
keep_order = gl.amd.hint.sched_barrier if hasattr(gl.amd, "hint") else _opaque

_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


def descriptor(tensor, block, transposed=False):
    return TensorDescriptor.from_tensor(tensor.t() if transposed else tensor, list(block), _SWIZZLED)
