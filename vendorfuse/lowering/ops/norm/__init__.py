"""The row norms: `variant` lists their options, `definition` says what those mean, `op` differentiates
them, and `launch` runs their kernels.
"""

from vendorfuse.lowering.rms_norm import definition, op, quant
from vendorfuse.lowering.rms_norm.quant import Quant
from vendorfuse.lowering.rms_norm.variant import MAX_READERS, Arguments, RMSNorm

__all__ = ["MAX_READERS", "Arguments", "Quant", "RMSNorm", "definition", "op", "quant"]
