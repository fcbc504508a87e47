"""Launch the Gluon GEMM of sm90. Needs Triton."""

from typing import Any

from torch import Tensor

from vendorfuse.lowering.direct import Call
from vendorfuse.lowering.launches import Tiled
from vendorfuse.lowering.layout import cdiv, is_aligned
from vendorfuse.lowering.linear.variant import Epilogue, Operands
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.nvidia import Nvidia
from vendorfuse.torch_compat import hint

SIDE, HALF = 128, 64  # as in the kernel
BUFFER_BYTES = SIDE * HALF * 2


def why_unfit(operands: Operands) -> str | None:
    a, b, b_up, _, _, *given = operands
    if operands.by_column and b_up is not None:
        return "the gated Gluon GEMM needs weights of [out, in]"
    matrices = [a, b.t() if operands.by_column else b, b_up, *given]
    if hint(b.shape[0]) % 8 or not all(_is_addressable(matrix) for matrix in matrices if matrix is not None):
        return "TMA cannot address it: every row of its matrices must start at a multiple of 16 bytes"
    return None


def _is_addressable(matrix: Tensor) -> bool:
    pitch, step = map(hint, matrix.stride())
    return is_aligned(matrix) and step == 1 and pitch % 8 == 0 and hint(matrix.shape[1]) <= pitch < 2**39


def speed_up(target: Target, operands: Operands, epilogue: Epilogue) -> float:
    """In microseconds, fitted to 400 shapes in bf16 on an H200. Ours loses where its last wave of tiles is short."""
    (rows, depth), width = map(hint, operands.a.shape), hint(operands.b.shape[0])
    weights = 1 if operands.b_up is None else 2
    waves = cdiv(_tiles(operands, SIDE), target.cores)
    extras = epilogue.keeps + (epilogue.activation == "gelu")
    least_depth = (576 + 192 * extras) / weights  # a shorter product does not hide the epilogue
    padding = 0.7 * (-rows % SIDE) / SIDE  # TMA is slow to fill in zeros
    ours = 4 + (2.5 + 2 * extras) / weights + (waves + padding) * max(depth, least_depth) * 5.5e-3
    ours += weights * width * depth / 28e6  # the ring does not quite hide the weights' first trip from memory
    blas, one_pass = weights * (2 + rows * width * depth / 395e6), rows * width / 2.1e6
    if operands.given_up is not None:  # fitted to 30 shapes on an H100. Its epilogue is only partly hidden
        return (blas + 2 + 5 * one_pass) / (ours + 1.5 + 3.6 * waves)
    if epilogue.activation:
        return (blas + 2 + (1 + weights) * one_pass) / ours
    return (blas + 1.75 * one_pass) / (1.05 * ours)  # the next norm reads and writes one tensor less, partly in L2


def call(target: Target, operands: Operands, outputs: list[Any], epilogue: Epilogue) -> Call:
    from vendorfuse.kernels.gluon.hopper import linear_hopper

    a, b, b_up, bias, bias_up, given, given_up = operands
    (rows, depth), width = a.shape, b.shape[0]
    block = SIDE if b_up is None else HALF

    def tiled(matrix: Tensor | None, height: int = SIDE) -> Tiled | None:
        return None if matrix is None else Tiled(matrix, (height, HALF))

    b_tiles = Tiled(b, (HALF, SIDE), transposed=True) if operands.by_column else tiled(b, block)
    arguments = (tiled(a), b_tiles, tiled(b_up, HALF), bias, bias_up, *map(tiled, (given, given_up, *outputs)))
    buffers = 2 if given is None else 4
    sharers = 2 if epilogue.tall or _tall_tiles_pay(target, operands) else 1
    constants = {
        "ACTIVATION": epilogue.activation, "BACKWARD": epilogue.backward, "BY_COLUMN": operands.by_column,
        "BLOCK": block, "SHARERS": sharers, "BUFFERS": buffers,
        "STAGES": (target.shared_bytes // BUFFER_BYTES - buffers) // (sharers + 1),  # all that is left
    }  # fmt: skip
    programs = min(_tiles(operands, sharers * SIDE), target.cores)
    options = {"num_warps": 4, "maxnreg": 168}  # an SM's registers over twelve warps, before the roles share them out
    return Call(linear_hopper, programs, options, (*arguments, rows, width, depth), constants)


def _tall_tiles_pay(target: Target, operands: Operands) -> bool:
    """Taking turns hides the epilogue, but loses a tenth in an H100's long launch: docs/gemm.md has the figures."""
    if not (isinstance(target, Nvidia) and target.tall_tiles):
        return False
    single, shared = (cdiv(_tiles(operands, height), target.cores) for height in (SIDE, 2 * SIDE))
    return single * hint(operands.a.shape[1]) ** 2 > 4e8 and 2 * shared <= 1.05 * single


def _tiles(operands: Operands, height: int) -> int:
    block = SIDE if operands.b_up is None else HALF
    return cdiv(hint(operands.a.shape[0]), height) * cdiv(hint(operands.b.shape[0]), block)
