"""Let Inductor launch our kernels as it does its own, which takes the host less time than Triton's launcher.

Why: Inductor's setting for this would apply to the user's Triton kernels too, and does not reach its compile
workers. So it is switched on for our kernels alone, and they are built in this process.
Versions: 2.9 to 2.14. It can go when `static_launch_user_defined_triton_kernels` is on by default.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any


@contextlib.contextmanager
def launching_statically(kernels: Collection[str]) -> Iterator[None]:
    """For these kernels, if Inductor builds them inside the block."""
    from unittest import mock

    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    build = AsyncCompile.triton

    def triton(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        settings = {"static_launch_user_defined_triton_kernels": True, "compile_threads": 1}
        with config.patch(settings) if name in kernels else contextlib.nullcontext():
            return build(self, name, *args, **kwargs)

    with mock.patch.object(AsyncCompile, "triton", triton):
        yield
