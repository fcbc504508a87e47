"""The matrices that indices pick from a stack, as they are stored or with the steps that dequantize them."""

from dataclasses import replace
from typing import NamedTuple

import torch

from vendorfuse.compiler.ir.trees import mapped
from vendorfuse.compiler.ir.value import Value, sizes
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.ir.walk import source_of, walk_back
from vendorfuse.compiler.patterns.experts.bounds import is_idle
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.patterns.quantized import codes, dequant
from vendorfuse.compiler.patterns.quantized.dequant import QuantizedWeight
from vendorfuse.lowering.args import QUANTIZED
from vendorfuse.torch_compat.sizes import is_static
from vendorfuse.torch_compat.tensors import fake_mode_of


class Gather(NamedTuple):
    """stack[indices]"""

    stack: Value
    indices: Value  # before any reshapes


def gather(value: Value) -> Gather | None:
    if value.op == "index" and len(value.args["indices"]) == 1:
        indices = value.args["indices"][0]
    elif value.op == "index_select" and value.shape and value.args["dim"] % len(value.shape) == 0:
        indices = value.args["index"]
    else:
        return None
    is_integer = indices.dtype in (torch.int32, torch.int64)
    return Gather(value.args["self"], source_of(indices, lambda v: v.is_reshape or is_idle(v))) if is_integer else None


def matrices(weights: Value) -> Gather | None:
    """The gather that the value is, or that gives its codes."""
    steps = (step for step in codes.steps_behind(weights) if step is weights or step.dtype in QUANTIZED)
    found = (each for each in map(gather, steps) if each and len(each.stack.shape) == 3)
    return max(found, key=lambda each: sizes(each.stack)[1] * sizes(each.stack)[2], default=None)


def quantized(view: AtenView, weights: Value, found: Gather, transposed: bool) -> QuantizedWeight | str:
    """With the stacks of its codes, scales and zero points. Or why it cannot be read."""
    if not all(is_static(size) for step in codes.steps_behind(weights) for size in step.shape):
        return "its sizes are dynamic"
    rows = sizes(found.stack)[1]
    matrix, gathers = _as_one_matrix(weights, found)
    read = dequant.read(view, matrix)
    if not isinstance(read, QuantizedWeight):
        return read.reason if isinstance(read, Miss) else "its codes are not among the graph's inputs"
    stored, scale, zero = (value and gathers.get(value) for value in (read.stored, read.scale, read.zero))
    own = [each for each in (stored, scale, zero) if each and each.indices is found.indices]
    format, experts = read.format, {sizes(each.stack)[0] for each in own}
    has_blocks = scale or zero
    if len(own) != sum(map(bool, (read.stored, read.scale, read.zero))) or len(experts) != 1 or stored != found:
        return "its scales and zero points are not picked by the indices of its codes"
    if read.transposed or (transposed and format.bits < 8) or rows % (format.block_rows or rows):
        return "its codes are not packed along its rows, or its scales reach from one expert to the next"
    block_rows, group = format.block_rows % rows if rows > 1 else 0, format.group
    if transposed and has_blocks:
        format = replace(format, block_rows=group, group=block_rows, blocks_by_column=not format.blocks_by_column)
    elif has_blocks:
        format = replace(format, block_rows=block_rows)
    return QuantizedWeight(found.stack, transposed, format, scale and scale.stack, zero and zero.stack)


def _as_one_matrix(weights: Value, codes_from: Gather) -> tuple[Value, dict[Value, Gather]]:
    """For `dequant`, which reads a linear's weight: a copy of the steps, whose result is one transposed matrix with
    the rows of all the chosen experts, and whose gathers are inputs. Then the gather that each such input stands for.
    """
    copies: dict[Value, Value] = {}
    gathers: dict[Value, Gather] = {}
    steps = sorted(codes.steps_behind(weights), key=lambda step: step.index)

    def viewed(value: Value, op: str, tensor: torch.Tensor) -> Value:
        return Value(value.node, value.index, tensor, op=op, args={"self": value}, is_view=True)

    with fake_mode_of(weights.tensor):
        for step in steps:
            if found := gather(step):
                tensor = step.tensor.new_empty(step.shape)
                node = walk_back(found.stack, lambda v: v.is_view)[-1].node
                given = Value(node, step.index, tensor.flatten(0, -2) if found == codes_from else tensor)
                given.fx_nodes, gathers[given] = step.fx_nodes, found
                copies[step] = viewed(given, "view", tensor)
            elif (step.is_view or codes.is_step(step)) and all(operand in copies for operand in step.operands):
                copies[step] = replace(step, args=mapped(Value, copies.__getitem__, step.args), users=[])
            else:
                copies[step] = replace(step, op=None, args={}, is_view=False, is_pointwise=False, users=[])
        rows = codes_from.indices.tensor.numel() * codes_from.stack.shape[1]
        matrix = viewed(copies[weights], "view", weights.tensor.new_empty(weights.shape).view(rows, -1))
        return viewed(matrix, "t", matrix.tensor.t()), gathers
