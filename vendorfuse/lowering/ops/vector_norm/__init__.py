"""Vector norms: `definition` says what they mean, `op` differentiates them, `launch` runs their kernels."""

from vendorfuse.lowering.vector_norm import definition, op
from vendorfuse.lowering.vector_norm.definition import VectorNorm

__all__ = ["VectorNorm", "definition", "op"]
