"""The per-head norms and rotations of q and k as one match, at a few tokens and in inference."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.patterns.rope import is_same_view
from vendorfuse.lowering.decode import MOST_ROWS
from vendorfuse.lowering.rope import Rope, RopePair
from vendorfuse.torch_compat import hint

MOST_HEADS = 128 * MOST_ROWS


def find(others: Sequence[Match | Miss]) -> Iterator[list[Match]]:
    ropes = [match for match in others if isinstance(match, Match) and _is_small_rope(match)]
    for q, k in itertools.pairwise(ropes):
        if _shared(q) == _shared(k) and all(map(is_same_view, q.args[2:4], k.args[2:4])):
            yield [_joined(q, k)]


def _joined(q: Match, k: Match) -> Match:
    assert isinstance(q.variant, Rope) and isinstance(k.variant, Rope)
    return Match(
        q.patterns + k.patterns, RopePair(q=q.variant, k=k.variant), (*q.args[:2], *k.args[:2], *q.args[2:]),
        q.anchor, q.result, side_results=(k.result,), absorbed=(k.anchor,), twins=(*q.twins, *k.twins, *k.args[2:4]),
        rounds_like_eager=q.rounds_like_eager and k.rounds_like_eager, assumed_sizes=q.assumed_sizes + k.assumed_sizes,
    )  # fmt: skip


def _is_small_rope(match: Match) -> bool:
    heads = math.prod(map(hint, match.result.shape[:-1]))
    return isinstance(match.variant, Rope) and not match.trains and heads <= MOST_HEADS


def _shared(match: Match) -> tuple[Any, ...]:
    """What one build of the kernel fixes, and eps."""
    assert isinstance(match.variant, Rope)
    return dataclasses.replace(match.variant, order=None, permutation=None), hint(match.result.shape[-1]), match.args[4]
