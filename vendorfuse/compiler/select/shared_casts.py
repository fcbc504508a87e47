"""Widening casts at which gradients meet.

Eager adds them there in fp32 and rounds the sum. An op that read the 16-bit tensor behind the cast would round its own
part first, and where the parts cancel, nothing but that rounding would be left.
"""

from torch import Tensor

from vendorfuse.compiler.ir.algebra import repeats
from vendorfuse.compiler.ir.trees import leaves
from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import example
from vendorfuse.compiler.ir.walk import downstream
from vendorfuse.compiler.patterns.match import Match


def inside(match: Match) -> list[Value]:
    """Those that the match reads through."""
    return [
        cast for cast in match.interior.difference(match.results)
        if _is_only_way_in(match, cast) and (match.inputs.count(cast.operands[0]) > 1 or _is_read_outside(match, cast))
    ]  # fmt: skip


def _is_only_way_in(match: Match, cast: Value) -> bool:
    """If the match reads the narrow tensor too, or a repeat of it, eager also adds rounded parts."""
    if not (cast.is_exact_cast and cast.operands[0].dtype != cast.dtype and cast.requires_grad):
        return False
    users = (user for narrow in repeats(cast.operands[0]) for user in narrow.users)
    return match.interior.intersection(users) == {cast}


def _is_read_outside(match: Match, cast: Value) -> bool:
    """Whether a gradient can reach the cast by a way that the op's results are not on."""
    computed = downstream(cast, match.interior.difference(match.results))
    outside = (user for value in computed for user in value.users if user not in match.interior)
    return any(map(_sends_gradient, outside))


def _sends_gradient(user: Value) -> bool:
    """A call that returns no tensor may keep one, as the graph's output and `setitem` do."""
    tensors = [leaf for leaf in leaves(example(user.node)) if isinstance(leaf, Tensor)]
    return not tensors or any(tensor.requires_grad for tensor in tensors)
