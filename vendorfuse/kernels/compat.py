"""Triton's private names and the differences between its releases."""

import triton
import triton.language as tl
from triton.runtime.jit import JITFunction


@triton.jit
def _probe():
    pass


INTERPRETED = tl.constexpr(not isinstance(_probe, JITFunction))

# Triton's own library is interpreted or compiled according to the variable when it was imported.
IMPORTED_IN_ANOTHER_MODE = isinstance(tl.cdiv, JITFunction) != isinstance(_probe, JITFunction)
