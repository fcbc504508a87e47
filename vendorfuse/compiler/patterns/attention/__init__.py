"""Attention of a few new tokens, with their norms, their rotation and their write to the cache.

    before:  keys.index_copy_(2, position, rope(k)); values.index_copy_(2, position, v)
             y = scaled_dot_product_attention(rope(q), repeat(keys), repeat(values), mask)
    after:   y = vendorfuse.attention(q, key_cache=keys, value_cache=values, k=k, v=v, ...)

`axes` follows a tensor through views. `sdpa` and `written` read the two spellings, and `cache` and `heads` extend
what they find. `prompt` is for any number of tokens, and has no kernel of ours.
"""

from collections.abc import Iterator

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import SDPA
from vendorfuse.compiler.patterns.attention import cache, heads, prompt, sdpa, written
from vendorfuse.compiler.patterns.attention.match import NAME, AttentionMatch, UnsupportedError
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern


def _match(anchor: Value) -> Match | Miss | None:
    if anchor.requires_grad:
        return None
    try:
        return (sdpa if anchor.op == SDPA else written).read(anchor)
    except UnsupportedError as error:
        return Miss(NAME, str(error), anchor)


def _extend(match: Match, earlier: Earlier) -> Iterator[Match]:
    """Each step that is taken makes another candidate, in case the next cannot be."""
    if not isinstance(match, AttentionMatch):
        return
    yield from heads.with_prologues(match, earlier, sides=("q",))
    if writing := cache.with_write(match):
        yield writing
        yield from heads.with_prologues(writing, earlier, sides=("q", "k"))


PATTERN = Pattern(NAME, anchors=(SDPA, "_softmax"), match=_match, extend=_extend, combine=prompt.find)
