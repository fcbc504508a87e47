"""Vector norms of any order, over any dims."""

from vendorfuse.lowering.ops.vector_norm import op as op
