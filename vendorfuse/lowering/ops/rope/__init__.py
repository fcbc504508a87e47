"""A per-head RMSNorm with the rotary embedding: `definition`, `op` and `launch` as for the other ops."""

from vendorfuse.lowering.rope import definition, op
from vendorfuse.lowering.rope.definition import WIDEST_HEAD, Rope
from vendorfuse.lowering.rope.pair import RopePair

__all__ = ["WIDEST_HEAD", "Rope", "RopePair", "definition", "op"]
