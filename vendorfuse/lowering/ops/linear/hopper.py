"""Launch the Gluon GEMM of sm90."""

from typing import Any

from torch import Tensor

from vendorfuse.lowering.layout import cdiv, is_aligned, present
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.runtime.plan import Launch, Tiled
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.nvidia import SWEPT_CORES, Nvidia
from vendorfuse.torch_compat.sizes import hint

SIDE, HALF = 128, 64  # as in the kernel
BUFFER_BYTES = SIDE * HALF * 2
LEAVES_MARGIN = True


def why_unfit(args: GemmArgs) -> str | None:
    if args.by_column and args.b_up is not None:
        return "the gated Gluon GEMM needs weights of [out, in]"
    weights = (w.t() if args.by_column else w for w in present([args.b, args.b_up, args.b2, args.b2_up]))
    matrices = *weights, *present([args.a, args.a2, args.aux, args.aux_up])
    if hint(args.b.shape[0]) % 8 or not all(map(_is_addressable, matrices)):
        return "TMA cannot address it: every row of its matrices must start at a multiple of 16 bytes"
    return None


def _is_addressable(matrix: Tensor) -> bool:
    pitch, step = map(hint, matrix.stride())
    return is_aligned(matrix) and step == 1 and pitch % 8 == 0 and hint(matrix.shape[1]) <= pitch < 2**39


def blas_us(elements: int, K: int) -> float:
    """For a product of this many elements, on an H200 in bf16."""
    return 2 + elements * K / 395e6


def pass_us(elements: int) -> float:
    """To read or write them once."""
    return elements / 2.1e6


def speed_up(target: Target, args: GemmArgs, config: GemmConfig) -> float:
    """In microseconds, fitted to 400 shapes in bf16 on an H200. Ours loses where its last wave of tiles is short."""
    (M, K), N = map(hint, args.a.shape), hint(args.b.shape[0])
    weights = 1 if args.b_up is None else 2
    waves = cdiv(_tiles(args, SIDE), target.cores)
    extras = config.save_preactivation + (config.activation == "gelu")
    min_k = (576 + 192 * extras) / weights  # a shorter product does not hide the epilogue
    padding = 0.7 * (-M % SIDE) / SIDE  # TMA is slow to fill in zeros
    K2 = 0 if args.a2 is None else hint(args.a2.shape[1])
    ours = 4 + (2.5 + 2 * extras) / weights + (waves + padding) * max(K + cdiv(K2, HALF) * HALF, min_k) * 5.5e-3
    ours += weights * N * K / 28e6  # the ring does not quite hide the weights' first trip from memory
    blas, one_pass = weights * blas_us(M * N, K) * SWEPT_CORES / target.cores, pass_us(M * N)
    if K2:  # the BLAS writes that product, and reads it again
        blas += weights * (blas_us(M * N, K2) + 1.5 * one_pass)
    if args.aux_up is not None:  # fitted to 30 shapes on an H100. Its epilogue is only partly hidden
        # It pays from about 2000 rows of Llama-3.2-1B's MLP, and a whole model has shown no gain from it.
        return (blas + 2 + 5 * one_pass) / (ours + 1.5 + 3.6 * waves)
    if config.activation:
        return (blas + 2 + (1 + weights) * one_pass) / ours
    if args.aux is None:
        return blas / ours
    return (blas + 1.75 * one_pass) / (1.05 * ours)  # the next norm reads and writes one tensor less, partly in L2


def launch(target: Target, args: GemmArgs, outputs: list[Any], config: GemmConfig) -> Launch:
    from vendorfuse.kernels.gluon.hopper import linear_hopper

    a, b, b_up, bias, bias_up, aux, aux_up, a2, b2, b2_up, _ = args
    (M, K), N = a.shape, b.shape[0]
    block = SIDE if b_up is None else HALF

    def tiled(matrix: Tensor | None, height: int = SIDE) -> Tiled | None:
        return None if matrix is None else Tiled(matrix, (height, HALF))

    def weight(matrix: Tensor | None) -> Tiled | None:
        if matrix is not None and args.by_column:
            return Tiled(matrix, (HALF, SIDE), transposed=True)
        return tiled(matrix, block)

    arguments = (
        tiled(a), weight(b), weight(b_up), bias, bias_up, tiled(aux), tiled(aux_up), tiled(a2), weight(b2),
        weight(b2_up), *map(tiled, outputs),
    )  # fmt: skip
    buffers = 2 if aux is None else 4
    sharers = 2 if config.block_m_256 or _tall_tiles_pay(target, args) else 1
    constants = {
        "ACTIVATION": config.activation, "BACKWARD": config.backward, "BY_COLUMN": args.by_column,
        "MARGIN": args.margin,
        "K2": 0 if a2 is None else hint(a2.shape[1]), "BLOCK": block, "SHARERS": sharers, "BUFFERS": buffers,
        "STAGES": (target.shared_bytes // BUFFER_BYTES - buffers) // (sharers + 1),  # all that is left
    }  # fmt: skip
    programs = min(_tiles(args, sharers * SIDE), target.cores)
    options = {"num_warps": 4, "maxnreg": 168}  # an SM's registers over twelve warps, before the roles share them out
    return Launch(linear_hopper, (programs,), (*arguments, M, N, K), constants, options)


def _tall_tiles_pay(target: Target, args: GemmArgs) -> bool:
    """Taking turns hides the epilogue, but loses a tenth in an H100's long launch: docs/gemm.md has the figures."""
    if not (isinstance(target, Nvidia) and target.tall_tiles):
        return False
    single, shared = (cdiv(_tiles(args, height), target.cores) for height in (SIDE, 2 * SIDE))
    return single * hint(args.a.shape[1]) ** 2 > 4e8 and 2 * shared <= 1.05 * single


def _tiles(args: GemmArgs, height: int) -> int:
    block = SIDE if args.b_up is None else HALF
    return cdiv(hint(args.a.shape[0]), height) * cdiv(hint(args.b.shape[0]), block)
