"""A fault of ours costs speed, never a result: what takes over from a kernel that fails, and who is told."""

import contextlib
import contextvars
import functools
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vendorfuse import env
from vendorfuse.lowering.offline import root_cause

listeners: list[Callable[[str], None]] = []  # hear of each fault that comes too late to hand a graph to Inductor

_dropped: dict[str, str] = {}  # why, by the name of the kernel op
_warned: set[str] = set()
_raising = contextvars.ContextVar("raising", default=False)
_MARKS = {True: ",strict", False: ",lenient"}


def guarded(name: str, launch: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    """`launch` until it fails, and from then on `fallback`. For real tensors.

    Both take a tensor first and the build tag last. The fallback is plain PyTorch, and its results have the same
    shapes, dtypes and strides, in memory of their own. Only this call is repeated, never the graph around it, so
    `launch` may write to an argument, but only in its last kernel: that one either starts or raises.
    """

    def fall_back(*args: Any) -> Any:
        with torch.no_grad(), torch.autocast(args[0].device.type, enabled=False):
            return fallback(*args)

    @functools.wraps(launch)
    def run(*args: Any) -> Any:
        if name in _dropped and not is_strict(args[-1]):
            return fall_back(*args)
        try:
            return launch(*args)
        except Exception as error:
            if is_strict(args[-1]) or isinstance(error, torch.OutOfMemoryError):  # callers retry with less
                raise
            results = fall_back(*args)  # if this raises too, the fault was not the kernel's
            _dropped[name] = reason(name, error)
            tell(_dropped[name], "Its PyTorch definition runs in its place")
            return results

    return run


def why_dropped(op: str) -> str | None:
    """How one of this fused op's kernel ops has failed, if one has. Their names start with its own."""
    return next((why for name, why in list(_dropped.items()) if name.startswith(op)), None)


def reason(what: str, error: BaseException) -> str:
    cause = root_cause(error).partition("\n\n")[0]
    return f"{what} failed with {textwrap.shorten(cause, 300, placeholder=' ...').rstrip('.')}"


def warn(why: str, outcome: str) -> None:
    """Once. Python's own filter forgets what it has shown whenever torch compiles."""
    if why not in _warned:
        _warned.add(why)
        warnings.warn(
            f"{why}. {outcome}. Please report this to vendorfuse, with your device, torch's version "
            f"({torch.__version__}) and the traceback that VENDORFUSE_STRICT=1 gives.",
            stacklevel=2,
        )


def tell(why: str, outcome: str) -> None:
    for listener in listeners:
        listener(f"{why}. {outcome}")
    warn(why, outcome)


def is_strict(build: str) -> bool:
    """By the mark on the build tag if it has one, and else by the environment."""
    if _raising.get() or build.endswith(tuple(_MARKS.values())):
        return _raising.get() or build.endswith(_MARKS[True])
    return env.strict()


def marked(build: str, strict: bool) -> str:
    """The tag carries a compile's option to the launch, where that differs from the environment."""
    return build if is_strict(build) == strict else build + _MARKS[strict]


@contextlib.contextmanager
def raising() -> Iterator[None]:
    """Nothing takes over from a kernel inside the block: for checking it, and for timing it."""
    token = _raising.set(True)
    try:
        yield
    finally:
        _raising.reset(token)
