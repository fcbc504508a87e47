"""`torch.ops.vendorfuse.stored`: the same values, which Inductor must put in memory. It has no gradient."""

import torch

from vendorfuse.torch_compat import in_memory, without_dynamo


def _stored(x: torch.Tensor, build: str) -> torch.Tensor:
    """Inductor would drop a clone, and any before it, so that the result might alias an input."""
    return in_memory(x.neg().neg())


_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_LIBRARY.define("stored(Tensor x, str build) -> Tensor")
_LIBRARY.impl("stored", without_dynamo(_stored), "CompositeImplicitAutograd")
