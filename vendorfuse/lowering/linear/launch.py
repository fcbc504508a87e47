"""Allocate a GEMM's results and launch the kernel that suits the target. Needs Triton."""

from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED
from vendorfuse.kernels.linear import linear_plain
from vendorfuse.lowering import gradients, launches, targets
from vendorfuse.lowering.direct import Call, direct_op
from vendorfuse.lowering.hosting import options_of, target_for
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.linear import definition, gluon
from vendorfuse.lowering.linear.variant import Epilogue, Operands
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import Product
from vendorfuse.torch_compat import hint


def _parsed(args: tuple[Any, ...]) -> tuple[Operands, Epilogue]:
    return Operands(*args[:-2]), Epilogue.decode(args[-2])


def _allocate(*args: Any) -> list[Tensor]:
    (a, b, b_up, *_, given_up), epilogue = _parsed(args)
    count = 1 + (given_up is not None) + epilogue.keeps * (1 + (b_up is not None))
    return [a.new_empty((a.shape[0], b.shape[0])) for _ in range(count)]


def _plan(results: list[Tensor], *args: Any) -> Call | None:
    operands, epilogue = _parsed(args)
    target = target_for(args[-1], operands.a)
    if hint(results[0].numel()) == 0:
        return None
    outputs = [*results, None, None][:3]
    is_at_home = launches.is_recording() or (not INTERPRETED and targets.detect(operands.a.device).name == target.name)
    if is_at_home and target.gluon and not gluon.why_unfit(target, operands):
        return gluon.call(target, operands, outputs, epilogue)
    return _plain(target, operands, outputs, epilogue)


def _plain(target: Target, operands: Operands, outputs: list[Any], epilogue: Epilogue) -> Call:
    a, b = operands.a, operands.b
    (rows, depth), width = a.shape, b.shape[0]
    is_gated = operands.b_up is not None or operands.given_up is not None
    plan = target.matmul(Product(hint(rows), hint(width), hint(depth), a.itemsize, is_gated))
    tile = plan.tile
    tiles = cdiv(rows, tile.rows) * cdiv(width, tile.block)
    loops = tile.programs is not None and hint(tiles) > tile.programs
    constants = {
        "ACTIVATION": epilogue.activation, "BACKWARD": epilogue.backward,
        "TF32": epilogue.tf32 and target.has_tf32 and a.dtype == torch.float32, "RAGGED": hint(depth) % plan.depth != 0,
        "ROWS": tile.rows, "BLOCK": tile.block, "DEPTH_BLOCK": plan.depth, "LOOPS": loops,
    }  # fmt: skip
    arguments = (*operands, *outputs, rows, width, depth, a.stride(0), *b.stride())
    return Call(
        linear_plain, tile.programs if tile.programs and loops else tiles, options_of(tile), arguments, constants
    )


def _fallback(*args: Any) -> list[Tensor]:
    with gradients.inside_op():
        return list(map(gradients.dense, definition.gemm(*_parsed(args))))


direct_op(
    "linear_gemm", ", ".join(f"Tensor{'?' * (i > 1)} {name}" for i, name in enumerate(Operands._fields)),
    _allocate, _plan, _fallback,
)  # fmt: skip
