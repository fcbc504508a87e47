"""The rotary embedding: after a per-head RMSNorm, or by itself if it is written with complex numbers.

before:  n = rms_norm(q).transpose(1, 2); y = n * cos + rotate_half(n) * sin
after:   y = vendorfuse.rope(q, cos, sin)

Inductor has no code for complex numbers, and makes three passes in fp32. A real rotation alone it does in one.
"""

from collections.abc import Iterator
from dataclasses import replace

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import narrowed, walk_back, walk_forward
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


def of_heads(norm: NormMatch) -> Match | None:
    """The norm and the transposes after it, as a call of the rope op that rotates nothing."""
    norm, width = rms_norm.in_its_own_shape(norm), hint(norm.result.shape[-1])
    if not rms_norm.is_bare(norm, dims=1) or not 2 <= width <= MAX_HEAD_WIDTH:
        return None
    reshaped = [v for v in walk_forward(norm.result, lambda v: v.is_reshape) if same_shape(v.shape, norm.result.shape)]
    result, permutation = transposed(reshaped[-1])
    roundings = norm.config_with(roundings_at("result", norm.result)).roundings
    config = RopeConfig(half=width // 2, permutation=permutation, offset=norm.config.offset, roundings=roundings)
    args = RopeArgs(norm.args.x, weight=norm.args.weight, eps=norm.args.eps)
    return Match(norm.patterns, config, args, norm.anchor, result).including(norm)


def transposed(heads: Value, permutation: tuple[int, ...] | None = None) -> tuple[Value, tuple[int, ...] | None]:
    """After the transposes that leave a head's columns last; and what they make of this permutation."""
    last = len(heads.shape) - 1
    _, *transposes = steps = walk_forward(heads, lambda v: v.permutation is not None and v.permutation[-1] == last)
    for transpose in transposes:
        permutation = tuple((permutation or range(last + 1))[dim] for dim in transpose.permutation or ())
    return steps[-1], permutation


def with_rotation(heads: Match, config: RopeConfig) -> Match | None:
    """A match that has taken in the rotation of its result. `config` is its own so far."""
    turn = rotation.after(heads.result)
    if not turn or not turn.is_closed or turn.cos.requires_grad or turn.sin.requires_grad:
        return None
    result = narrowed(turn.result)
    return heads.including(
        turn,
        patterns=(*heads.patterns, NAME),
        config=replace(
            config, dtype=dtype_name(result.dtype), order=dim_order(result.tensor), half=turn.half,
            roundings=tuple(sorted({*config.roundings, *turn.roundings})),
            interleaved=turn.interleaved, matrices=turn.matrices,
        ),
        args=heads.args._replace(cos=turn.cos, sin=None if turn.sin.dtype.is_complex else turn.sin),
        result=result,
        # Inductor's kernels for a rotation take several times what their bytes need, more than a copy after ours.
        loses_to_user_fusion=False,
    )  # fmt: skip


def _extend(norm: NormMatch, earlier: Earlier) -> Iterator[Match]:
    heads = of_heads(norm)
    if heads and isinstance(heads.config, RopeConfig) and (match := with_rotation(heads, heads.config)):
        yield match


def _without_norm(as_complex: Value) -> Match | None:
    """From the earliest value that has the heads' shape, so that the op reads them before their cast."""
    config = RopeConfig(normed=False)
    for x in reversed(walk_back(as_complex.operands[0], lambda v: v.is_reshape or v.is_exact_cast)):
        if x.fx_nodes and x.shape and 2 <= hint(x.shape[-1]) <= MAX_HEAD_WIDTH:
            match = with_rotation(Match((), config, RopeArgs(x), as_complex, x), config)
            if match and as_complex in match.interior:
                return match
    return None


PATTERN = Pattern(NAME, anchors=("view_as_complex",), match=_without_norm, extend=of_norms(_extend))
