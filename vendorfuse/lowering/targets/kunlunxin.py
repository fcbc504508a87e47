"""Kunlunxin's third architecture, through its fork of Triton 3.0. Nothing here is tuned.

The settings avoid the faults that FlagGems notes in its kernels for this device:
- A reduction inside a loop may be miscompiled. So a program takes one tile, and the backward gets its
  row sums from a launch of their own.
- A masked-off address may still fault. So a tile's extent along the outer axis divides the tensor's.
"""

import dataclasses
import importlib.util
import math

import torch

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.budgeted import Budgeted, Work
from vendorfuse.lowering.targets.plans import BackwardPlan, Problem, Tile, power_of_two

OPTIONS = (
    ("buffer_size_limit", 2048),  # what FlagGems gives its reductions and its pointwise kernels
    ("isOpenCmpNan", True),  # the kernels find a NaN by comparing
)


class Kunlunxin(Budgeted):
    widest_row = 8192  # FlagGems' largest block, and the longest `tl.sum` that it trusts with any options
    most_programs = 65536  # FlagGems keeps to this; the true limit is not published
    programs_per_core = 1
    has_inductor = False

    def owns(self, device: torch.device) -> bool:
        """Torch's version and the device's name may both look like NVIDIA's."""
        return device.type == "cuda" and importlib.util.find_spec("torch_xmlir") is not None

    def fitted_to(self, device: torch.device) -> Target:
        return self  # what it reports through torch.cuda does not describe its clusters

    def budget(self, work: Work, problem: Problem) -> int:
        return self.widest_row

    def tile(self, rows: int, block: int) -> Tile:
        """Its compiler shares a grid out among the clusters, and has no warps."""
        return Tile(rows, block, warps=None, programs=self.most_programs, options=OPTIONS)

    def rows_in_tile(self, problem: Problem, block: int, most: int) -> int:
        """As in FlagGems, one, unless they are short and many. Or as many as keep the grid from looping."""
        wanted = math.gcd(problem.rows, most) if block <= 256 and problem.rows >= 4096 else 1
        return min(max(wanted, power_of_two(cdiv(problem.rows, self.most_programs))), most)

    def norm_backward(self, problem: Problem) -> BackwardPlan:
        plan = super().norm_backward(problem)
        return dataclasses.replace(plan, dots=plan.tile)

    def rope_backward(self, problem: Problem) -> BackwardPlan:
        return dataclasses.replace(super().rope_backward(problem), programs=self.most_programs)

    def reduction_backward(self, problem: Problem, by_columns: bool) -> Tile:
        tile = super().reduction_backward(problem, by_columns)
        if by_columns:
            return self.tile(tile.rows, math.gcd(problem.width, tile.block))
        return self.tile(self.rows_in_tile(problem, tile.block, tile.rows), tile.block)

    def column_sums(self, problem: Problem) -> Tile:
        return self.tile(math.gcd(problem.rows, 8), min(power_of_two(problem.width), self.widest_row // 8))


TARGETS = (Kunlunxin("kunlunxin", cores=12),)  # clusters, of 64 cores each (FlagTree)
