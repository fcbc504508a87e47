"""The arguments and options of attention."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vendorfuse.lowering.args import Float, Index, Mask, Table, Written
from vendorfuse.lowering.config import OpConfig, Roundings

MAX_TOKENS = 8
MAX_WIDTH = 256


class AttentionArgs(NamedTuple):
    """The op either reads `keys` and `values`, or writes `k` and `v` to the two caches and reads those."""

    q: Float
    keys: Float = None
    values: Float = None
    key_cache: Written = None
    value_cache: Written = None
    k: Float = None
    v: Float = None
    position: Index = None
    cos: Table = None
    sin: Table = None  # absent if `cos` is complex
    q_weight: Float = None
    k_weight: Float = None
    mask: Mask = None
    bias: Float = None
    sinks: Float = None
    first: Index = None  # the results of `live_keys`, if several calls share them
    last: Index = None
    out: Written = None  # of the kernel op only

    @property
    def caches(self) -> tuple[Float, Float]:
        return (self.keys, self.values) if self.key_cache is None else (self.key_cache, self.value_cache)


@dataclass(frozen=True)
class Axes(OpConfig):
    """What the dims of a call's tensors stand for. An axis has a letter, and one of size 1 is left out:

        b  the sequence in the batch       t  the new token     d  a query's or a key's column
        h  the cache's head                s  the cache's slot  e  a value's column
        g  the query head among those that read one head of the cache

    So a q of [batch, tokens, heads * width] has the layout "b,t,hgd". A tensor is broadcast along axes it lacks.
    """

    heads: int
    group: int
    tokens: int  # 0 if it is dynamic
    width: int
    value_width: int
    layouts: tuple[tuple[str, str], ...]  # by the argument's name, and for "result"

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes that are not dynamic."""
        sizes = {"h": self.heads, "g": self.group, "t": self.tokens, "d": self.width, "e": self.value_width}
        return {axis: size for axis, size in sizes.items() if size}


@dataclass(frozen=True)
class HeadConfig(OpConfig):
    """What is done to each head of q or of k: an RMSNorm if there is an eps, then a rotation if there is a half."""

    eps: float | None = None
    offset: float = 0.0
    half: int = 0  # the number of pairs that turn. They are the head's first columns
    roundings: Roundings = ()  # at the norm's points, at each "rotated" product and at their "sum"


@dataclass(frozen=True)
class Masking(OpConfig):
    """The scores get the bias, then the mask. A mask of floats is added, and a boolean one fills where false."""

    fill: float | None = None  # None for -inf
    inverted: bool = False  # it fills where it is true
    bias_last: bool = False
    added: bool = False  # in place of both steps, where(mask, bias or 0, fill) is added

    @property
    def fill_value(self) -> float:
        return -math.inf if self.fill is None else self.fill


@dataclass(frozen=True)
class AttentionConfig(OpConfig):
    """softmax(masked(q @ keys.T * scale)) @ values, with both products on operands of `dtype`."""

    dtype: str
    axes: Axes
    scale: float
    cap: float | None = None  # the scaled scores go through cap * tanh(x)
    masking: Masking = Masking()
    empty_is_zero: bool = False  # for a query that sees no key. Otherwise it is NaN
    tokens_outer: bool = False  # in the result's memory, they come before the heads
    consecutive: bool = False  # `position` is the first token's, and the others follow
    wraps: bool = False  # a negative position counts from the end
    interleaved: bool = False  # a pair is two neighbours. Otherwise its columns lie `half` apart
    q: HeadConfig = HeadConfig()
    k: HeadConfig = HeadConfig()
