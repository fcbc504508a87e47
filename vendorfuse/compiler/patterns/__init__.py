"""One file a pattern. Some match at an anchor; the others extend a match at one of its ends."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from vendorfuse.compiler.aten_view import AtenView
from vendorfuse.compiler.patterns import (
    add,
    gate,
    layer_norm,
    linear,
    normalize,
    quant,
    quick_gelu,
    rms_norm,
    rope,
    rope_pair,
    vector_norm,
)
from vendorfuse.compiler.patterns.match import Match, Miss, Norm
from vendorfuse.compiler.values import Value

NAMES = tuple(
    pattern.NAME for pattern in (add, rms_norm, quick_gelu, layer_norm, vector_norm, quant, rope, gate, linear)
)


def find(view: AtenView, disabled: Collection[str]) -> Iterator[list[Match] | Miss]:
    """For each anchor, its near misses or its matches, a bare one first. Then those that must win a contest."""
    places = list(_at_anchors(view, disabled))
    yield from places
    others = [found for place in places for found in (place if isinstance(place, list) else [place])]
    yield from rope_pair.find(others)
    if linear.NAME not in disabled:
        yield from linear.find(view, others, disabled)


def _at_anchors(view: AtenView, disabled: Collection[str]) -> Iterator[list[Match] | Miss]:
    earlier: dict[Value, Match] = {}  # by their results
    for value in view.values:
        found = [
            pattern.match(value) for pattern in (vector_norm, rms_norm, layer_norm, quick_gelu)
            if value.op in pattern.ANCHORS
        ]  # fmt: skip
        matches = [match for match in found if isinstance(match, Match)]
        if not matches:
            yield from (miss for miss in found if isinstance(miss, Miss))
            continue
        matches[1:1] = normalize.extend(matches[0])
        yield [grown for match in matches for grown in _extended(match, earlier, disabled)]
        earlier |= {match.result: match for match in matches}


def _extended(match: Match, earlier: Mapping[Value, Match], disabled: Collection[str]) -> list[Match]:
    """The match, and every combination of its extensions: first at its end, then in front of it."""
    extensions: tuple[Callable[[Norm], Iterator[Match]], ...] = (
        gate.extend_after, rope.extend, quant.extend, gate.extend_before, lambda norm: add.extend(norm, earlier),
    )  # fmt: skip
    matches = [match]
    for extend in extensions:
        grown = [new for old in matches if isinstance(old, Norm) and not old.variant.axes for new in extend(old)]
        matches += [
            new for new in grown if (Counter(new.patterns) - Counter(match.patterns)).keys().isdisjoint(disabled)
        ]
    return matches
