"""MetaX C500 and C550, through mcTriton. Nothing here is tuned."""

import torch

from vendorfuse.lowering.targets.budgeted import Budgeted, Work
from vendorfuse.lowering.targets.plans import Problem, Tile, warps_for

WARP = 64


class MetaX(Budgeted):
    widest_row = 8192  # 16 elements a thread
    most_warps = 8  # FlagGems: a C550 takes 512 threads, though the compiler admits more
    most_programs = 65536  # FlagGems keeps to this; the true limit is not published

    def owns(self, device: torch.device) -> bool:
        return device.type == "cuda" and bool(getattr(torch.version, "maca", None) or "metax" in torch.__version__)

    def budget(self, work: Work, problem: Problem) -> int:
        if work in ("pointwise", "reduction") or problem.width <= 2048:
            return 2048
        return self.widest_row if work == "forward" or problem.plain else self.widest_row // 2

    def tile(self, rows: int, block: int) -> Tile:
        """A program for each tile, as on NVIDIA, until the grid is full."""
        return Tile(rows, block, warps_for(rows * block, WARP, 8, self.most_warps), programs=self.most_programs)


TARGETS = (MetaX("metax", cores=104),)  # a card is asked for its own
