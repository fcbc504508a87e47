"""Launch settings that follow from two answers: how much a program can hold, and how a tile is launched."""

import dataclasses
from typing import ClassVar, Literal

from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import (
    AttentionPlan,
    AttentionShape,
    BackwardPlan,
    GemmPlan,
    GemmShape,
    Problem,
    ReductionPlan,
    Tile,
    power_of_two,
    reduction_plan,
    reduction_tile,
)

Work = Literal["pointwise", "reduction", "forward", "backward"]  # the last two of a row norm, with or without rope


class Budgeted(Target):
    """For a device that nobody has tuned for. A subclass gives `budget` and `tile`."""

    narrowest_block: ClassVar[int] = 1
    programs_per_core: ClassVar[int] = 4

    def budget(self, work: Work, problem: Problem) -> int:
        """The most elements in a tile: a power of two. For a norm at least 1024, the widest head."""
        raise NotImplementedError

    def tile(self, rows: int, block: int) -> Tile:
        """A tile of this shape with its warps, its cap on programs and its options."""
        raise NotImplementedError

    def rows_in_tile(self, problem: Problem, block: int, most: int) -> int:
        """As many as fit, while every core still gets a tile."""
        return min(most, power_of_two(cdiv(problem.rows, self.cores))) if problem.fixed_rows else most

    def holds_whole(self, problem: Problem) -> bool:
        return problem.fixed_width and problem.width <= self.budget("forward", problem)

    def pointwise(self, problem: Problem) -> Tile:
        return self._along_rows("pointwise", problem)

    def norm_forward(self, problem: Problem) -> Tile:
        return self._along_rows("forward", problem)

    def norm_backward(self, problem: Problem) -> BackwardPlan:
        tile = self._along_rows("backward", problem)
        is_whole = problem.fixed_width and problem.width <= tile.block
        programs = max(self._resident(tile) // cdiv(problem.width, tile.block), 1)
        return BackwardPlan(tile, programs, dots=None if is_whole else tile)

    def rope_forward(self, problem: Problem) -> Tile:
        return self._of_halves("forward", problem)

    def rope_backward(self, problem: Problem) -> BackwardPlan:
        tile = self._of_halves("backward", problem)
        return BackwardPlan(tile, self._resident(tile))

    def reduction(self, problem: Problem, by_columns: bool) -> ReductionPlan:
        tile = self.reduction_backward(problem, by_columns)
        plan = reduction_plan(problem, tile, 1, self._resident(tile))
        totals = dataclasses.replace(problem, width=plan.splits, strided=problem.rows > 1)
        return dataclasses.replace(plan, finish=self.reduction_backward(totals, by_columns=totals.strided))

    def reduction_backward(self, problem: Problem, by_columns: bool) -> Tile:
        elements = self.budget("reduction", problem)
        padded = dataclasses.replace(problem, width=max(problem.width, self.narrowest_block))
        shape = reduction_tile(padded, by_columns, elements, 64 if by_columns else elements, 1)
        return self.tile(shape.rows, shape.block)

    def matmul(self, product: GemmShape) -> GemmPlan:
        plan = super().matmul(product)
        return GemmPlan(self.tile(plan.tile.rows, plan.tile.block), plan.depth)

    def few_rows(self, product: GemmShape) -> GemmPlan:
        plan = super().few_rows(product)
        launch = self.tile(plan.tile.block, plan.depth)  # the weights are what a program holds
        return GemmPlan(dataclasses.replace(launch, rows=plan.tile.rows, block=plan.tile.block), plan.depth)

    def attention(self, shape: AttentionShape) -> AttentionPlan:
        plan = super().attention(shape)
        launch = self.tile(16, 128)  # about the sums that a program holds. More warps would have too few registers
        tile = dataclasses.replace(launch, rows=plan.tile.rows, block=plan.tile.block)
        return AttentionPlan(tile, plan.splits, self.tile(plan.join.rows, plan.join.block))

    def column_sums(self, problem: Problem) -> Tile:
        rows = min(power_of_two(problem.rows), 16)
        return self.tile(rows, self.budget("reduction", problem) // rows)

    def _resident(self, tile: Tile) -> int:
        """How many programs fill the device. Each of them leaves a partial result, so more would only cost."""
        return min(self.programs_per_core * self.cores, tile.programs or self.most_programs)

    def _along_rows(self, work: Work, problem: Problem) -> Tile:
        elements = self.budget(work, problem)
        block = min(max(power_of_two(problem.width), self.narrowest_block), elements)
        return self.tile(self.rows_in_tile(problem, block, elements // block), block)

    def _of_halves(self, work: Work, problem: Problem) -> Tile:
        """The kernel holds both halves and their tables: as much as a norm with options does."""
        padded = dataclasses.replace(problem, width=max(problem.width, 2 * self.narrowest_block), plain=False)
        whole = self._along_rows(work, padded)
        return self.tile(whole.rows, max(whole.block // 2, 1))
