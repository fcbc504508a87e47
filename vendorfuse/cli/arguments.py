"""Types for argparse, which take values as people type them."""

import argparse
import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vendorfuse.names import spelled_as

DTYPES = ("bfloat16", "float16", "float32")
_OTHER_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}


def count_up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is more than the limit of {most}")
        return int(text)

    return count


def one_of(names: Collection[str]) -> dict[str, Any]:
    """The keywords of `add_argument` for a choice."""
    return {"type": functools.partial(spelled_as, names), "choices": names}


def dtype(text: str) -> str:
    name = spelled_as([*DTYPES, *_OTHER_NAMES], text.strip().removeprefix("torch."))
    return _OTHER_NAMES.get(name, name)


def path(text: str) -> Path:
    """A shell leaves the `~` of `--out=~/dump`, and any in quotes."""
    return Path(os.path.expanduser(text))
