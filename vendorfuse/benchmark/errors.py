"""Errors that the user can put right."""

import contextlib
from collections.abc import Iterator

import torch


class UsageError(Exception):
    """Shown as one line, with exit code 2."""


def one_line(error: BaseException) -> str:
    error = unwrapped(error)
    first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first}" if first else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    error = unwrapped(error)
    signs = "DefaultCPUAllocator", "size calculation overflowed"  # these errors have no class of their own
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_plain or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def unwrapped(error: BaseException) -> BaseException:
    """Dynamo wraps what a backend raises."""
    return getattr(error, "inner_exception", error)


@contextlib.contextmanager
def explain_out_of_memory(model: str) -> Iterator[None]:
    """Running out of memory inside the block is for the user to put right."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UsageError(f"{model} does not fit on the device; lower --batch, --seq or --layers") from error
        raise


@contextlib.contextmanager
def as_usage_error(what: str) -> Iterator[None]:
    """For code that is not ours, and may raise anything. Running out of memory is left to `explain_out_of_memory`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        raise UsageError(f"{what}: {one_line(error)}") from error
