"""The rotary embedding after a per-head RMSNorm.

before:  n = rms_norm(q).transpose(1, 2); y = n * cos + rotate_half(n) * sin
after:   y = vendorfuse.rope(q, cos, sin)
"""

from collections.abc import Iterator

from vendorfuse.compiler.ir.value import same_shape
from vendorfuse.compiler.ir.walk import narrowed, walk_forward
from vendorfuse.compiler.patterns import rotation
from vendorfuse.compiler.patterns.match import Match, roundings_at
from vendorfuse.compiler.patterns.norm import rms as rms_norm
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.rope.config import MAX_HEAD_WIDTH, RopeArgs, RopeConfig
from vendorfuse.torch_compat.sizes import hint

NAME = "rope"


def extend(norm: NormMatch, earlier: Earlier) -> Iterator[Match]:
    norm, width = rms_norm.in_its_own_shape(norm), hint(norm.result.shape[-1])
    if not rms_norm.is_bare(norm, dims=1) or not 2 <= width <= MAX_HEAD_WIDTH:
        return
    last = len(norm.result.shape) - 1
    reshaped = [v for v in walk_forward(norm.result, lambda v: v.is_reshape) if same_shape(v.shape, norm.result.shape)]
    _, *transposes = steps = walk_forward(
        reshaped[-1], lambda v: v.permutation is not None and v.permutation[-1] == last
    )
    permutation = tuple(range(last + 1))
    for transpose in transposes:
        permutation = tuple(permutation[dim] for dim in transpose.permutation or ())

    turn = rotation.after(steps[-1])
    if not turn or turn.interleaved or not turn.is_closed or turn.cos.requires_grad or turn.sin.requires_grad:
        return
    result = narrowed(turn.result)
    roundings = norm.config_with(roundings_at("result", norm.result) + turn.roundings).roundings
    config = RopeConfig(
        dtype_name(result.dtype), dim_order(result.tensor), turn.half, permutation if transposes else None,
        norm.config.offset, roundings,
    )  # fmt: skip
    args = RopeArgs(norm.args.x, turn.cos, turn.sin, norm.args.weight, norm.args.eps)
    yield Match(
        (*norm.patterns, NAME), config, args, norm.anchor, result,
        input_aliases=(*norm.input_aliases, *turn.table_aliases),
        # Inductor's kernels for a rotation take several times what their bytes need, more than a copy after ours.
        loses_to_user_fusion=False,
        rounds_like_eager=norm.rounds_like_eager and turn.rounds_like_eager,
        assumed_sizes=(*norm.assumed_sizes, *turn.assumed_sizes),
    )  # fmt: skip


PATTERN = Pattern(NAME, extend=of_norms(extend))
