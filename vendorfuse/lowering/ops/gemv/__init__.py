"""Linears of a few rows, with the norm before them: `definition`, `op` and `launch` as for the other ops."""

from vendorfuse.lowering.decode import definition, op
from vendorfuse.lowering.decode.definition import MOST_LINEARS, MOST_ROWS, Arguments, Decode

__all__ = ["MOST_LINEARS", "MOST_ROWS", "Arguments", "Decode", "definition", "op"]
