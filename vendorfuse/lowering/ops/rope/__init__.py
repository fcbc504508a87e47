"""A per-head RMSNorm with the rotary embedding after it: for one tensor, and for q and k in one launch."""

from vendorfuse.lowering.ops.rope import op as op
from vendorfuse.lowering.ops.rope import pair as pair
