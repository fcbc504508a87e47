"""A fault of ours costs speed, never a result: what takes over from a kernel that fails, and who is told."""

import textwrap
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from vendorfuse import env
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.offline import root_cause
from vendorfuse.lowering.tag import CompileTag

listeners: list[Callable[[str], None]] = []  # hear of each fault that comes too late to hand a graph to Inductor

_failed: dict[KernelOp, str] = {}  # and why
_warned: set[str] = set()


def guarded(op: KernelOp, launch: Callable[..., Any]) -> Callable[..., Any]:
    """`launch` until it fails, and from then on the op's reference. For real tensors.

    Only this call is repeated, never the graph around it. So `launch` may write to an argument, but only in its last
    kernel: that one either starts or raises.
    """
    fall_back = op.declared(op.fall_back)

    def run(*inputs: Any) -> Any:
        if op in _failed and not _is_strict(inputs[-1]):
            return fall_back(*inputs)
        try:
            return launch(*inputs)
        except Exception as error:
            if _is_strict(inputs[-1]) or isinstance(error, torch.OutOfMemoryError):  # callers retry with less
                raise
            results = fall_back(*inputs)  # if this raises too, the fault was not the kernel's
            _failed[op] = reason(op.name, error)
            tell(_failed[op], "Its PyTorch reference runs in its place")
            return results

    return run


def _is_strict(tag: str) -> bool:
    strict = CompileTag.from_json(tag).strict
    return env.strict() if strict is None else strict


def why_failed(ops: Iterable[KernelOp]) -> str | None:
    return next((_failed[op] for op in ops if op in _failed), None)


def reason(what: str, error: BaseException) -> str:
    cause = root_cause(error).partition("\n\n")[0]
    return f"{what} failed with {textwrap.shorten(cause, 300, placeholder=' ...').rstrip('.')}"


def warn_once(message: str) -> None:
    """Python's own filter forgets what it has shown whenever torch compiles."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)


def warn(why: str, outcome: str) -> None:
    warn_once(
        f"{why}. {outcome}. Please report this to vendorfuse, with your device, torch's version "
        f"({torch.__version__}) and the traceback that VENDORFUSE_STRICT=1 gives."
    )


def tell(why: str, outcome: str) -> None:
    for listener in listeners:
        listener(f"{why}. {outcome}")
    warn(why, outcome)
