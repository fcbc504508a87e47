"""The GEMM's kernel op: the kernel that suits the target or, where that would lose, the BLAS and a pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.layout import cdiv, padded
from vendorfuse.lowering.ops.linear import gluon, reference
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.runtime import availability
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Launch, Plan, TorchCall, launch_tiles
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmShape, Problem
from vendorfuse.torch_compat.sizes import hint
from vendorfuse.torch_compat.tensors import below_autograd


def _allocate(args: GemmArgs, config: GemmConfig) -> list[Tensor]:
    count = 1 if args.aux_up is None else 2
    if config.save_preactivation:
        count += 1 if args.b_up is None else 2
    return [args.a.new_empty((args.a.shape[0], args.b.shape[0])) for _ in range(count)]


def gemm_plan(args: GemmArgs, config: GemmConfig, results: Sequence[Tensor], target: Target) -> Plan:
    if config.blas_if_slower and isinstance(gluon.estimate(target, args, config), str):
        return blas_plan(args, config, results, target)
    if availability.runs_on_own_hardware(target, args.a.device) and target.gluon and not gluon.why_unfit(target, args):
        return [gluon.of(target).launch(target, args, padded(results, 3), config)]
    return [_plain_launch(target, args, padded(results, 3), config)]


def _plain_launch(target: Target, args: GemmArgs, outputs: list[Any], config: GemmConfig) -> Launch:
    from vendorfuse.kernels.linear.gemm import linear_plain

    a, b = args.a, args.b
    (M, K), N = a.shape, b.shape[0]
    is_gated = args.b_up is not None or args.aux_up is not None
    settings = target.matmul(GemmShape(hint(M), hint(N), hint(K), a.itemsize, is_gated))
    return launch_tiles(
        linear_plain, cdiv(M, settings.tile.rows) * cdiv(N, settings.tile.block), settings.tile,
        *args, *outputs, M, N, K, a.stride(0), *b.stride(),
        ACTIVATION=config.activation, BACKWARD=config.backward, DEPTH_BLOCK=settings.depth,
        TF32=config.tf32 and target.has_tf32 and a.dtype == torch.float32, RAGGED=hint(K) % settings.depth != 0,
    )  # fmt: skip


def blas_plan(args: GemmArgs, config: GemmConfig, results: Sequence[Tensor], target: Target) -> Plan:
    """As Inductor would do it: the vendor's GEMMs, and one pass over their products."""
    from vendorfuse.kernels.linear.gemm import linear_epilogue

    first, *others = results
    product, up = others[0] if config.save_preactivation else first, args.aux_up
    plan: list[Launch | TorchCall] = [_blas_call(product, args.a, args.b, args.bias)]
    if args.b_up is not None:
        up = others[1] if config.save_preactivation else torch.empty_like(first)
        plan.append(_blas_call(up, args.a, args.b_up, args.bias_up))
    if not config.activation and args.aux is None:
        return plan
    tile = target.pointwise(Problem(1, 2**20, False, False, loads=first.itemsize * (1 if up is None else 2)))
    operands = product, up, args.aux, first, others[0] if config.backward and others else None, first.numel()
    constants = {"ACTIVATION": config.activation, "BACKWARD": config.backward}
    return [
        *plan,
        launch_tiles(linear_epilogue, cdiv(first.numel(), tile.rows * tile.block), tile, *operands, **constants),
    ]


def _blas_call(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> TorchCall:
    tensors = (a, b) if bias is None else (bias, a, b)
    multiply: Any = torch.mm if bias is None else torch.addmm
    casts = any(tensor.dtype != out.dtype for tensor in tensors)

    def function(out: Tensor, *tensors: Tensor) -> None:
        *rest, b = (tensor.to(out.dtype) for tensor in tensors) if casts else tensors
        with below_autograd():  # which refuses `out` beside a parameter
            multiply(*rest, b.t(), out=out)

    return TorchCall(function, (out, *tensors))


GEMM = KernelOp(
    name="linear_gemm", args=GemmArgs, allocate=_allocate, plan=gemm_plan, reference=reference.gemm, replayed=True
)
