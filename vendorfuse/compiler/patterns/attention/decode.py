"""Attention of a few new tokens, with their norms, their rotation and their write to the cache.

before:  keys.index_copy_(2, position, rope(k)); values.index_copy_(2, position, v)
         y = scaled_dot_product_attention(rope(q), repeat(keys), repeat(values), mask)
after:   y = vendorfuse.attention(q, key_cache=keys, value_cache=values, k=k, v=v, ...)
"""

from collections.abc import Iterator

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import SDPA
from vendorfuse.compiler.patterns.attention import cache, heads, sdpa, written
from vendorfuse.compiler.patterns.attention.match import NAME, AttentionMatch, Phase, UnsupportedError
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.patterns.pattern import Earlier
from vendorfuse.lowering.ops.attention.config import MAX_TOKENS, MAX_WIDTH
from vendorfuse.torch_compat.sizes import Size, hint, is_static, statically_known_true


def match_at(anchor: Value) -> Match | Miss | None:
    if anchor.requires_grad:
        return None
    try:
        match = (sdpa if anchor.op == SDPA else written).read(anchor, Phase(_has_few_tokens))
    except UnsupportedError as error:
        return Miss(NAME, str(error), anchor)
    reason = match and _why_not(match)
    return Miss(NAME, reason, anchor) if reason else match


def _has_few_tokens(tokens: Size, slots: Size) -> bool:
    """One key leaves nothing to attend to."""
    return is_static(tokens) and 0 < hint(tokens) <= MAX_TOKENS and hint(slots) > 1


def _why_not(match: AttentionMatch) -> str | None:
    if match.anchor.args.get("is_causal", False) is not False:
        return "it is causal from the first key"
    if sdpa.rounds_its_mask(match):
        return "its mask is cast to 16 bits"
    if max(match.config.axes.width, match.config.axes.value_width) > MAX_WIDTH:
        return f"its heads are more than {MAX_WIDTH} wide"
    for name, column in (("keys", "d"), ("values", "e")):
        rows = match.operands[name]
        dim = next(index for index, dim in enumerate(rows.dims) if column in dim)
        if not (rows.dims[dim].endswith(column) and statically_known_true(rows.value.tensor.stride(dim) == 1)):
            return "the columns of its keys or values are not contiguous"
    return None


def extend(match: Match, earlier: Earlier) -> Iterator[Match]:
    """Each step that is taken makes another candidate, in case the next cannot be."""
    if not isinstance(match, AttentionMatch):
        return
    yield from heads.with_prologues(match, earlier, sides=("q",))
    if writing := cache.with_write(match):
        yield writing
        yield from heads.with_prologues(writing, earlier, sides=("q", "k"))
