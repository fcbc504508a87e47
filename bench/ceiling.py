"""The bandwidth ceiling: an elementwise kernel that moves the same bytes. `copy_` is slower, so no ceiling."""

import torch
import triton
import triton.language as tl

SETTINGS = ((1024, 4), (2048, 4), (2048, 8))  # (block, warps); the fastest is the ceiling


@triton.jit
def _move(A, B, C, OUT, OUT2, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(A + at, at < count)
    if B is not None:
        total += tl.load(B + at, at < count)
    if C is not None:
        total += tl.load(C + at, at < count)
    tl.store(OUT + at, total, at < count)
    if OUT2 is not None:
        tl.store(OUT2 + at, total, at < count)


def move(reads: list[torch.Tensor], writes: int, block: int, warps: int) -> list[torch.Tensor]:
    results = [torch.empty_like(reads[0]) for _ in range(writes)]
    count = reads[0].numel()
    _move[(triton.cdiv(count, block),)](*[*reads, None, None][:3], *[*results, None][:2], count, block, num_warps=warps)
    return results
