"""Whether a match is expected to lose to Inductor.

These ops cost what they read and write, and Inductor's own kernels come within 10% to 30% of that.
So one more trip through memory, for a neighbour that Inductor would have fused, loses. Ties are ours.
"""

from collections.abc import Collection, Iterable, Iterator

from vendorfuse.compiler.patterns import add, rope
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.readers import feeds_matmul
from vendorfuse.compiler.values import Value, between, chain
from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat import hint

_LOOKUPS = ("embedding", "index", "index_select", "gather")
_FUSED_BY_INDUCTOR = (
    *_LOOKUPS, "_to_copy", "convert_element_type", "clone", "copy", "cat", "stack", "constant_pad_nd", "repeat",
    "flip", "roll", "glu", "native_dropout", "index_put", "index_copy", "sum", "mean", "amax", "amin", "max", "min",
    "var", "var_mean", "linalg_vector_norm", "native_layer_norm", "_softmax", "_log_softmax", "mse_loss",
)  # fmt: skip


def why_slower(match: Match, target: Target, stored: Collection[Value], disabled: Collection[str]) -> str | None:
    """`stored` holds the values that earlier fused ops leave in memory."""
    for value in match.interior.difference(match.results):
        is_needed = not match.interior.issuperset(value.readers)
        if is_needed and between([*match.inputs, *match.results], value).intersection([match.anchor, *match.absorbed]):
            return f"Inductor would compute it again for another reader of its `{value.op}`"
    if any(value.overwrites_visible for value in match.interior):
        return "Inductor would repeat its in-place update, which is visible outside it"
    for value in match.streams:
        source = chain(value, _is_free)[-1]
        is_switched_off = source.op == "add" and add.NAME in disabled
        if source not in stored and not is_switched_off and _blocks_producer(match, source):
            return f"Inductor would fuse it with the `{source.op}` before it"
    return why_fused_later(match) or match.variant.why_slow(target, [value.tensor for value in match.streams])


def why_unstored(match: Match, value: Value) -> str | None:
    """Why an input would be in memory only for the match's sake."""
    source = chain(value, _is_free)[-1]
    if _is_fusible(source) and match.interior.issuperset(_real_readers(source)):
        return f"Inductor would fuse it with the `{source.op}` before it"
    return None


def why_weight_unstored(weights: Iterable[Value]) -> str | None:
    """For a matmul into which Inductor would fuse what computes its weight, such as a cast or a gather."""
    for weight in weights:
        source = chain(weight, _is_free)[-1]
        if _is_fusible(source):
            return f"Inductor would fuse the `{source.op}` that computes its weight, and never store the weight"
    return None


def why_fused_later(match: Match) -> str | None:
    readers = list(_real_readers(match.result))
    serves_cast = match.variant.dtype != dtype_name(match.result.dtype)
    is_stored_anyway = any(feeds_matmul(reader) and (serves_cast or not reader.is_cast) for reader in readers)
    # Inductor's kernels for a rotation take several times what their bytes need, more than a copy after ours.
    if not is_stored_anyway and rope.NAME not in match.patterns:
        for reader in filter(_is_fusible, readers):
            return f"Inductor would fuse it with the `{reader.op}` after it"
    return None


def _is_fusible(value: Value) -> bool:
    return value.is_pointwise or value.op in _FUSED_BY_INDUCTOR


def _is_free(value: Value) -> bool:
    """A view, or a copy that changes nothing and that Inductor drops."""
    if value.op == "clone":
        return list(map(hint, value.tensor.stride())) == list(map(hint, value.operands[0].tensor.stride()))
    return value.is_view


def _blocks_producer(match: Match, source: Value) -> bool:
    if not _is_fusible(source) or hint(source.local.numel()) < max(hint(v.local.numel()) for v in match.streams):
        return False
    # A residual or a lookup that others read is stored anyway.
    has_other_readers = not match.interior.issuperset(_real_readers(source))
    return not (has_other_readers and (add.NAME in match.patterns or source.op in _LOOKUPS))


def _real_readers(value: Value) -> Iterator[Value]:
    waiting = value.readers[::-1]
    while waiting:
        reader = waiting.pop()
        if _is_free(reader):
            waiting += reader.readers[::-1]
        else:
            yield reader
