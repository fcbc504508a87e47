"""Linears with an epilogue: `definition`, `op` and `launch` as for the other ops, and a file for each Gluon kernel."""

from vendorfuse.lowering.linear import definition, op
from vendorfuse.lowering.linear.variant import Accumulation, Arguments, Linear

__all__ = ["Accumulation", "Arguments", "Linear", "definition", "op"]
