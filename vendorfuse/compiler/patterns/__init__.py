"""The patterns, and the search for them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns import attention, experts, linear, quick_gelu, rope, rope_cat, rope_pair, vector_norm
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.patterns.norm import gate, layer, modulation, normalize, quant, residual, rms
from vendorfuse.compiler.patterns.pattern import Pattern

# Extensions apply in this order: first at a match's end, then in front of it.
PATTERNS: list[Pattern] = [
    vector_norm.PATTERN,
    rms.PATTERN,
    layer.PATTERN,
    quick_gelu.PATTERN,
    normalize.PATTERN,
    gate.AFTER,
    rope.PATTERN,
    rope_cat.PATTERN,
    quant.PATTERN,
    gate.BEFORE,
    modulation.PATTERN,
    residual.PATTERN,
    attention.PATTERN,
    rope_pair.PATTERN,
    linear.PATTERN,
    experts.PATTERN,
    linear.DEQUANT,
    linear.LOW_RANK,
]


def names() -> list[str]:
    return list(dict.fromkeys(pattern.name for pattern in PATTERNS))


def find(view: AtenView, disabled: Collection[str]) -> tuple[list[Match], list[Miss]]:
    """Every match, however they overlap, and the near misses of the anchors that have none."""
    by_anchor = defaultdict(list)
    for pattern in PATTERNS:
        for op in pattern.anchors:
            by_anchor[op].append(pattern.match)

    matches: list[Match] = []
    misses: list[Miss] = []
    earlier: dict[Value, Match] = {}
    for value in view.values:
        found = [match(value) for match in by_anchor.get(str(value.op), ())]
        own = [new for match in found if isinstance(match, Match) for new in _extended(match, earlier, disabled)]
        misses += [miss for miss in found if isinstance(miss, Miss) and not own]
        matches += own
        earlier |= {match.result: match for match in own if len(match.patterns) == 1}

    at_anchors = tuple(matches)
    for pattern in PATTERNS:
        if pattern.name not in disabled:
            combined = list(pattern.combine(view, at_anchors))
            matches += (new for new in combined if isinstance(new, Match) and set(new.patterns).isdisjoint(disabled))
            misses += (miss for miss in combined if isinstance(miss, Miss) and miss.pattern not in disabled)
    return matches, misses


def _extended(match: Match, earlier: Mapping[Value, Match], disabled: Collection[str]) -> list[Match]:
    """The match, and every combination of its extensions."""
    matches = [match]
    for pattern in PATTERNS:
        grown = [new for old in matches for new in pattern.extend(old, earlier)]
        matches += [
            new for new in grown if (Counter(new.patterns) - Counter(match.patterns)).keys().isdisjoint(disabled)
        ]
    return matches
