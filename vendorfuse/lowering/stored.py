"""`torch.ops.vendorfuse.stored`: the same values, which Inductor must put in memory. It has no gradient."""

import torch

from vendorfuse.torch_compat import in_memory, without_dynamo


def _stored(x: torch.Tensor, build: str) -> torch.Tensor:
    return in_memory(x.clone())  # Inductor drops the copy; elsewhere the result would be x itself


_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_LIBRARY.define("stored(Tensor x, str build) -> Tensor")
_LIBRARY.impl("stored", without_dynamo(_stored), "CompositeImplicitAutograd")
