"""What a kernel op does, as data: a list of launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.targets.plans import Tile
from vendorfuse.torch_compat.sizes import Size, statically_known_true


class Tiled(NamedTuple):
    """A tensor that a kernel reaches through TMA, a block at a time."""

    tensor: Tensor
    block: tuple[int, ...]
    transposed: bool = False
    in_gluon: bool = True  # else the kernel is plain Triton


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[Size, ...]
    args: tuple[Any, ...]  # the first is a tensor that it reads
    constants: dict[str, Any]
    options: dict[str, Any]  # Triton's own, such as num_warps
    writes: Sequence[Tensor | None] = ()  # those of the args that it writes; needed only with an overhang
    overhang: float = 0  # as a Tile's


@dataclass(frozen=True)
class TorchCall:
    """A function of tensors that writes to one of them."""

    function: Callable[..., Any]
    args: tuple[Tensor, ...]


Plan = Sequence[Launch | TorchCall]


def launch(
    kernel: Any, grid: tuple[Size, ...], tile: Tile, *args: Any, writes: Sequence[Tensor | None] = (), **constants: Any
) -> Launch:
    options = dict(tile.options) | ({} if tile.warps is None else {"num_warps": tile.warps})
    constants |= {"ROWS": tile.rows, "BLOCK": tile.block}
    return Launch(kernel, grid, args, constants, options, writes, tile.overhang)


def launch_tiles(kernel: Any, tiles: Size, tile: Tile, *args: Any, **constants: Any) -> Launch:
    """With a program for each tile or, if the target has fewer, with programs that loop over them."""
    is_persistent = tile.programs is not None and not statically_known_true(tiles <= tile.programs)
    programs = torch.sym_min(tiles, tile.programs) if is_persistent else tiles
    return launch(kernel, (programs,), tile, *args, PERSISTENT=is_persistent, **constants)
