"""The per-head norms and rotations of q and k as one match, at a few tokens and in inference."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.match import Match, Priority
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.compiler.patterns.rope import NAME
from vendorfuse.compiler.patterns.rotation import is_same_view
from vendorfuse.lowering.args import Role, with_role
from vendorfuse.lowering.ops.gemv.config import FEW_ROWS
from vendorfuse.lowering.ops.rope.config import RopeConfig
from vendorfuse.lowering.ops.rope.pair import RopePairArgs, RopePairConfig
from vendorfuse.torch_compat.sizes import hint

MAX_HEADS = 128 * FEW_ROWS  # up to here a launch costs more than its work


def _find(view: AtenView, others: Sequence[Match]) -> Iterator[Match]:
    for q, k in itertools.pairwise(filter(_is_small_rope, others)):
        if _shared(q) == _shared(k) and all(map(is_same_view, _tables(q), _tables(k))):
            yield _joined(q, k)


def _joined(q: Match, k: Match) -> Match:
    assert isinstance(q.config, RopeConfig) and isinstance(k.config, RopeConfig)
    return q.including(
        dataclasses.replace(k, input_aliases=(*k.input_aliases, *_tables(k))),
        patterns=q.patterns + k.patterns,
        config=RopePairConfig(q.config, k.config),
        args=RopePairArgs.of(q.args, k.args),
        side_results=(k.result,),
        merged_anchors=(k.anchor,),
        priority=Priority.JOINED,
    )


def _tables(match: Match) -> list[Value]:
    return with_role(match.args, Role.TABLE)


def _is_small_rope(match: Match) -> bool:
    heads = math.prod(map(hint, match.result.shape[:-1]))
    return isinstance(match.config, RopeConfig) and not match.trains and heads <= MAX_HEADS


def _shared(match: Match) -> tuple[Any, ...]:
    """What one build of the kernel fixes, and eps."""
    assert isinstance(match.config, RopeConfig)
    return dataclasses.replace(match.config, order=None, permutation=None), hint(match.result.shape[-1]), match.args.eps


PATTERN = Pattern(NAME, combine=_find)
