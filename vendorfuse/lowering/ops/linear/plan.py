"""Allocate a GEMM's results and launch the kernel that suits the target. Needs Triton."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED
from vendorfuse.kernels.linear import linear_epilogue, linear_plain
from vendorfuse.lowering import gradients, launches, targets
from vendorfuse.lowering.direct import Call, Steps, TorchCall, direct_op
from vendorfuse.lowering.hosting import target_for
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.linear import definition, gluon
from vendorfuse.lowering.linear.variant import Epilogue, Operands
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Problem, Product
from vendorfuse.torch_compat import below_autograd, hint


def _parsed(args: tuple[Any, ...]) -> tuple[Operands, Epilogue]:
    return Operands(*args[:-2]), Epilogue.decode(args[-2])


def _allocate(*args: Any) -> list[Tensor]:
    (a, b, b_up, *_, given_up), epilogue = _parsed(args)
    count = 1 + (given_up is not None) + epilogue.keeps * (1 + (b_up is not None))
    return [a.new_empty((a.shape[0], b.shape[0])) for _ in range(count)]


def _plan(results: list[Tensor], *args: Any) -> Steps:
    return steps(target_for(args[-1], args[0]), *_parsed(args), results)


def is_at_home(target: Target, device: torch.device) -> bool:
    """Whether the launch may use what only the target's own hardware has."""
    return launches.is_recording() or (not INTERPRETED and targets.detect(device).name in (target.name, target.family))


def steps(target: Target, operands: Operands, epilogue: Epilogue, results: Sequence[Tensor]) -> Steps:
    if epilogue.by_size and isinstance(gluon.expected(target, operands, epilogue), str):
        return by_blas(target, operands, epilogue, results)
    outputs = [*results, None, None][:3]
    if is_at_home(target, operands.a.device) and target.gluon and not gluon.why_unfit(target, operands):
        return [gluon.call(target, operands, outputs, epilogue)]
    return [_plain(target, operands, outputs, epilogue)]


def _plain(target: Target, operands: Operands, outputs: list[Any], epilogue: Epilogue) -> Call:
    a, b = operands.a, operands.b
    (rows, depth), width = a.shape, b.shape[0]
    is_gated = operands.b_up is not None or operands.given_up is not None
    plan = target.matmul(Product(hint(rows), hint(width), hint(depth), a.itemsize, is_gated))
    return Call.of_tiles(
        linear_plain, cdiv(rows, plan.tile.rows) * cdiv(width, plan.tile.block), plan.tile,
        *operands, *outputs, rows, width, depth, a.stride(0), *b.stride(),
        ACTIVATION=epilogue.activation, BACKWARD=epilogue.backward, DEPTH_BLOCK=plan.depth,
        TF32=epilogue.tf32 and target.has_tf32 and a.dtype == torch.float32, RAGGED=hint(depth) % plan.depth != 0,
    )  # fmt: skip


def by_blas(target: Target, operands: Operands, epilogue: Epilogue, results: Sequence[Tensor]) -> Steps:
    """As Inductor would do it: the vendor's GEMMs, and one pass over their products."""
    a, b, b_up, bias, bias_up, given, up = operands
    first, *others = results
    product = others[0] if epilogue.keeps else first
    found: list[Call | TorchCall] = [_product(product, a, b, bias)]
    if b_up is not None:
        up = others[1] if epilogue.keeps else torch.empty_like(first)
        found.append(_product(up, a, b_up, bias_up))
    if epilogue.activation or given is not None:
        count = first.numel()
        tile = target.pointwise(Problem(1, 2**20, False, False, first.itemsize * (1 + (up is not None))))
        second = others[0] if epilogue.backward and others else None
        found.append(
            Call.of_tiles(
                linear_epilogue, cdiv(count, tile.rows * tile.block), tile, product, up, given, first, second, count,
                ACTIVATION=epilogue.activation, BACKWARD=epilogue.backward,
            )
        )  # fmt: skip
    return found


def _product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> TorchCall:
    tensors = (a, b) if bias is None else (bias, a, b)
    multiply: Any = torch.mm if bias is None else torch.addmm
    casts = any(tensor.dtype != out.dtype for tensor in tensors)

    def function(out: Tensor, *tensors: Tensor) -> None:
        *rest, b = (tensor.to(out.dtype) for tensor in tensors) if casts else tensors
        with below_autograd():  # which refuses `out` beside a parameter
            multiply(*rest, b.t(), out=out)

    return TorchCall(function, (out, *tensors))


def _fallback(*args: Any) -> list[Tensor]:
    with gradients.inside_op():
        return list(map(gradients.dense, definition.gemm(*_parsed(args))))


direct_op(
    "linear_gemm", ", ".join(f"Tensor{'?' * (i > 1)} {name}" for i, name in enumerate(Operands._fields)),
    _allocate, _plan, _fallback,
)  # fmt: skip
