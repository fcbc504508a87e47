"""The routed MLPs of a mixture of experts, for a few tokens."""

from vendorfuse.lowering.ops.experts import op as op
