"""Whether a match would keep Inductor from a fusion that is worth more than ours.

A memory-bound op costs what it reads and writes, and Inductor's own kernels come within 10% to 30% of that. So one more
trip through memory, for a neighbour that Inductor would have fused, loses. When we expect the same speed, ours is used.
"""

import math
from collections.abc import Collection, Iterator

from vendorfuse.compiler.ir.value import Value, count, feeds_matmul
from vendorfuse.compiler.ir.walk import subgraph, uncopied, walk_back
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.lowering.args import QUANTIZED, Role, with_role
from vendorfuse.lowering.layout import is_transposed
from vendorfuse.torch_compat.dynamo import saves_only_matmuls
from vendorfuse.torch_compat.inductor import fuses_into_matmuls
from vendorfuse.torch_compat.sizes import depends_on_data, hint, statically_known_true

# From here up, Inductor's norm of a transposed tensor takes over twice what its bytes need. On an H200: 30 us against
# 10 at 12544x768, 34 against 15 at 4096x1536, and 96 against 15 at 12000x1280.
MIN_TRANSPOSED_WIDTH, MIN_TRANSPOSED_COUNT = 768, 4096 * 1024

_LOOKUPS = ("embedding", "index", "index_select", "gather")
_FUSED_BY_INDUCTOR = (
    *_LOOKUPS, "_to_copy", "convert_element_type", "clone", "copy", "cat", "stack", "constant_pad_nd", "repeat",
    "flip", "roll", "glu", "native_dropout", "index_put", "index_copy", "sum", "mean", "amax", "amin", "max", "min",
    "var", "var_mean", "linalg_vector_norm", "native_layer_norm", "_softmax", "_log_softmax", "mse_loss",
)  # fmt: skip


def why_slower(match: Match, stored: Collection[Value], options: Options) -> str | None:
    """`stored` holds the values that earlier fused ops leave in memory."""
    if match.op.autotuning and any(map(depends_on_data, match.result.shape)):
        return "its size depends on data"
    return (
        _why_weights_cost_more(match, options)
        or _why_computed_again(match)
        or _why_transposing_costs_more(match, stored)
        or _why_fused_earlier(match, stored, options)
        or _why_fused_later(match)
    )


def _why_weights_cost_more(match: Match, options: Options) -> str | None:
    if not (weights := with_role(match.args, Role.WEIGHT)):
        return None
    if match.trains and saves_only_matmuls(match.anchor.node.graph):
        return "selective checkpointing would save a matmul's result, but compute ours again"
    # Llama-8B's decode with int8 weights that are cast, under coordinate_descent_tuning: 2.4 times slower on an H200.
    computed = [source for source in map(_producer, weights) if _is_fusible(source)]
    is_one_row = statically_known_true(math.prod(match.args[0].shape[:-1]) == 1)
    if computed and fuses_into_matmuls(options.inductor, is_one_row):
        return f"Inductor would fuse the `{computed[0].op}` that computes its weight, and never store the weight"
    if weights[0].dtype in QUANTIZED and fuses_into_matmuls(options.inductor, one_row=False) and not is_one_row:
        return "Inductor may unpack its weight inside a matmul of its own, against which ours is not timed"
    return None


def _why_computed_again(match: Match) -> str | None:
    for value in match.interior.difference(match.results, match.writes):
        is_needed = not match.interior.issuperset(value.users)
        if is_needed and subgraph([*match.inputs, *match.results], value) & {match.anchor, *match.merged_anchors}:
            return f"Inductor would compute it again for another reader of its `{value.op}`"
    if any(value.overwrites_visible for value in match.interior.difference(match.writes)):
        return "Inductor would repeat its in-place update, which is visible outside it"
    return None


def _why_transposing_costs_more(match: Match, stored: Collection[Value]) -> str | None:
    """A copy costs the first norm of a transposed stream one more pass over it. The norms after it gain."""
    if not match.untransposes:
        return None
    sums = [value for value in match.side_results if is_transposed(value.tensor)]
    readers = (user for value in sums for user in _real_users(value) if user not in match.interior)
    if not all(map(_is_fusible, readers)):
        return "its sum is needed in memory with eager's strides, which are transposed"
    is_large = hint(match.result.shape[-1]) >= MIN_TRANSPOSED_WIDTH and count(match.result) >= MIN_TRANSPOSED_COUNT
    if _copies_terms(match, stored) and not (sums and is_large):
        return "the normalised axis is not innermost in memory, and a copy would not pay"
    return None


def _copies_terms(match: Match, stored: Collection[Value]) -> bool:
    terms = with_role(match.args, Role.ACTIVATION)
    return match.untransposes and any(is_transposed(term.tensor) and uncopied(term) not in stored for term in terms)


def _why_fused_earlier(match: Match, stored: Collection[Value], options: Options) -> str | None:
    activations = [] if _copies_terms(match, stored) else with_role(match.args, Role.ACTIVATION)
    for value in activations:
        source = _producer(value)
        # If the user has disabled the pattern for that op, the others are still wanted.
        if source in stored or source.op in options.disable or not _is_fusible(source):
            continue
        size = min(hint(source.local.numel()), hint(value.local.numel()))
        is_large = size >= max(hint(other.local.numel()) for other in activations)
        # Of a source that is read in pieces, Inductor computes each piece where it is read.
        piece = walk_back(value, lambda v: _is_free(v) and count(v) >= count(v.operands[0]))[-1]
        readers = {*_real_users(piece), *(user for user in _real_users(source) if not _is_fusible(user))}
        has_other_users = not match.interior.issuperset(readers)
        is_stored_anyway = has_other_users and (match.adds_residual or source.op in _LOOKUPS)
        if is_large and not is_stored_anyway:
            return f"Inductor would fuse it with the `{source.op}` before it"
    return None


def _why_fused_later(match: Match) -> str | None:
    for result in match.main_results if match.loses_to_user_fusion else ():
        users = list(_real_users(result))
        is_stored_anyway = any(feeds_matmul(user) and (match.folds_cast or not user.is_cast) for user in users)
        if not is_stored_anyway and (fusible := list(filter(_is_fusible, users))):
            return f"Inductor would fuse it with the `{fusible[0].op}` after it"
    return None


def _is_fusible(value: Value) -> bool:
    return value.is_pointwise or value.op in _FUSED_BY_INDUCTOR


def _is_free(value: Value) -> bool:
    return value.is_view or value.is_idle_copy


def _producer(value: Value) -> Value:
    return walk_back(value, _is_free)[-1]


def _real_users(value: Value) -> Iterator[Value]:
    waiting = value.users[::-1]
    while waiting:
        user = waiting.pop()
        if _is_free(user):
            waiting += user.users[::-1]
        else:
            yield user
