"""The optional packages that models need. Each has an extra of its own name."""

import importlib
import importlib.util
from typing import Any

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.torch_compat.tensors import real_tensors


def require(package: str, what: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{what} needs {package}, which is not installed; install the `{package}` extra")


def imported(module: str) -> Any:
    """A dump builds its model without data, but a module's own constants must have theirs."""
    with real_tensors():
        return importlib.import_module(module)
