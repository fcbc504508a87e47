"""Build the IR of each form of a kernel of ours once in a compile.

Why: to learn what a launch writes, torch builds the kernel's IR three or four times a launch, at 0.1 s each.
Versions: 2.9 to 2.14. It can go when torch caches `generate_ttir`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def caching_kernel_ir() -> Iterator[None]:
    """Torch's compile lock must be held."""
    from torch._higher_order_ops import triton_kernel_wrap

    generate, built = triton_kernel_wrap.generate_ttir, {}

    def once(kernel: Any, kwargs: dict[str, Any], *rest: Any, **named: Any) -> Any:
        if not kernel.fn.__module__.startswith("vendorfuse."):
            return generate(kernel, kwargs, *rest, **named)
        # A launch with options arrives in an autotuner of its own, which has one config.
        given = kwargs | next((config.kwargs for config in getattr(kernel, "configs", ())), {})
        form = sorted((name, getattr(value, "dtype", value)) for name, value in given.items())
        key = repr((kernel.fn.__module__, kernel.fn.__name__, form, rest, named))
        if key not in built:
            built[key] = generate(kernel, kwargs, *rest, **named)
        return built[key]

    triton_kernel_wrap.generate_ttir = once
    try:
        yield
    finally:
        triton_kernel_wrap.generate_ttir = generate
