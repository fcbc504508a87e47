"""A decoder's linears and norms without its attention, as models for `vendorfuse bench`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Llama's, with q in the place of attention's result. k and v are returned, so that they are computed."""

    def __init__(self, width: int, mlp: int, cache_width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.RMSNorm(width, eps=1e-5) for _ in range(2))
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(width, size, bias=False) for size in (width, cache_width, cache_width, width, mlp, mlp)
        )
        self.down = nn.Linear(mlp, width, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y = self.first_norm(x)
        q, k, v = self.q(y), self.k(y), self.v(y)
        x = x + self.o(q)
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y)), k, v


class Blocks(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        caches = []
        for block in self:
            x, *new = block(x)
            caches += new
        return [x, *caches]


def _blocks(width: int, mlp: int, cache_width: int, *, batch: int = 1, layers: int = 4, phase: str = "decode") -> Any:
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = Blocks(Block(width, mlp, cache_width) for _ in range(layers))
        return model.bfloat16(), (torch.randn(batch, 1, width, dtype=torch.bfloat16),)


llama_1b = functools.partial(_blocks, 2048, 8192, 512)
llama_8b = functools.partial(_blocks, 4096, 14336, 1024)
qwen_0_5b = functools.partial(_blocks, 896, 4864, 128)
qwen_4b = functools.partial(_blocks, 2560, 9728, 1024)
phi_4 = functools.partial(_blocks, 5120, 17920, 1280)
