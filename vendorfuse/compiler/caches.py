"""Getting past a compile cache that is corrupt or cannot be written. The caches are Inductor's and Triton's."""

import functools
import pickle
import tempfile
import warnings
from collections.abc import Callable
from typing import TypeVar

from vendorfuse import torch_compat as compat

T = TypeVar("T")

# What reading a damaged module, library, pickle or JSON file raises. An empty module lacks its attributes.
_SYMPTOMS = (OSError, ImportError, SyntaxError, AttributeError, ValueError, EOFError, pickle.UnpicklingError)


def despite_damage(build: Callable[[], T]) -> T:
    """`build()`, once more with empty caches if it fails as a bad cache would make it."""
    try:
        return build()
    except Exception as error:
        symptom = _symptom(error)
        if symptom is None or compat.is_dynamo_signal(error):
            raise
        with compat.spare_caches(_spare_folder().name):
            built = build()  # if this raises too, the cache was not at fault
    warnings.warn(
        f"vendorfuse compiled a graph without the caches, which failed with {type(symptom).__name__}: {symptom}. "
        "Clear TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR, or make them writable.",
        stacklevel=2,
    )
    return built


def _symptom(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, _SYMPTOMS):
        error = error.__cause__ or error.__context__
    return error


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """Removed at exit."""
    return tempfile.TemporaryDirectory(prefix="vendorfuse_")
