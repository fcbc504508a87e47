"""QuickGELU: `definition` says what it means, `op` differentiates it, `launch` runs its kernel."""

from vendorfuse.lowering.quick_gelu import definition, op
from vendorfuse.lowering.quick_gelu.definition import SLOPE, QuickGELU

__all__ = ["SLOPE", "QuickGELU", "definition", "op"]
