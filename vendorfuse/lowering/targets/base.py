"""A target turns a problem's size into launch settings. This one is `generic`: modest and portable."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from vendorfuse.lowering.layout import Rows
from vendorfuse.torch_compat import Size, hint, is_static


@dataclass(frozen=True)
class Problem:
    """Where a size is not fixed it is only a hint, and the settings must be right for any other."""

    rows: int
    width: int
    fixed_rows: bool
    fixed_width: bool
    loads: int  # bytes read for each element
    plain: bool = True  # else the kernel's options hold more in registers

    @classmethod
    def of(cls, rows: Rows, *read: torch.Tensor | None) -> "Problem":
        return cls.sized(rows.count, rows.width, *read)

    @classmethod
    def sized(cls, rows: Size, width: Size, *read: torch.Tensor | None, plain: bool = True) -> "Problem":
        loads = sum(tensor.element_size() for tensor in read if tensor is not None)
        return cls(hint(rows), hint(width), is_static(rows), is_static(width), loads, plain)

    def is_at_most(self, elements: int) -> bool:
        return self.fixed_rows and self.fixed_width and self.rows * self.width <= elements


@dataclass(frozen=True)
class Tile:
    rows: int
    block: int
    warps: int
    evict: str = ""  # cache policy of the loads
    programs: int | None = None  # if set, at most this many programs, which loop over the tiles


@dataclass(frozen=True)
class BackwardPlan:
    tile: Tile
    programs: int  # at most this many share out the rows
    stages: int = 1
    dots: Tile | None = None  # a first pass over the rows, if a tile may not hold them whole
    dw: Tile | None = None  # if programs of their own sum the weight's gradient, in the same launch


@dataclass(frozen=True)
class ReductionPlan:
    tile: Tile
    unroll: int  # tiles that a program loads in one step along its rows
    splits: int  # programs that share a row
    finish: Tile  # of the second launch, which joins the splits if there are several


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def reduction_tile(problem: Problem, by_columns: bool, elements: int, run: int, warps: int) -> Tile:
    """At most `elements`, with `run` of them along the axis that is inner in memory if both axes are long."""
    inner, outer = map(power_of_two, (problem.rows, problem.width) if by_columns else (problem.width, problem.rows))
    outer = min(outer, elements // min(inner, run))
    inner = min(inner, elements // outer)
    return Tile(inner, outer, warps) if by_columns else Tile(outer, inner, warps)


def reduction_plan(problem: Problem, tile: Tile, unroll: int, programs: int) -> ReductionPlan:
    """Splits long rows until there are about that many programs."""
    steps = -(-problem.width // (tile.block * unroll))
    splits = max(min(programs // -(-problem.rows // tile.rows), steps), 1) if steps > 4 else 1
    return ReductionPlan(tile, unroll, splits, finish_tile(problem, splits))


def finish_tile(problem: Problem, splits: int) -> Tile:
    """Untuned. Latency decides here, so a tile takes all the splits in one step if it can."""
    return reduction_tile(dataclasses.replace(problem, width=splits), True, 4096, 8, 8)


class TritonTarget(NamedTuple):
    backend: str  # "cuda" or "hip"
    arch: int | str
    warp_size: int


@dataclass(frozen=True)
class Target:
    name: str
    device_type: str | None = "cuda"  # None if there are no kernels
    cores: int = 64
    shared_bytes: int = 64 * 1024
    offline: TritonTarget | None = None  # if upstream Triton compiles for it without the device
    converts_to: tuple[str, ...] = ()  # the fp8 types that it has an instruction for
    widest_row: ClassVar[int] = 4096  # that a program keeps in registers

    def fitted_to(self, device: torch.device) -> "Target":
        if device.type != "cuda" or not torch.cuda.is_available():
            return self
        found = torch.cuda.get_device_properties(device)
        shared_bytes = min(self.shared_bytes, getattr(found, "shared_memory_per_block_optin", self.shared_bytes))
        return dataclasses.replace(self, cores=found.multi_processor_count, shared_bytes=shared_bytes)

    def holds_whole(self, problem: Problem) -> bool:
        """Whether a program keeps whole rows in registers, at every size that the problem may take."""
        return problem.fixed_width and problem.width <= self.widest_row

    def reduction(self, problem: Problem, by_columns: bool) -> ReductionPlan:
        """One number from each row. `by_columns` says that neighbours in memory belong to different rows."""
        tile = reduction_tile(problem, by_columns, 2048, 64 if by_columns else 2048, 4)
        return reduction_plan(problem, tile, 1, 4 * self.cores)

    def reduction_backward(self, problem: Problem, by_columns: bool) -> Tile:
        return reduction_tile(problem, by_columns, 2048, 128 if by_columns else 2048, 4)

    def pointwise(self, problem: Problem) -> Tile:
        block = min(power_of_two(problem.width), 1024)
        return Tile(1024 // block, block, 4)

    def norm_forward(self, problem: Problem) -> Tile:
        block = min(power_of_two(problem.width), self.widest_row)
        return Tile(max(1024 // block, 1), block, 4 if block <= 2048 else 8)

    def norm_backward(self, problem: Problem) -> BackwardPlan:
        tile = self.norm_forward(problem)
        return BackwardPlan(tile, 2 * self.cores, dots=None if self.holds_whole(problem) else tile)

    def rope_forward(self, problem: Problem) -> Tile:
        """For heads of this width. A tile holds them whole, as its block is for one half of each."""
        block = power_of_two(problem.width)
        return Tile(max(1024 // block, 1), block // 2, 4)

    def rope_backward(self, problem: Problem) -> BackwardPlan:
        return BackwardPlan(self.rope_forward(problem), 4 * self.cores)

    def column_sums(self, problem: Problem) -> Tile:
        rows = min(power_of_two(problem.rows), 64)
        return Tile(rows, 2048 // rows, 4)
