"""Names as people type them."""

from collections.abc import Collection


def spelled_as(known: Collection[str], typed: str) -> str:
    """The known name that differs only in case and punctuation, as "SM_90" does from "sm90". If none does, `typed`."""
    if typed in known:
        return typed
    return next((name for name in known if _letters(name) == _letters(typed)), typed)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
