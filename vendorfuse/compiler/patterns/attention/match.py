"""A match of attention, which the cache's write and the heads' prologues extend."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vendorfuse.compiler.ir.value import Value, is_normal
from vendorfuse.compiler.patterns.attention.axes import Operand, Sizes
from vendorfuse.compiler.patterns.match import Match, Priority
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.attention.config import AttentionArgs, AttentionConfig, Axes
from vendorfuse.torch_compat.sizes import Size, depends_on_data, hint, is_static

NAME = "attention"


class UnsupportedError(Exception):
    """It is attention, but not one that an op can take. Says why."""


class Phase(NamedTuple):
    """Decoding, or a prompt."""

    takes: Callable[[Size, Size], bool]  # this many tokens and slots
    is_end: Callable[[Value], bool] = lambda value: False  # as in `Sizes`


@dataclass(frozen=True)
class AttentionMatch(Match):
    config: AttentionConfig
    args: AttentionArgs
    sizes: Sizes = field(kw_only=True, compare=False)
    operands: Mapping[str, Operand] = field(kw_only=True, compare=False)  # by the argument's name, and the result

    def with_operands(self, operands: Mapping[str, Operand | None], **options: Any) -> "AttentionMatch":
        """These in place of its own, and these options in its config. None removes an operand."""
        kept = {name: operand for name, operand in {**self.operands, **operands}.items() if operand}
        layouts = tuple(sorted((name, ",".join(operand.dims)) for name, operand in kept.items()))
        args = AttentionArgs(**{name: operand.value for name, operand in kept.items() if name != "result"})
        if args.cos is not None and args.cos.dtype.is_complex:
            args = args._replace(sin=None)
        config = dataclasses.replace(
            self.config, axes=dataclasses.replace(self.config.axes, layouts=layouts), **options
        )
        assumed = (*self.assumed_sizes, *self.sizes.assumed.values())
        return dataclasses.replace(self, config=config, args=args, operands=kept, assumed_sizes=assumed)


def group_sizes(heads: int) -> list[int]:
    """Largest first."""
    return [group for group in range(heads, 0, -1) if heads % group == 0]


def required(sizes: Sizes, operand: Operand | None, what: str, **steps: Any) -> Operand:
    found = operand and sizes.earliest(sizes.sources(operand, **steps))
    if found is None:
        raise UnsupportedError(f"its {what} is not laid out by sequence, head, token and key")
    return found


def described(
    anchor: Value, sizes: Sizes, operands: Mapping[str, Operand | None], result: Operand, scale: float, **options: Any
) -> AttentionMatch:
    """`scale` leaves out those of the operands."""
    q, keys, values = (operands[name] for name in ("q", "keys", "values"))
    assert q and keys and values
    if min(sizes.of["d"], sizes.of["e"]) < 2:
        raise UnsupportedError("its heads have fewer than 2 columns")
    for operand, wanted in ((q, "bhgtd"), (keys, "sd"), (values, "se")):
        if not all(map(operand.has, sizes.dims(wanted)[0])) or (operand is not q and operand.has("t")):
            raise UnsupportedError("its queries, keys or values are broadcast along an axis of their own")
    if any(depends_on_data(size) for operand in (q, keys, values) for size in operand.value.shape):
        raise UnsupportedError("its size depends on data")
    scale *= q.scale * keys.scale
    if not (scale and is_normal(scale)):
        raise UnsupportedError(f"its scale of {scale:.3g} is outside the range of float32")
    tokens = sizes.of["t"] if is_static(sizes.of["t"]) else 0
    axes = Axes(sizes.of["h"], sizes.of["g"], tokens, sizes.of["d"], sizes.of["e"], layouts=())
    tokens_outer = has_tokens_outer(result)
    config = AttentionConfig(dtype_name(result.value.dtype), axes, scale, tokens_outer=tokens_outer, **options)
    match = AttentionMatch(
        (NAME,), config, AttentionArgs(None), anchor, result.value, sizes=sizes, operands={},
        rounds_like_eager=anchor is result.value and q.scale == keys.scale == 1,
        priority=Priority.ATTENTION, loses_to_user_fusion=False,
    )  # fmt: skip
    return match.with_operands({**operands, "result": result})


def has_tokens_outer(result: Operand) -> bool:
    def stride(axis: str) -> int:
        return next((hint(s) for dim, s in zip(result.dims, result.value.tensor.stride()) if axis in dim), 0)

    return stride("t") > max(stride("h"), stride("g"))


def leading_dims(
    shape: tuple[Size, ...], tokens: Size, slots: Size, phase: Phase
) -> tuple[Sizes, tuple[str, ...], int]:
    """For scores with this shape before their last two dims: the sizes, those dims, and the number of query heads."""
    if len(shape) > 3:
        raise UnsupportedError("it has more dims than a batch, heads and groups")
    dims = [(), ("hg",) if all(map(is_static, shape)) else ("b",), ("b", "hg"), ("b", "h", "g")][len(shape)]
    sizes = Sizes(shape[0] if "b" in dims else 1, tokens, slots, phase.is_end)
    sizes.of |= {"h": 1, "g": 1}
    sizes.of |= {dim[0]: sizes.fixed(size) for dim, size in zip(dims, shape) if dim != "b"}
    return sizes, dims, sizes.of["h"] * sizes.of["g"]
