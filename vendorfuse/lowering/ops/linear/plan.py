"""The GEMM's kernel op: the kernel that suits the target or, where that would lose, the BLAS and a pass."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.layout import cdiv, contiguous, in_order, padded, with_dense_rows
from vendorfuse.lowering.ops.linear import gluon, reference
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.runtime import availability
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, TorchCall, launch_tiles
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmShape, Problem
from vendorfuse.torch_compat.sizes import hint, statically_known_true
from vendorfuse.torch_compat.tensors import below_autograd


def gemm(args: GemmArgs, config: GemmConfig, tag: CompileTag) -> list[Tensor]:
    """With its operands laid out as the kernels need them."""
    b, b_up = args.b, args.b_up
    if b_up is not None and not all(statically_known_true(x == y) for x, y in zip(b.stride(), b_up.stride())):
        b, b_up = b.contiguous(), b_up.contiguous()
    dense = {name: contiguous(getattr(args, name)) for name in ("bias", "bias_up", "aux", "aux_up", "a2", "before")}
    args = args._replace(a=with_dense_rows(args.a), b=b, b_up=b_up, **dense)
    order = (1, 0) if args.by_column else (0, 1)
    b2, b2_up = (None if t is None else in_order(t, order) for t in (args.b2, args.b2_up))
    return GEMM(args._replace(b2=b2, b2_up=b2_up), config, tag)


def _allocate(args: GemmArgs, config: GemmConfig) -> list[Tensor]:
    count = 1 if args.aux_up is None else 2
    if config.save_preactivation:
        count += 1 if args.b_up is None else 2
    return [args.a.new_empty((args.a.shape[0], args.margin + args.b.shape[0])) for _ in range(count)]


def gemm_plan(args: GemmArgs, config: GemmConfig, results: Sequence[Tensor], target: Target) -> Plan:
    is_blas = config.blas_if_slower and (config.scale2 != 1 or isinstance(gluon.estimate(target, args, config), str))
    is_gluon = not is_blas and target.gluon and not gluon.why_unfit(target, args) and config.scale2 == 1
    is_gluon = is_gluon and availability.runs_on_own_hardware(target, args.a.device)
    if args.margin and not (is_gluon and gluon.of(target).LEAVES_MARGIN):
        own = args._replace(before=None)
        (y,) = _allocate(own, config)
        copies = _copy(args.before, results[0], 0, target), _copy(y, results[0], args.margin, target)
        return [*gemm_plan(own, config, [y], target), *copies]
    if is_gluon:
        first = [_copy(args.before, results[0], 0, target)] if args.margin else []
        return [*first, gluon.of(target).launch(target, args, padded(results, 3), config)]
    if is_blas:
        return blas_plan(args, config, results, target)
    return [_plain_launch(target, args, padded(results, 3), config)]


def _copy(columns: Tensor, out: Tensor, start: int, target: Target) -> Launch:
    """Inductor would copy all of `out` to update a slice of it."""
    from vendorfuse.kernels.linear.gemm import copy_columns

    rows, width = columns.shape
    tile = target.pointwise(Problem(2**20, min(hint(width), 1024), False, True, loads=out.itemsize))
    tiles = cdiv(rows, tile.rows) * cdiv(width, tile.block)
    return launch_tiles(copy_columns, tiles, tile, columns, out, rows, width, out.shape[1], START=start)


def _plain_launch(target: Target, args: GemmArgs, outputs: list[Any], config: GemmConfig) -> Launch:
    from vendorfuse.kernels.linear.gemm import linear_plain

    a, b = args.a, args.b
    (M, K), N = a.shape, b.shape[0]
    is_gated = args.b_up is not None or args.aux_up is not None
    settings = target.matmul(GemmShape(hint(M), hint(N), hint(K), a.itemsize, is_gated))
    return launch_tiles(
        linear_plain, cdiv(M, settings.tile.rows) * cdiv(N, settings.tile.block), settings.tile,
        *args[:-1], *outputs, M, N, K, a.stride(0), *b.stride(), *((0, 0) if args.b2 is None else args.b2.stride()),
        K2=0 if args.a2 is None else hint(args.a2.shape[1]), SCALE2=config.scale2,
        ACTIVATION=config.activation, BACKWARD=config.backward, DEPTH_BLOCK=settings.depth,
        TF32=config.tf32 and target.has_tf32 and a.dtype == torch.float32, RAGGED=hint(K) % settings.depth != 0,
    )  # fmt: skip


def blas_plan(args: GemmArgs, config: GemmConfig, results: Sequence[Tensor], target: Target) -> Plan:
    """As Inductor would do it: the vendor's GEMMs, and one pass over their products."""
    from vendorfuse.kernels.linear.gemm import linear_epilogue

    first, *others = results
    product, up = others[0] if config.save_preactivation else first, args.aux_up
    plan: list[Launch | TorchCall] = _blas_calls(product, args, config)
    if args.b_up is not None:
        up = others[1] if config.save_preactivation else torch.empty_like(first)
        plan += _blas_calls(up, args._replace(b=args.b_up, bias=args.bias_up, b2=args.b2_up), config)
    if not config.activation and args.aux is None:
        return plan
    tile = target.pointwise(Problem(1, 2**20, False, False, loads=first.itemsize * (1 if up is None else 2)))
    operands = product, up, args.aux, first, others[0] if config.backward and others else None, first.numel()
    constants = {"ACTIVATION": config.activation, "BACKWARD": config.backward}
    return [
        *plan,
        launch_tiles(linear_epilogue, cdiv(first.numel(), tile.rows * tile.block), tile, *operands, **constants),
    ]


def _blas_calls(out: Tensor, args: GemmArgs, config: GemmConfig) -> list[Launch | TorchCall]:
    """The shallow product goes first. The deep one then hides the time that it takes to read the sum so far."""
    if args.a2 is None:
        return [_blas_call(out, args.a, args.b, args.bias)]
    return [_blas_call(out, args.a2, args.b2, args.bias, config.scale2), _blas_call(out, args.a, args.b, out)]


def _blas_call(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None, scale: float = 1.0) -> TorchCall:
    tensors = (a, b) if start is None else (start, a, b)
    multiply: Any = torch.mm if start is None else torch.addmm
    if scale != 1:
        tensors = out if start is None else start, a, b
        multiply = functools.partial(torch.addmm, alpha=scale, beta=int(start is not None))
    casts = any(tensor.dtype != out.dtype for tensor in tensors)

    def function(out: Tensor, *tensors: Tensor) -> None:
        *rest, b = (tensor.to(out.dtype) for tensor in tensors) if casts else tensors
        with below_autograd():  # which refuses `out` beside a parameter
            multiply(*rest, b.t(), out=out)

    return TorchCall(function, (out, *tensors))


GEMM = KernelOp(
    name="linear_gemm", args=GemmArgs, allocate=_allocate, plan=gemm_plan, reference=reference.gemm, replayed=True
)
