"""AMD Instinct. Nothing here is tuned: the sizes are ones that compile without spills."""

from typing import Any

import torch

from vendorfuse.lowering.targets.base import TritonTarget
from vendorfuse.lowering.targets.budgeted import Budgeted, Work
from vendorfuse.lowering.targets.plans import Problem, Tile, warps_for

WAVE = 64
WAVES_PER_CU = 16  # four on each of its four SIMDs, which leaves a thread 128 registers


class Amd(Budgeted):
    widest_row = 16384
    fuses_attention = True
    times_decode = True
    most_warps = 16  # 1024 threads. Triton compiles more without complaint

    def owns(self, device: torch.device) -> bool:
        if device.type != "cuda" or not torch.version.hip:
            return False
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0] == self.name

    def budget(self, work: Work, problem: Problem) -> int:
        if work in ("pointwise", "reduction"):
            return 2048
        widest = self.widest_row if work == "forward" and problem.plain else self.widest_row // 2
        return widest if problem.width > 2048 else 2048

    def tile(self, rows: int, block: int) -> Tile:
        """Persistent, as in AMD's aiter: no more programs than the CUs hold at once."""
        waves = warps_for(rows * block, WAVE, 8, self.most_warps)
        return Tile(rows, block, waves, programs=self.cores * (WAVES_PER_CU // waves))


def _instinct(name: str, **limits: Any) -> Amd:
    return Amd(name, offline=TritonTarget("hip", name, WAVE), **limits)


# The CUs of an MI210, an MI300X and an MI350X. They vary within an architecture, so a card is asked for its own.
TARGETS = (
    _instinct("gfx90a", cores=104),
    _instinct("gfx942", cores=304, converts_to=("float8_e4m3fnuz",), fp8=torch.float8_e4m3fnuz, gluon="cdna"),
    _instinct("gfx950", cores=256, shared_bytes=160 * 1024, converts_to=("float8_e4m3fn", "float8_e5m2"), gluon="cdna"),
)
