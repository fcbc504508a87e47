"""Kunlunxin's third architecture, through its fork of Triton 3.0. Nothing here is tuned.

The settings avoid the faults that FlagGems notes in its kernels for this device:
- A reduction inside a loop may be miscompiled. So a program takes one tile, and the backward gets its
  row sums from a launch of their own. What no such grid covers is declined.
- A masked-off address may still fault. So a tile divides the tensor or, if it would be too small for that,
  states its overhang, and the launch puts memory there. Ops run one by one here, so the sizes are the real ones.
"""

import dataclasses
import importlib.util
import math

import torch

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.budgeted import Budgeted, Work
from vendorfuse.lowering.targets.plans import BackwardPlan, Problem, ReductionPlan, Tile, power_of_two
from vendorfuse.torch_compat.sizes import Size, guard_or_true

OPTIONS = (
    ("buffer_size_limit", 2048),  # what FlagGems gives its reductions and its pointwise kernels
    ("isOpenCmpNan", True),  # the kernels find a NaN by comparing. Older builds lack the option
)


def _dividing(size: int, most: int, across: int = 1) -> int:
    """A tile's extent along an axis: one that divides it, unless that leaves the tile too small to beat a copy."""
    covering = min(power_of_two(size), most)
    dividing = math.gcd(size, covering)
    return dividing if dividing * across >= max(covering * across // 32, 16) else covering


def _overhang(size: int, extent: int) -> float:
    return -size % extent / size


class Kunlunxin(Budgeted):
    widest_row = 8192  # FlagGems' largest block, and the longest `tl.sum` that it trusts with any options
    most_programs = 65536  # FlagGems keeps to this; the true limit is not published
    programs_per_core = 1
    masks_safely = False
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

    def why_too_many(self, rows: Size, groups: int = 1, held: Size = 1) -> str | None:
        """Unlike the settings, this guards dynamic sizes. A tile that holds `held` columns is over half full."""
        if guard_or_true(held > self.widest_row):
            return f"a row wider than {self.widest_row} would be reduced inside a loop"
        if guard_or_true(rows * held > self.most_programs // groups * self.widest_row // 2):
            return f"its rows may need more than {self.most_programs} programs, which would reduce inside a loop"
        return None

    def rows_in_tile(self, problem: Problem, block: int, most: int) -> int:
        """As in FlagGems, one, unless they are short and many."""
        return math.gcd(problem.rows // problem.groups, most) if block <= 256 and problem.rows >= 4096 else 1

    def holds_whole(self, problem: Problem) -> bool:
        return problem.fixed_width and problem.width <= self.norm_forward(problem).block

    def pointwise(self, problem: Problem) -> Tile:
        return self._over(problem, *self._shape(problem))

    def norm_forward(self, problem: Problem) -> Tile:
        return self._one_each(problem, *self._shape(problem))

    def norm_backward(self, problem: Problem) -> BackwardPlan:
        tile = self.norm_forward(problem)
        return BackwardPlan(tile, max(self.cores // cdiv(problem.width, tile.block), 1), dots=tile)

    def rope_forward(self, problem: Problem) -> Tile:
        whole = self.norm_forward(problem)
        return dataclasses.replace(whole, block=max(whole.block // 2, 1))

    def rope_backward(self, problem: Problem) -> BackwardPlan:
        return BackwardPlan(self.rope_forward(problem), self.most_programs)

    def reduction(self, problem: Problem, by_columns: bool) -> ReductionPlan:
        """The partial results are few, so any tile that divides them will do."""
        plan = super().reduction(problem, by_columns)
        totals = dataclasses.replace(problem, width=plan.splits)
        finish = self._one_each(totals, math.gcd(problem.rows, 64), math.gcd(plan.splits, 16))
        return dataclasses.replace(plan, finish=finish)

    def reduction_backward(self, problem: Problem, by_columns: bool) -> Tile:
        if not by_columns:
            return self.norm_forward(problem)
        covering = super().reduction_backward(problem, by_columns)
        rows = _dividing(problem.rows, covering.rows)
        return self._one_each(problem, rows, _dividing(problem.width, covering.block, across=rows))

    def column_sums(self, problem: Problem) -> Tile:
        """A reduction with the axes exchanged."""
        columns, rows = dataclasses.replace(problem, rows=problem.width, width=problem.rows), math.gcd(problem.rows, 8)
        tile = self._one_each(columns, _dividing(problem.width, self.widest_row // rows), rows)
        return dataclasses.replace(tile, rows=tile.block, block=tile.rows)

    def _shape(self, problem: Problem) -> tuple[int, int]:
        """Rows and columns, for a tile that runs along the rows."""
        covering = min(power_of_two(problem.width), self.widest_row)
        block = covering if problem.pieces else _dividing(problem.width, covering)
        return self.rows_in_tile(problem, block, self.widest_row // block), block

    def _one_each(self, problem: Problem, rows: int, block: int) -> Tile:
        """That shape, or one so much taller and narrower that the grid has a program for each tile."""
        needed = cdiv(problem.rows // problem.groups, max(self.most_programs // problem.groups, 1))
        tallest = self.widest_row // block if problem.pieces else self.widest_row
        rows = min(max(rows, power_of_two(needed)), tallest)
        return self._over(problem, rows, min(block, self.widest_row // rows))

    def _over(self, problem: Problem, rows: int, block: int) -> Tile:
        along = [_overhang(piece, power_of_two(piece)) for piece in problem.pieces] or [_overhang(problem.width, block)]
        overhang = max(_overhang(problem.rows // problem.groups, rows), *along)
        return dataclasses.replace(self.tile(rows, block), overhang=overhang)


TARGETS = (Kunlunxin("kunlunxin", cores=12),)  # clusters, of 64 cores each (FlagTree)
