"""The codes of a quantized weight, however the graph unpacks them from the stored tensor.

    stack([q & 15, q >> 4], -1) - 8        (q[..., None] >> arange(0, 32, 4)) & 15        q.to(bfloat16)

A byte has only 256 values. So the graph's own steps are run on all of them, and compared with each format.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.compiler.ir import constants
from vendorfuse.compiler.ir.trees import leaves, mapped
from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.lowering.args import QUANTIZED
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.quantization import Quantization
from vendorfuse.torch_compat.sizes import hint, is_static
from vendorfuse.torch_compat.tensors import real_tensors

MAX_CODES = 8  # in one stored element
MAX_OFFSET = 256
MAX_STEPS = 64

_SHIFTS = ("__rshift__", "__lshift__", "bitwise_right_shift", "bitwise_left_shift")
_INTEGER_FORMATS = (
    Quantization("int8"),
    Quantization("uint8"),
    *(Quantization(codes, high_first) for codes in ("uint4", "int4") for high_first in (False, True)),
)


class Codes(NamedTuple):
    stored: Value
    format: Quantization


class _Table(NamedTuple):
    """In flat order, a value has one row of `results` for each element of `stored`: that of the equal probe."""

    stored: Value
    results: Tensor


def read(view: AtenView, value: Value) -> Codes | None:
    with real_tensors():
        table = _table(view, value, depth=12)
        if table is None:
            return None
        dtype = table.stored.dtype
        for candidate in (Quantization(dtype_name(dtype)),) if dtype.is_floating_point else _INTEGER_FORMATS:
            wanted, found = candidate.decoded(_probes(dtype)), table.results.float()
            offset = float(found[0, 0] - wanted[0, 0])
            is_usable = offset.is_integer() and abs(offset) <= (0 if dtype.is_floating_point else MAX_OFFSET)
            if is_usable and found.shape == wanted.shape and found.allclose(wanted + offset, 0, 0, equal_nan=True):
                return Codes(table.stored, replace(candidate, offset=int(offset)))
    return None


def is_step(value: Value) -> bool:
    """Of the kinds that unpacking is made of."""
    return value.is_pointwise or value.op in (*_SHIFTS, "_to_copy", "expand", "floor_divide", "cat", "stack")


def steps_behind(value: Value) -> list[Value]:
    """The value, and the nearest of those that it is unpacked and scaled from."""
    found = [value]
    for step in found:
        if (step.is_view or is_step(step)) and len(found) < MAX_STEPS:
            found += [operand for operand in dict.fromkeys(step.operands) if operand not in found]
    return found


def _selects_bits(value: Value) -> bool:
    """A word has too many values to try. But each bit that these give is one bit of it, so a sample shows which."""
    if value.op in ("remainder", "floor_divide"):
        return isinstance(divisor := value.args["other"], int) and divisor > 0 and divisor.bit_count() == 1
    return value.op in (*_SHIFTS, "bitwise_and", "expand")


@functools.cache
def _probes(dtype: torch.dtype) -> Tensor:
    """A column."""
    if dtype.itemsize == 1:
        return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype)[:, None]
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (8192, 4), dtype=torch.uint8, generator=generator, device="cpu").view(dtype)


def _table(view: AtenView, value: Value, depth: int) -> _Table | None:
    if not depth or value.tensor is None or not all(map(is_static, value.shape)) or not value.tensor.numel():
        return None
    if value.is_reshape:
        return _table(view, value.operands[0], depth - 1)
    if not is_step(value):
        return _Table(value, _probes(value.dtype)) if value.dtype in QUANTIZED else None

    small = (operand for operand in value.operands if operand.shape and hint(operand.shape[-1]) <= MAX_CODES)
    numbers = {operand: _constant(view, operand) for operand in (*small, *(v for v in value.operands if not v.shape))}
    known = {operand: number for operand, number in numbers.items() if number is not None}
    tables = {operand: _table(view, operand, depth - 1) for operand in value.operands if operand not in known}
    found = {operand: table for operand, table in tables.items() if table}
    if len(found) < len(tables) or len({table.stored for table in found.values()}) != 1:
        return None
    stored = next(iter(found.values())).stored
    count = hint(value.tensor.numel()) // hint(stored.tensor.numel())
    columns = {operand: table.results for operand, table in found.items()}
    if count > MAX_CODES or value.tensor.device != stored.tensor.device:
        return None
    results = _joined(value, columns) if value.op in ("cat", "stack") else _mapped(value, columns, known, count)
    return None if results is None else _Table(stored, results)


def _constant(view: AtenView, value: Value) -> Tensor | None:
    """A number, or one for each code in an element."""
    is_a_row = all(map(is_static, value.shape)) and value.shape[:-1] == (1,) * (len(value.shape) - 1)
    found = constants.evaluate(view, value) if is_a_row else None
    return None if found is None else found.cpu().reshape(found.shape[-1:])


def _joined(value: Value, columns: dict[Value, Tensor]) -> Tensor | None:
    """If each element's codes end up side by side."""
    is_last = value.args["dim"] % len(value.shape) == len(value.shape) - 1
    widths = [1 if value.op == "stack" else part.shape[-1] for part in value.operands]
    if not is_last or widths != [columns[part].shape[1] if part in columns else 0 for part in value.operands]:
        return None
    return torch.cat([columns[part] for part in value.operands], 1)


def _mapped(value: Value, columns: dict[Value, Tensor], known: dict[Value, Tensor], count: int) -> Tensor | None:
    """`count` is the number of codes that the value has for each stored element."""
    is_last_dim = value.shape[-1:] == (count,)
    selects_bits = _selects_bits(value) and all(operand in known for operand in value.operands[1:])
    for operand, column in columns.items():
        is_spread = is_last_dim and column.shape[1] == 1 and operand.shape[-1:] == (1,)
        if column.shape[1] != count and not is_spread:
            return None
        if len(column) > 256 and not selects_bits and any(len(c.unique()) > 256 for c in column.t()):
            return None
    if not is_last_dim and any(number.numel() > 1 for number in known.values()):
        return None
    if any(isinstance(arg, (torch.SymInt, torch.SymFloat)) for arg in leaves(value.args)):
        return None
    given: dict[str, Any] = mapped(Value, (columns | known).__getitem__, value.args)
    if value.op in ("_to_copy", "expand"):
        return given["self"].to(value.dtype).expand(-1, count)
    try:
        results = getattr(torch.ops.aten, str(value.op))(**given)
    except (RuntimeError, AttributeError):  # the CPU lacks it, or it was an update in place with no such twin
        return None
    return results if torch.is_tensor(results) and results.dtype == value.dtype else None
