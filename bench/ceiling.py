"""The bandwidth ceiling: an elementwise kernel that moves the same bytes. `copy_` is slower, so no ceiling."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

SETTINGS = ((1024, 4), (2048, 4), (2048, 8))  # (block, warps); the fastest is the ceiling


@triton.jit
def _move(A, B, C, D, OUT, OUT2, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(A + at, at < count)
    if B is not None:
        total += tl.load(B + at, at < count)
    if C is not None:
        total += tl.load(C + at, at < count)
    if D is not None:
        total += tl.load(D + at, at < count)
    tl.store(OUT + at, total, at < count)
    if OUT2 is not None:
        if OUT2.dtype.element_ty == tl.int8:  # some of its bits, so that no conversion is timed
            total = total.to(tl.float32).to(tl.int32, bitcast=True) >> 16
        tl.store(OUT2 + at, total, at < count)


def move(reads: list[torch.Tensor], writes: Sequence[torch.dtype], block: int, warps: int) -> list[torch.Tensor]:
    results = [torch.empty_like(reads[0], dtype=dtype) for dtype in writes]
    count, unused = reads[0].numel(), [None] * 3
    _move[(triton.cdiv(count, block),)](*[*reads, *unused][:4], *[*results, None][:2], count, block, num_warps=warps)
    return results
