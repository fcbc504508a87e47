"""The rotation of q and of the new keys, and the RMSNorm of each head before that."""

import dataclasses
from collections.abc import Iterator

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import walk_forward
from vendorfuse.compiler.patterns import rope, rotation
from vendorfuse.compiler.patterns.attention.axes import Operand
from vendorfuse.compiler.patterns.attention.match import NAME, AttentionMatch
from vendorfuse.compiler.patterns.match import roundings_at
from vendorfuse.compiler.patterns.norm import rms as rms_norm
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.pattern import Earlier
from vendorfuse.lowering.ops.attention.config import HeadConfig


def with_prologues(match: AttentionMatch, earlier: Earlier, sides: tuple[str, ...]) -> Iterator[AttentionMatch]:
    """With the rotations of these sides, and then with their norms too."""
    for step in (_with_rotation, _with_norm):
        before = match
        for side in sides:
            match = step(match, side, earlier) or match
        if match is not before:
            yield match


def _sources(match: AttentionMatch, side: str) -> list[Operand]:
    """Of the heads that the match takes so far, if it alone reads them."""
    sources = match.sizes.sources(match.operands[side])
    return [source for source in sources if source.dims[-1:] == ("d",) and _is_private(match, source)]


def _is_private(match: AttentionMatch, source: Operand) -> bool:
    return len(source.value.users) == 1 or match.interior.issuperset(source.value.users)


def _with_rotation(match: AttentionMatch, side: str, earlier: Earlier) -> AttentionMatch | None:
    sources = _sources(match, side)
    turn = rotation.before(sources[-1].value) if sources else None
    if not (turn and turn.is_closed) or turn.matrices:
        return None
    dims = sources[-1].dims
    heads = match.sizes.sources(Operand(turn.head, dims), own=turn.region)
    head = match.sizes.earliest(
        source for source in heads if all(map(source.has, "".join(dims)))
    )  # none before an expand
    tables = {name: _table(match, table, dims) for name, table in (("cos", turn.cos), ("sin", turn.sin))}
    if not (head and tables["cos"] and tables["sin"] and same_shape(turn.cos.shape, turn.sin.shape)):
        return None
    if "cos" in match.operands:  # the kernel has one pair of tables
        is_alike = (turn.half, turn.interleaved) == (match.config.q.half, match.config.interleaved)
        if not (is_alike and all(_is_same(match.operands[name], table) for name, table in tables.items())):
            return None
        tables = {}
    config = HeadConfig(half=turn.half, roundings=turn.roundings + roundings_at("sum", turn.result))
    match = match.with_operands({side: head, **tables}, interleaved=turn.interleaved, **{side: config})
    anchors = *match.merged_anchors, *(value for value in turn.region if value.op in rope.PATTERN.anchors)
    return match.including(turn, patterns=_with_pattern(match, rope.NAME), merged_anchors=anchors)


def _table(match: AttentionMatch, table: Value, head_dims: tuple[str, ...]) -> Operand | None:
    """If all heads share it. Its last dim stands for their columns, though it may be shorter."""
    leading = list(zip(head_dims[len(head_dims) - len(table.shape) : -1], table.shape))
    dims = tuple("" if match.sizes.fits("", size) else dim for dim, size in leading)
    operand = Operand(table, (*dims, "d"))
    return operand if operand.can_be_passed and set("".join(dims)) <= set("bt") else None


def _is_same(a: Operand, b: Operand | None) -> bool:
    return b is not None and a.dims == b.dims and rotation.is_same_view(a.value, b.value)


def _with_norm(match: AttentionMatch, side: str, earlier: Earlier) -> AttentionMatch | None:
    given = match.operands[side]
    casts = walk_forward(given.value, lambda value: value.is_cast)  # the norm's match may end in one
    norm = next(filter(None, map(earlier.get, casts)), None)
    if not (isinstance(norm, NormMatch) and given.dims[-1:] == ("d",) and _is_private(match, given)):
        return None
    norm = rms_norm.in_its_own_shape(norm)
    x = Operand(norm.args.x, given.dims)
    weight = norm.args.weight and match.sizes.broadcast(norm.args.weight, given.dims)
    if not (rms_norm.is_bare(norm, dims=1) and x.can_be_passed):
        return None
    if norm.args.weight and not (weight and "".join(weight.dims) == "d"):
        return None
    head = getattr(match.config, side)
    roundings = norm.config_with(roundings_at("result", norm.result) + head.roundings).roundings
    head = dataclasses.replace(head, eps=norm.args.eps, offset=norm.config.offset, roundings=roundings)
    match = match.with_operands({side: x, f"{side}_weight": weight}, **{side: head})
    anchors = *match.merged_anchors, norm.anchor
    return match.including(norm, patterns=_with_pattern(match, rms_norm.NAME), merged_anchors=anchors)


def _with_pattern(match: AttentionMatch, name: str) -> tuple[str, ...]:
    return tuple(each for each in (rms_norm.NAME, rope.NAME, NAME) if each == name or each in match.patterns)
