"""An op's compile-time options. They travel through the graph as JSON, since a schema takes only simple types."""

import dataclasses
import functools
import json
from typing import Any, TypeVar

import torch

C = TypeVar("C", bound="OpConfig")
Roundings = tuple[tuple[str, str], ...]  # (point, dtype); an op's reference names the points
DimOrder = tuple[int, ...]  # from outermost to innermost in memory

_CLASSES: dict[str, type] = {}


@dataclasses.dataclass(frozen=True)
class OpConfig:
    """Its fields are numbers, strings, tuples and other configs."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    @functools.cache  # noqa: B019 (there are few, and they are small)
    def to_json(self) -> str:
        def changed(config: Any) -> dict[str, Any]:
            values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
            return {"class": type(config).__name__} | {f.name: value for f, value in values if value != f.default}

        return json.dumps(self, default=changed)

    @classmethod
    @functools.cache
    def from_json(cls: type[C], text: str) -> C:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        def rebuilt(fields: dict[str, Any]) -> Any:
            return _CLASSES.get(fields.pop("class"), OpConfig)(
                **{name: frozen(value) for name, value in fields.items()}
            )

        return json.loads(text, object_hook=rebuilt)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str | None, default: torch.dtype) -> torch.dtype:
    return default if name is None else getattr(torch, name)


def rounded(roundings: Roundings, point: str, value: torch.Tensor) -> torch.Tensor:
    for dtype in sorted((dtype for where, dtype in roundings if where == point), reverse=True):
        value = value.to(getattr(torch, dtype)).to(value.dtype)
    return value
