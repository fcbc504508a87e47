"""Measured speed-ups, kept beside Inductor's caches. One that cannot be read is measured again."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vendorfuse.lowering.samples import Sample
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.torch_compat.inductor import cache_folder


class Key(NamedTuple):
    sample: Sample
    tag: CompileTag
    card: str
    torch: str
    triton: str


def cached(key: Key, measure: Callable[[], float]) -> float:
    path = Path(cache_folder(), "vendorfuse", hashlib.sha256(repr(key).encode()).hexdigest())
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    result = measure()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(repr(result))
        os.replace(file.name, path)
    return result
