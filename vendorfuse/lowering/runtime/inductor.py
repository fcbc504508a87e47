"""Launching Triton kernels from ops, in a way that Inductor can take over. Needs Triton."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vendorfuse.kernels.compat import INTERPRETED, interpreted_launch, launch_options
from vendorfuse.lowering import faults, launches, targets, unhosting
from vendorfuse.lowering.fused_op import target_name
from vendorfuse.lowering.slack import slack_behind
from vendorfuse.lowering.targets.plans import Tile
from vendorfuse.torch_compat import Size, cache_kernels_with_backwards, is_traced, known, plain_alias, triton_op


def kernel_op(
    name: str, fallback: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """Register a function that allocates tensors and calls `launch`. `faults.guarded` says what a fallback is.

    Inductor traces into it, then allocates and launches by itself. It cannot launch an interpreted
    kernel, so under the interpreter the op stays opaque.
    """

    def register(fn: Callable[..., Any]) -> Any:
        def opaque(name: str, body: Callable[..., Any]) -> Any:
            schema = torch.library.infer_schema(fn, mutates_args=mutates)
            op = torch.library.custom_op(f"vendorfuse::{name}", body, mutates_args=mutates, schema=schema)
            op.register_fake(fn)
            return op

        @functools.cache
        def fallback_op() -> Any:
            opaque(f"{name}_fallback", fallback)
            return getattr(torch.ops.vendorfuse, f"{name}_fallback").default

        @functools.wraps(fn)
        def hosted(*args: Any) -> Any:
            return unhosting.traced(fn, fallback_op, args) if is_traced(args[0]) or args[0].is_meta else run(*args)

        run = faults.guarded(name, fn, fallback)
        if INTERPRETED:
            return opaque(name, run)
        return triton_op(f"vendorfuse::{name}", hosted, mutates)

    return register


def target_for(build: str, tensor: torch.Tensor) -> targets.Target:
    return targets.choose(target_name(build), tensor.device)


def launch_tiles(kernel: Any, tiles: Size, tile: Tile, *args: Any, **constants: Any) -> None:
    """With a program for each tile or, if the target has fewer, with programs that loop over them."""
    loops = tile.programs is not None and not known(tiles <= tile.programs)
    launch(kernel, (torch.sym_min(tiles, tile.programs) if loops else tiles,), tile, *args, LOOPS=loops, **constants)


def launch(
    kernel: Any, grid: tuple[Size, ...], tile: Tile, first: torch.Tensor, *args: Any,
    writes: Sequence[torch.Tensor | None] = (), **constants: Any,
) -> None:  # fmt: skip
    """The kernel reads `first`. If the tile may have an overhang, `writes` must name the arguments that it writes."""
    constants |= {"ROWS": tile.rows, "BLOCK": tile.block}
    options = options_of(tile)
    if launches.is_recording():
        launches.record(kernel, grid, options, (first, *args), constants)
    elif INTERPRETED:
        if not is_traced(first):
            with interpreted_launch(), slack_behind((first, *args), writes, tile.overhang) as padded:
                kernel[grid](*map(plain_alias, padded), **constants)
    elif is_traced(first):
        cache_kernels_with_backwards()
        torch.library.wrap_triton(kernel)[grid](first, *args, **accepted(options), **constants)
    else:
        on_device = torch.get_device_module(first.device).device(first.device)  # Triton uses the current one
        with on_device, slack_behind((first, *args), writes, tile.overhang) as padded:
            kernel[grid](*padded, **accepted(options), **constants)


def options_of(tile: Tile) -> dict[str, Any]:
    return dict(tile.options) | ({} if tile.warps is None else {"num_warps": tile.warps})


def accepted(options: dict[str, Any]) -> dict[str, Any]:
    """Triton raises on a launch option that its backend lacks, as another vendor's or an older one does."""
    return {name: value for name, value in options.items() if name == "num_warps" or name in launch_options()}
