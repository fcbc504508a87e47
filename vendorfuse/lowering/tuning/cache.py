"""Timings, kept beside Inductor's caches in a file each. One that cannot be read is measured again.

A key names no path and no host, so the folder serves any machine with the same card and software.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vendorfuse.lowering.samples import Sample
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.tuning.result import Timing
from vendorfuse.torch_compat.inductor import cache_folder


class Key(NamedTuple):
    sample: Sample
    tag: CompileTag  # our source, and the target
    against_reduction: bool  # Inductor would write the product itself
    card: str
    driver: str
    torch: str
    triton: str

    @property
    def name(self) -> str:
        return _digest(repr(self))


def cached(key: Key, measure: Callable[[], Timing]) -> Timing:
    """A noisy timing or a fault is not kept: the next process may find the card idle."""
    path = Path(cache_folder(), "vendorfuse", key.name)
    with contextlib.suppress(OSError, ValueError):
        text, checksum = path.read_text(encoding="utf-8-sig").splitlines()
        if checksum == _digest(key.name + text):
            return Timing.from_json(text)
    result = measure()
    if not (result.is_noisy or result.fault):
        with contextlib.suppress(OSError):
            _replace(path, f"{result.to_json()}\n{_digest(key.name + result.to_json())}\n")
    return result


def _replace(path: Path, text: str) -> None:
    """In one step, as other processes may be reading it or writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
