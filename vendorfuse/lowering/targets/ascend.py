"""Huawei Ascend A2 and A3, through triton-ascend. Nothing here is tuned."""

import dataclasses

import torch

from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.budgeted import Budgeted, Work
from vendorfuse.lowering.targets.plans import Problem, Tile


class Ascend(Budgeted):
    widest_row = 4096
    most_programs = 65535  # in the whole grid, says triton-ascend's guide
    narrowest_block = 16  # the unified buffer pads the last axis to 32 bytes
    byte_run = 32  # a run of 512 overflows it
    norms_strided_rows = False  # with its options, a tile that holds a quantisation group would overflow
    divides_unsigned = False

    def owns(self, device: torch.device) -> bool:
        return device.type == "npu"

    def fitted_to(self, device: torch.device) -> Target:
        try:
            from vendorfuse.kernels.compat import device_properties

            return dataclasses.replace(self, cores=device_properties(device.index)["num_vectorcore"])
        except (ImportError, RuntimeError):  # without Huawei's Triton no kernel will run
            return self

    def budget(self, work: Work, problem: Problem) -> int:
        """What Huawei's compiler fits into a core's 192 KiB unified buffer, on a 910B3 with triton-ascend 3.2."""
        if problem.strided:  # each element takes 32 bytes
            return 256
        if work == "pointwise":
            return 4096
        if work == "reduction":
            return 1024
        return (4096 if problem.plain else 2048) // (2 if work == "backward" else 1)

    def rows_in_tile(self, problem: Problem, block: int, most: int) -> int:
        """Quantising reshapes the tile, which overflows the buffer if it has several rows."""
        return 1 if problem.quantises else super().rows_in_tile(problem, block, most)

    def tile(self, rows: int, block: int) -> Tile:
        """A program for each vector core, which loops over its tiles. There are no warps."""
        return Tile(rows, block, warps=None, programs=self.cores)


TARGETS = (Ascend("ascend", device_type="npu", cores=40, shared_bytes=192 * 1024),)  # a 910B3's vector cores
