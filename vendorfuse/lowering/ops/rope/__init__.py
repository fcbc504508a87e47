"""A per-head RMSNorm with the rotary embedding after it: for one tensor, for q and k, and for two that are joined."""

from vendorfuse.lowering.ops.rope import cat as cat
from vendorfuse.lowering.ops.rope import op as op
from vendorfuse.lowering.ops.rope import pair as pair
