"""(Add and) RMSNorm: `definition` says what it means, `op` differentiates it, `launch` runs its kernels."""

from vendorfuse.lowering.rms_norm import definition, op
from vendorfuse.lowering.rms_norm.definition import MAX_READERS, RMSNorm

__all__ = ["MAX_READERS", "RMSNorm", "definition", "op"]
