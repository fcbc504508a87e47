"""Launch the Gluon GEMM of gfx942 and gfx950. Needs Triton."""

from typing import Any

from vendorfuse.lowering.direct import Call
from vendorfuse.lowering.layout import cdiv, is_aligned
from vendorfuse.lowering.linear.variant import Epilogue, Operands
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat import hint

SIDE, HALF, VECTOR = 128, 64, 8  # as in the kernel
WIDEST_PITCH = 2**31 // (2 * SIDE) - VECTOR  # a buffer instruction reaches 2 GiB from a tile's corner
GENERATIONS = {"gfx942": 3, "gfx950": 4}


def why_unfit(operands: Operands) -> str | None:
    a, b, b_up, bias, bias_up, *given = operands
    weights = [w.t() if operands.by_column else w for w in (b, b_up) if w is not None]
    matrices = [matrix for matrix in (a, *weights, *given) if matrix is not None]
    width, depth = map(hint, b.shape)
    pitches, steps = zip(*(map(hint, matrix.stride()) for matrix in matrices))
    if (
        any(size % VECTOR for size in (width, depth, *pitches))
        or any(step != 1 for step in steps)
        or not all(is_aligned(tensor) for tensor in (*matrices, bias, bias_up) if tensor is not None)
    ):
        return "128-bit loads cannot read it: every row of its operands must start and end at a multiple of 16 bytes"
    if max(width, *pitches) > WIDEST_PITCH:
        return f"32-bit buffer offsets cannot span it: its rows must be at most {WIDEST_PITCH} elements apart"
    return None


def call(target: Target, operands: Operands, outputs: list[Any], epilogue: Epilogue) -> Call:
    from vendorfuse.kernels.gluon.cdna import linear_cdna

    a, b = operands.a, operands.b
    (rows, depth), width = a.shape, b.shape[0]
    vectors = [size // VECTOR for size in (width, depth, a.stride(0), b.stride(1 if operands.by_column else 0))]
    constants = {
        "ACTIVATION": epilogue.activation, "BACKWARD": epilogue.backward, "BY_COLUMN": operands.by_column,
        "CDNA": GENERATIONS[target.name],
    }  # fmt: skip
    programs = cdiv(rows, SIDE) * cdiv(width, SIDE if operands.b_up is None else HALF)
    options = {"num_warps": 4, "waves_per_eu": 2}  # a CU's LDS holds two programs, so its registers must too
    return Call(linear_cdna, programs, options, (*operands, *outputs, rows, *vectors), constants)
