"""Our options, from `torch.compile(options=...)` or else from the environment."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vendorfuse import env
from vendorfuse.compiler import patterns
from vendorfuse.lowering import targets
from vendorfuse.names import spelled_as

_PREFIX = "vendorfuse."


@dataclass(frozen=True)
class Options:
    target: str = ""  # detected if empty
    disable: frozenset[str] = frozenset()
    force: bool = False
    strict: bool = False
    dump: str = ""  # a folder for the graphs
    inductor: dict[str, Any] = field(default_factory=dict)  # the options that are not ours
    dry_run: bool = False  # decide as the target would on its own device, and change nothing


def _target(value: Any) -> str:
    return targets.named(str(value).strip()).name


def pattern_name(typed: str) -> str:
    name = spelled_as(patterns.names(), typed)
    if name not in patterns.names():
        raise ValueError(f"unknown pattern {name!r}; valid patterns: {', '.join(patterns.names())}")
    return name


def _pattern_names(value: Any) -> frozenset[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else str(value).split(",")
    typed = (str(item).strip() for item in items)
    return frozenset(pattern_name(name) for name in typed if name)


def _folder(value: Any) -> str:
    if isinstance(value, str) and env.is_flag(value):
        if env.parse_flag(value):
            raise ValueError(f"expected a folder, not {value!r}; for a folder of that name, write ./{value}")
        return ""
    if not isinstance(value, (str, os.PathLike)):
        raise ValueError(f"{value!r} is not the path of a folder")
    return os.path.abspath(os.path.expanduser(value))


_PARSERS = {
    "target": _target,
    "disable": _pattern_names,
    "force": env.parse_flag,
    "strict": env.parse_flag,
    "dump": _folder,
}


def parse(options: Mapping[str, Any] | None) -> Options:
    options = options or {}
    for key in options:
        if key.startswith("vendorfuse") and key.removeprefix(_PREFIX) not in _PARSERS:
            raise ValueError(f"unknown option {key!r}; valid options: {', '.join(_PREFIX + name for name in _PARSERS)}")
    env.self_check()  # it has no option, but a bad value must not pass for a fault of the pass
    ours: dict[str, Any] = {}
    for name, parser in _PARSERS.items():
        source, value = _PREFIX + name, options.get(_PREFIX + name)
        if value is None:
            source = f"VENDORFUSE_{name.upper()}"
            value = env.text(source)
        if value != "":
            try:
                ours[name] = parser(value)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
    return Options(**ours, inductor={key: value for key, value in options.items() if not key.startswith(_PREFIX)})
