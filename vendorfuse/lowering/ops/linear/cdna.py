"""Launch the Gluon GEMM of gfx942 and gfx950."""

from typing import Any

from vendorfuse.lowering.layout import cdiv, is_aligned
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.runtime.plan import Launch
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint

SIDE, HALF, VECTOR = 128, 64, 8  # as in the kernel
MAX_PITCH = 2**31 // (2 * SIDE) - VECTOR  # a buffer instruction reaches 2 GiB from a tile's corner
OPERANDS = GemmArgs._fields.index("a2")  # the kernel takes those before it
LEAVES_MARGIN = False
GENERATIONS = {"gfx942": 3, "gfx950": 4}


def why_unfit(args: GemmArgs) -> str | None:
    a, b, b_up, bias, bias_up, *aux = args[:OPERANDS]
    if args.a2 is not None:
        return "AMD's Gluon GEMM takes no low-rank term"
    weights = [w.t() if args.by_column else w for w in (b, b_up) if w is not None]
    matrices = [matrix for matrix in (a, *weights, *aux) if matrix is not None]
    N, K = map(hint, b.shape)
    pitches, steps = zip(*(map(hint, matrix.stride()) for matrix in matrices))
    if (
        any(size % VECTOR for size in (N, K, *pitches))
        or any(step != 1 for step in steps)
        or not all(is_aligned(tensor) for tensor in (*matrices, bias, bias_up) if tensor is not None)
    ):
        return "128-bit loads cannot read it: every row of its operands must start and end at a multiple of 16 bytes"
    if max(N, *pitches) > MAX_PITCH:
        return f"32-bit buffer offsets cannot span it: its rows must be at most {MAX_PITCH} elements apart"
    return None


def launch(target: Target, args: GemmArgs, outputs: list[Any], config: GemmConfig) -> Launch:
    from vendorfuse.kernels.gluon.cdna import linear_cdna

    a, b = args.a, args.b
    (M, K), N = a.shape, b.shape[0]
    vectors = [size // VECTOR for size in (N, K, a.stride(0), b.stride(1 if args.by_column else 0))]
    constants = {
        "ACTIVATION": config.activation, "BACKWARD": config.backward, "BY_COLUMN": args.by_column,
        "CDNA": GENERATIONS[target.name],
    }  # fmt: skip
    programs = cdiv(M, SIDE) * cdiv(N, SIDE if args.b_up is None else HALF)
    options = {"num_warps": 4, "waves_per_eu": 2}  # a CU's LDS holds two programs, so its registers must too
    return Launch(linear_cdna, (programs,), (*args[:OPERANDS], *outputs, M, *vectors), constants, options)
