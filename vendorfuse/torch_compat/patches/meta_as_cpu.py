"""Trace meta tensors as if they were on the CPU, during `explain`.

Why: autocast passes meta tensors by and attention is other ops on them, so the report would not be the device's.
Versions: 2.9 to 2.14. It can go when a fake mode lets its user choose the device.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor


@contextlib.contextmanager
def meta_as_cpu() -> Iterator[None]:
    from unittest import mock

    from torch._dynamo import config

    new = FakeTensor.__new__

    def moved(value: Any) -> Any:
        return torch.device("cpu") if isinstance(value, (torch.device, str)) and str(value) == "meta" else value

    def on_cpu(*args: Any, **kwargs: Any) -> FakeTensor:
        """The device's place and keyword differ between releases."""
        return new(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

    # The cache is the whole process's, and would remember the devices.
    with mock.patch.object(FakeTensor, "__new__", staticmethod(on_cpu)), config.patch(fake_tensor_cache_enabled=False):
        yield
