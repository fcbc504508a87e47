"""A `torch.compile` backend that lowers norms and activations to tuned Triton kernels.

The names in `__all__` are the public API; everything else may change.
"""

from vendorfuse import ops, targets
from vendorfuse.compiler.explain import explain
from vendorfuse.compiler.report.model import GraphBreak, NearMiss, Report, Site, record

__all__ = ["GraphBreak", "NearMiss", "Report", "Site", "explain", "ops", "record", "targets"]
