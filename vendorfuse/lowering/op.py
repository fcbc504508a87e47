"""What the fused ops share: a variant that travels as text, a build tag, and their registration."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from vendorfuse.lowering import sharding
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat import is_dtensor, viewable, without_dynamo

E = TypeVar("E", bound="Encodable")

Roundings = tuple[tuple[str, str], ...]  # (point, dtype); an op's definition names the points

_LIBRARY = torch.library.Library("vendorfuse", "FRAGMENT")
_ENCODABLE: dict[str, type] = {}


@dataclasses.dataclass(frozen=True)
class Encodable:
    """Settings that travel through an op as text. Their fields are numbers, strings, tuples and other settings."""

    def __init_subclass__(cls) -> None:
        _ENCODABLE[cls.__name__] = cls

    @functools.cache  # noqa: B019 (there are few, and they are small)
    def encode(self) -> str:
        def changed(settings: Any) -> dict[str, Any]:
            values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
            return {"class": type(settings).__name__} | {f.name: value for f, value in values if value != f.default}

        return json.dumps(self, default=changed)

    @classmethod
    @functools.cache
    def decode(cls: type[E], text: str) -> E:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        def rebuilt(fields: dict[str, Any]) -> Any:
            return _ENCODABLE[fields.pop("class")](**{name: frozen(value) for name, value in fields.items()})

        return json.loads(text, object_hook=rebuilt)


@dataclasses.dataclass(frozen=True)
class Variant(Encodable):
    """Everything about one use of a fused op but its tensors."""

    op: ClassVar[str]  # its name in torch.ops.vendorfuse
    kernel: ClassVar[str]
    proven: ClassVar[bool] = True  # its kernels have run on the proven targets' hardware
    replayed: ClassVar[bool] = False  # after the first, its launches take another way: see `direct`

    dtype: str | None = None  # of the result; None for the input's
    order: tuple[int, ...] | None = None  # the result's dims from outermost in memory; None for the input's

    def why_slow(self, target: Target, tensors: Sequence[torch.Tensor]) -> str | None:
        """What in these inputs suits the kernel badly."""
        raise NotImplementedError

    def why_too_large(self, target: Target, tensors: Sequence[Any]) -> str | None:
        """Why no grid of the target's covers these inputs. They are the op's, in its order, and may be None."""
        return None

    def splits(self, tensors: Sequence[Any]) -> Iterable[sharding.Split]:
        """The op's sharding rule: the ways in which ranks may share a call. Without any, it takes replicas only."""
        return ()

    def miniatures(self, tensors: Sequence[Any]) -> list["Probe"]:
        """Small calls that build and run the kernels that those inputs would."""
        raise NotImplementedError

    def borrowed_kernels(self, target: Target, tensors: Sequence[Any]) -> list["Probe"]:
        """Miniatures of other ops, whose kernels this one may launch at sizes that its own miniatures never have."""
        return []


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trained: bool = True


@dataclasses.dataclass(frozen=True)
class Probe:
    """A call of a fused op, but for the values of its tensors."""

    variant: Variant
    arguments: tuple[Input | float | None, ...]

    def tensors(self, make: Callable[[Input], torch.Tensor], backward: bool) -> list[Any]:
        return [make(a).requires_grad_(backward and a.trained) if isinstance(a, Input) else a for a in self.arguments]

    def untrained(self) -> "Probe":
        arguments = (a._replace(trained=False) if isinstance(a, Input) else a for a in self.arguments)
        return Probe(self.variant, tuple(arguments))

    def call(self, target: str, *args: Any) -> list[torch.Tensor]:
        return getattr(torch.ops.vendorfuse, self.variant.op)(*args, self.variant.encode(), build_tag(target))


def few_rows(width: int) -> int:
    """For a miniature. Odd, so that the last tile is not full."""
    return max(2**13 // width, 2) | 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str | None, default: torch.dtype) -> torch.dtype:
    return default if name is None else getattr(torch, name)


def rounded(roundings: Roundings, point: str, value: torch.Tensor) -> torch.Tensor:
    for dtype in sorted((dtype for where, dtype in roundings if where == point), reverse=True):
        value = value.to(getattr(torch, dtype)).to(value.dtype)
    return value


def _digest_of_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_SOURCE_DIGEST = _digest_of_source()


def build_tag(target: str) -> str:
    """The last argument of every fused op: the target's name, or "" to detect it, and our version.

    Torch's compile caches see an op's arguments but not its source. With this tag in the graph they
    cannot serve code from another version, whichever backend compiles it.
    """
    return f"{target}@{_SOURCE_DIGEST}{os.environ.get('TRITON_INTERPRET', '')}"


def target_name(build: str) -> str:
    return build.rpartition("@")[0]


def composite_op(name: str, arguments: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an op that is one node in Dynamo's graph, and that AOTAutograd traces through.

    Given DTensors that one of its variant's `splits` covers, `fn` sees this rank's shards. It sees others as they are.
    """

    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        def on_tensors(*args: Any) -> list[torch.Tensor]:
            return fn(*map(viewable, args))

        def on_shards(*args: Any) -> list[torch.Tensor]:
            *operands, encoded, _ = args
            if encoded and any(map(is_dtensor, operands)):
                plan = sharding.plan(Variant.decode(encoded).splits(operands), operands)
                if isinstance(plan, sharding.Plan):
                    return plan.run(on_tensors, args)
            return on_tensors(*args)

        _LIBRARY.define(f"{name}({arguments}, str variant, str build) -> Tensor[]")
        _LIBRARY.impl(name, without_dynamo(on_shards), "CompositeImplicitAutograd")
        return fn

    return register
