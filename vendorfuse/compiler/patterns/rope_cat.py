"""The per-head norms of two streams of tokens, their concatenation, and the rotary embedding if one follows.

before:  y = rotate(cat([rms_norm(text, w), rms_norm(image, w2)], 1), cos, sin)
after:   y = vendorfuse.concatenated_rope(text, image, cos, sin, w, w2)
"""

from collections.abc import Iterator
from dataclasses import replace

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import SDPA, AtenView, storages
from vendorfuse.compiler.ir.walk import walk_back, walk_forward
from vendorfuse.compiler.patterns import rope
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.rope.config import RopeCatArgs, RopeCatConfig, RopeConfig
from vendorfuse.torch_compat.sizes import is_static

NAME = "cat"
TOKENS_FIRST = (0, 2, 1, 3)  # of [batch, heads, tokens, width]


class _CatMatch(Match):
    def with_consumers(self, view: AtenView) -> Match:
        """Attention's result lies in memory as its queries do. With the tokens first, its heads merge with no copy."""
        assert isinstance(self.config, RopeCatConfig)
        merged = _merged_heads(self.result) if self.patterns[-1] == NAME else None
        if not merged or (merged.requires_grad and _may_be_updated(merged, view)):  # attention saves its result
            return self
        config = replace(self.config, rope=replace(self.config.rope, order=TOKENS_FIRST))
        return replace(self, config=config, keeps_own_strides=True)


def _extend(norm: NormMatch, earlier: Earlier) -> Iterator[Match]:
    """At the later of the two norms."""
    own = rope.of_heads(norm)
    if not own or [user.op for user in own.result.users] != ["cat"]:
        return
    (cat,) = own.result.users
    streams = [own if part is own.result else _stream(part, earlier) for part in cat.operands]
    first, second = streams if len(streams) == 2 else (None, None)
    if not (first and second) or first is second or (first.config, first.args.eps) != (second.config, second.args.eps):
        return
    config, rank = own.config, len(cat.shape)
    assert isinstance(config, RopeConfig)
    if (dim := cat.args["dim"] % rank) == rank - 1:
        return
    joined = _CatMatch(
        (*first.patterns, *second.patterns, NAME),
        RopeCatConfig(replace(config, dtype=dtype_name(cat.dtype), order=dim_order(cat.tensor)), dim),
        RopeCatArgs.of(first.args, second.args), first.anchor, cat,
        merged_anchors=(second.anchor,), assumed_sizes=tuple(n for n in cat.shape[-1:] if not is_static(n)),
    ).including(first).including(second)  # fmt: skip
    yield joined

    heads, since_cat = rope.transposed(cat)
    _, permutation = rope.transposed(cat, config.permutation)
    if turned := rope.with_rotation(replace(joined, result=heads), replace(config, permutation=permutation)):
        assert isinstance(turned.config, RopeConfig)
        yield replace(turned, config=RopeCatConfig(turned.config, since_cat.index(dim) if since_cat else dim))


def _merged_heads(cat: Value) -> Value | None:
    """The copy that merges the heads of an attention, if these are its queries and nothing else."""
    if [user.op for user in cat.users] != [SDPA] or len(cat.shape) != 4 or cat.users[0].operands.count(cat) != 1:
        return None
    attention, *steps = walk_forward(cat.users[0], lambda v: v.permutation == TOKENS_FIRST or v.op == "clone")
    is_copied = [step.op == "clone" for step in steps] == [False, True] and steps[1].tensor.is_contiguous()
    if attention.args["query"] is cat and is_copied and steps[1].node.target in ("reshape", "contiguous", "flatten"):
        return next((step for step in walk_forward(steps[1], lambda v: v.is_reshape) if step.fx_nodes), None)
    return None


def _may_be_updated(value: Value, view: AtenView) -> bool:
    """In place: by the graph, or by its caller."""
    (output,) = value.node.graph.find_nodes(op="output")
    returned = {storage for node in output.all_input_nodes for storage in storages(node)}
    return bool(view.writes_after(value) or returned.intersection(storages(value.fx_nodes[0])))


def _stream(part: Value, earlier: Earlier) -> Match | None:
    """The norm that ends in this part of a concatenation, if nothing else reads it."""
    norm = next(filter(None, map(earlier.get, walk_back(part, lambda v: v.is_reshape or bool(v.permutation)))), None)
    heads = rope.of_heads(norm) if isinstance(norm, NormMatch) and not norm.config.axes else None
    return heads if heads and heads.result is part and len(part.users) == 1 else None


PATTERN = Pattern(NAME, extend=of_norms(_extend))
