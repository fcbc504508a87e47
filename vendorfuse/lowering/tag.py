"""The last argument of every op of ours: what it was compiled for.

Torch's caches see an op's arguments but not its source. With the tag in the graph, they cannot serve code from another
version of vendorfuse or of a target, whichever backend compiles it.
"""

import functools
import hashlib
import inspect
from dataclasses import dataclass
from pathlib import Path

import torch

from vendorfuse import env
from vendorfuse.lowering import targets
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.targets.base import Target

_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))


@dataclass(frozen=True)
class CompileTag(OpConfig):
    version: str
    target: str = ""  # detected if empty
    strict: bool | None = None  # whether a kernel's failure raises. None leaves that to the environment
    self_check: bool = True

    def target_on(self, device: torch.device) -> Target:
        return targets.choose(self.target, device)


def compile_tag(target: str, strict: bool | None = None, self_check: bool = True) -> CompileTag:
    return CompileTag(version(), target, strict, self_check)


def version() -> str:
    return _digest() + env.text("TRITON_INTERPRET")


@functools.cache
def _digest() -> str:
    digest = _SOURCE_DIGEST.copy()
    for name, target in targets.installed().items():
        if name not in targets.TARGETS:
            classes = type(target).__mro__[:-1]
            digest.update(b"".join(Path(inspect.getfile(each)).read_bytes() for each in classes))
            digest.update(repr(target).encode())
    return digest.hexdigest()[:12]
