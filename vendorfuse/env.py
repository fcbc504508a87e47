"""Our environment variables. Each is read when it is needed, so a program may set it after importing us."""

import os

_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def text(variable: str) -> str:
    """Empty if it is not set."""
    return os.environ.get(variable, "").strip()


def is_flag(value: object) -> bool:
    return str(value).strip().lower() in _FLAGS


def parse_flag(value: object) -> bool:
    if not is_flag(value):
        raise ValueError(f"unknown value {value!r}; valid values: {', '.join(_FLAGS)}")
    return _FLAGS[str(value).strip().lower()]


def target() -> str:
    return text("VENDORFUSE_TARGET")


def rank() -> str | None:
    """As torchrun sets it."""
    return text("RANK") or None


def strict() -> bool:
    return _flag("VENDORFUSE_STRICT", default=False)


def self_check() -> bool:
    return _flag("VENDORFUSE_SELF_CHECK", default=True)


def _flag(variable: str, default: bool) -> bool:
    try:
        return parse_flag(text(variable) or default)
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None
