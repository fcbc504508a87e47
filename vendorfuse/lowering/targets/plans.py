"""The size of a problem, the launch settings that a target answers with, and the arithmetic between them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from vendorfuse.lowering.layout import Rows
from vendorfuse.torch_compat.sizes import Size, hint, is_static


@dataclass(frozen=True)
class Problem:
    """Where a size is not fixed it is only a hint, and the settings must be right for any other."""

    rows: int
    width: int
    fixed_rows: bool
    fixed_width: bool
    loads: int  # bytes read for each element
    plain: bool = True  # else the kernel's options hold more in registers
    strided: bool = False  # neighbours in a row may lie apart in memory
    quantises: bool = False
    gated: bool = False
    groups: int = 1  # the rows fall into this many sets of equal size, and no tile spans two
    pieces: tuple[int, ...] = ()  # a row's parts, by width, if the kernel reduces in them as it goes

    @classmethod
    def of(cls, rows: Rows, *read: torch.Tensor | None) -> "Problem":
        return cls.sized(rows.count, rows.width, *read, strided=rows.is_strided)

    @classmethod
    def sized(cls, rows: Size, width: Size, *read: torch.Tensor | None, **traits: Any) -> "Problem":
        loads = sum(tensor.element_size() for tensor in read if tensor is not None)
        return cls(hint(rows), hint(width), is_static(rows), is_static(width), loads, **traits)

    def is_at_most(self, elements: int) -> bool:
        return self.fixed_rows and self.fixed_width and self.rows * self.width <= elements


@dataclass(frozen=True)
class Tile:
    rows: int
    block: int
    warps: int | None  # None on a device without them
    evict: str = ""  # cache policy of the loads or, where rows are read twice, of the stores
    programs: int | None = None  # if set, at most this many programs, which loop over the tiles
    options: tuple[tuple[str, Any], ...] = ()  # for the vendor's compiler; one that it does not know is left out
    overhang: float = 0  # if set, masked-off lanes pass an axis's end by this share of it, and need memory there

    @property
    def spreads(self) -> bool:
        """Whether each row loads the weights for itself, which only threads in warps gain from."""
        return self.warps is not None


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


@dataclass(frozen=True)
class GemmShape:
    """Of a rows x depth matrix and a depth x width one, at the sizes of one call."""

    rows: int
    width: int
    depth: int
    itemsize: int
    gated: bool = False  # a program holds two such products
    passes: int = 0  # over the rows, for the statistics of a norm in front
    by_column: bool = False  # the weights lie in memory as [in, out]
    linears: int = 1  # that share the width
    bits: int = 0  # of each weight, if they are quantized. `itemsize` is then the input's


@dataclass(frozen=True)
class GemmPlan:
    tile: Tile  # of the result
    depth: int  # of one step
    splits: int = 1  # of a step among the warps
    parts: int = 1  # programs that share the depth of one tile. A second launch joins them
    prefetch: int = 0  # of the depth, which a dependent launch brings to L2 before it waits
    norm_apart: bool = False  # the norm in front has a launch of its own


@dataclass(frozen=True)
class AttentionShape:
    """At the sizes of one call."""

    tokens: int  # new ones, in all sequences
    heads: int  # of the cache, in all sequences
    rows: int  # the queries that read one of them
    slots: int  # the cache's capacity. How many are live is known only on the device
    width: int
    itemsize: int

    @property
    def is_short(self) -> bool:
        """Settings follow the capacity no further, or a growing cache would need many builds."""
        return self.slots <= 256

    def slots_in(self, step_bytes: int) -> int:
        """Of keys and values. A product needs 16."""
        return max(step_bytes // (2 * power_of_two(self.width) * self.itemsize), 16)

    def splits_for(self, programs: int, rows: int) -> int:
        """The most that give no more programs, of this many rows each."""
        return max(min(programs // (self.heads * -(-self.rows // rows)), 64), 1)


@dataclass(frozen=True)
class AttentionPlan:
    tile: Tile  # queries by slots
    splits: int  # programs that share the slots of one head
    join: Tile  # splits by columns, in the second launch
    prefetch: int = 0  # slots that a dependent launch asks for before it waits


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def warps_for(elements: int, warp_size: int, per_thread: int, most: int) -> int:
    return max(1, min(most, elements // (warp_size * per_thread)))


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
    """Latency decides here, so a tile takes all the splits in one step if it can."""
    tile = reduction_tile(dataclasses.replace(problem, width=splits), True, 2048, 8, 8)
    return dataclasses.replace(tile, warps=min(max(tile.rows * tile.block // 128, 1), 8))
