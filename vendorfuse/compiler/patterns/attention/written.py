"""Attention written out: a product, the steps on its scores, a softmax, and a product."""

import math
from dataclasses import dataclass, field

import torch

from vendorfuse.compiler.ir.constants import rounded, scalar
from vendorfuse.compiler.ir.value import FLOATS, Value, constant, reduced_dims, same_shape, scaling
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.compiler.patterns.attention.axes import Dims, Operand, Sizes
from vendorfuse.compiler.patterns.attention.match import (
    AttentionMatch,
    Phase,
    UnsupportedError,
    described,
    group_sizes,
    leading_dims,
    required,
)
from vendorfuse.lowering.ops.attention.config import Masking
from vendorfuse.torch_compat.sizes import hint, statically_known_true

MAX_STEPS = 24  # between the first product and the softmax
_TERMS = ("add", "masked_fill", "where")
_CARRY = ("cat", "masked_fill", "_to_copy", "clone", "_softmax")  # pass scores on, as views and pointwise ops do


@dataclass
class _Term:
    """A tensor that is added to the scores or, if it is boolean, that chooses between them and a number."""

    value: Value
    fill: float | None = None
    inverted: bool = False


@dataclass
class _Scores:
    """The steps from the first product to the softmax."""

    masked: Value  # without the sinks
    sinks: Value | None = None
    sinks_first: bool = False
    terms: list[_Term] = field(default_factory=list)  # the last comes first
    cap: float | None = None
    scale: float = 1.0
    unscaled: Value | None = None  # the product, in the shape of the scores


def read(softmax: Value, phase: Phase) -> AttentionMatch | None:
    shape = softmax.shape
    if len(shape) < 3 or reduced_dims(softmax) != (len(shape) - 1,) or not _follows_product(softmax):
        return None
    if not _leads_to_product(softmax) or not phase.takes(shape[-2], shape[-1]):
        return None
    scores = _without_sinks(softmax)
    _read_steps(scores)
    shape = scores.masked.shape
    sizes, leading, heads = leading_dims(shape[:-2], shape[-2], shape[-1], phase)
    for group in group_sizes(heads) if "hg" in leading else [sizes.of["g"]]:
        sizes.of |= {"h": heads // group, "g": group}
        if match := _with_group(softmax, scores, sizes, sizes.dims(*leading, "t", "s")):
            return match
    raise UnsupportedError("its products do not pair each query with the keys and values of one head")


def _follows_product(value: Value) -> bool:
    reached = {value}
    for _ in range(MAX_STEPS):
        if any(step.op == "bmm" for step in reached):
            return True
        reached = {operand for step in reached for operand in _carried(step)}
    return False


def _carried(step: Value) -> list[Value]:
    """The operands that may be scores: the largest of its floats."""
    if not (step.is_pointwise or step.is_view or step.op in _CARRY):
        return []
    counts = {operand: hint(operand.tensor.numel()) for operand in step.operands if operand.dtype in FLOATS}
    return [operand for operand, count in counts.items() if count == max(counts.values())]


def _leads_to_product(value: Value) -> bool:
    passing = (user for user in value.users if user.is_view or user.is_reshape or user.is_cast)
    return any(user.op == "bmm" for user in value.users) or any(map(_leads_to_product, passing))


def _widened(value: Value) -> Value:
    return walk_back(value, lambda v: v.is_exact_cast or v.op == "clone")[-1]


def _without_sinks(softmax: Value) -> _Scores:
    """And without a subtraction of each row's largest, which changes nothing."""
    value, last = _widened(softmax.operands[0]), (len(softmax.shape) - 1,)
    if value.op == "sub" and len(value.operands) == 2 and constant(value.args["alpha"]) == 1:
        source, top = value.operands
        is_top = top.op in ("max", "amax") and top.operands == [source] and not top.output and top.args.get("keepdim")
        if is_top and reduced_dims(top) == last:
            value = _widened(source)
    if value.op != "cat":
        return _Scores(_by_head(value))
    is_sink = [statically_known_true(operand.shape[-1] == 1) for operand in value.operands]
    if sorted(is_sink) != [False, True] or (value.args["dim"] % len(value.shape),) != last:
        raise UnsupportedError("its scores are joined from several parts")
    return _Scores(value.operands[is_sink.index(False)], value.operands[is_sink.index(True)], sinks_first=is_sink[0])


def _by_head(scores: Value) -> Value:
    """A model that joins its batch and its heads for `bmm` takes them apart for the mask, and joins them again."""
    source = walk_back(scores, lambda v: v.is_reshape)[-1]
    is_joined = (len(scores.shape), len(source.shape)) == (3, 4) and same_shape(scores.shape[1:], source.shape[2:])
    return source if is_joined and source.op in _TERMS else scores


def _read_steps(scores: _Scores) -> None:
    value = _widened(scores.masked)
    while not (value.op == "bmm" or value.is_view):
        if factor := scaling(value):
            scores.scale, source = scores.scale * factor, value.operands[0]
        elif value.op == "tanh" and scores.cap is None:
            scores.cap, scores.scale, source = scores.scale, 1.0, value.operands[0]
        elif value.op in _TERMS and scores.cap is None:
            source, term = _term(value)
            if term.fill is None and scores.scale != 1:
                raise UnsupportedError("its scores are scaled after a tensor is added to them")
            term.fill = term.fill and term.fill * scores.scale
            scores.terms.append(term)
        else:
            raise UnsupportedError(f"its scores go through a `{value.op}` that is no scale, cap or mask")
        if not same_shape(source.shape, value.shape):
            raise UnsupportedError("its mask has more elements than its scores")
        value = _widened(source)
    scores.unscaled = value


def _term(step: Value) -> tuple[Value, _Term]:
    """The scores before this step, and what it does to them."""
    args = step.args
    if step.op == "add":
        if len(step.operands) != 2 or constant(args["alpha"]) != 1 or not all(v.dtype in FLOATS for v in step.operands):
            raise UnsupportedError("something other than a tensor of floats is added to its scores")
        source, term = sorted(step.operands, key=_follows_product, reverse=True)
        return source, _Term(term)
    if step.op == "masked_fill":
        source, mask, fill, inverted = args["self"], args["mask"], args["value"], True
    elif _number(args["other"], step) is None:
        source, mask, fill, inverted = args["other"], args["condition"], args["self"], True
    else:
        source, mask, fill, inverted = args["self"], args["condition"], args["other"], False
    if (number := _number(fill, step)) is None or not isinstance(source, Value):
        raise UnsupportedError("its mask fills the scores with a tensor, or with no number of float32")
    while mask.op in ("bitwise_not", "logical_not") and mask.operands[0].dtype == torch.bool:
        mask, inverted = mask.operands[0], not inverted
    return source, _Term(mask, number, inverted)


def _number(fill: object, step: Value) -> float | None:
    """As this step writes it: one of float32, or minus infinity."""
    number = constant(fill) if isinstance(fill, torch.SymFloat) else scalar(fill)
    number = number and rounded(number, step.dtype)
    return number if number == -math.inf else constant(number)


def _with_group(softmax: Value, scores: _Scores, sizes: Sizes, dims: Dims) -> AttentionMatch | None:
    assert scores.unscaled
    first = sizes.sources(Operand(scores.unscaled, dims))[-1]
    weights, second = _weights(softmax, scores, sizes, dims)
    if first.value.op != "bmm" or weights is None or second is None or weights.dims[2] != "s":
        return None
    sizes.of |= {"d": sizes.fixed(first.value.operands[0].shape[-1]), "e": sizes.fixed(second.shape[-1])}
    (batch, rows, columns), dtype = first.dims, second.dtype
    q, keys = map(Operand, first.value.operands, [(batch, rows, "d"), (batch, "d", columns)])
    if rows == "s":
        q, keys = keys, q
    values = Operand(second.operands[1], (weights.dims[0], "s", "e"))
    sources = {
        name: sizes.earliest(sizes.sources(operand, dtype, scales=name != "values"))
        for name, operand in (("q", q), ("keys", keys), ("values", values))
    }
    if "s" not in (rows, columns) or any(not v or (name != "q" and v.has("g")) for name, v in sources.items()):
        return None
    if "h" in rows + columns + weights.dims[1] or "b" in rows + columns + weights.dims[1]:
        return None
    is_narrow = all(v and v.value.dtype == dtype and v.scale == 1 for v in (sources["q"], sources["keys"]))
    if first.value.dtype != dtype and not (is_narrow or dtype == torch.float32):
        raise UnsupportedError("its first product is more precise than its second")

    result: Operand | None = Operand(second, sizes.dims(*weights.dims[:2], "e"))
    while result and not result.value.fx_nodes:
        result = sizes.after(result, result.value.users[0]) if len(result.value.users) == 1 else None
    if result is None:
        return None
    terms, masking = _terms(scores, sizes, dims)
    return described(softmax, sizes, sources | terms, result, scores.scale, cap=scores.cap, masking=masking)


def _weights(softmax: Value, scores: _Scores, sizes: Sizes, dims: Dims) -> tuple[Operand | None, Value | None]:
    """As the second product takes them, and that product."""
    has_sinks = scores.sinks is not None
    own = dims if len(dims) == len(softmax.shape) else sizes.reshaped(dims, softmax.shape)
    weights = None if own is None else Operand(softmax, own)
    while weights:
        if len(weights.value.users) != 1:
            raise UnsupportedError("its weights are used elsewhere too")
        user = weights.value.users[0]
        if user.op == "bmm":
            return (weights, user) if user.operands[0] is weights.value and not has_sinks else (None, None)
        if has_sinks and _drops_sinks(user, scores):
            weights, has_sinks = Operand(user, dims), False
        elif has_sinks:
            weights = Operand(user, dims) if user.is_cast or (user.is_reshape and user.op == "slice") else None
        else:
            weights = sizes.after(weights, user)
    return None, None


def _drops_sinks(user: Value, scores: _Scores) -> bool:
    if user.op != "slice" or not same_shape(user.shape, scores.masked.shape) or user.args["step"] != 1:
        return False
    return statically_known_true((user.args["start"] or 0) == int(scores.sinks_first))


def _terms(scores: _Scores, sizes: Sizes, dims: Dims) -> tuple[dict[str, Operand | None], Masking]:
    """Of two tensors that are added, the later is taken for the mask."""
    found: dict[str, Operand | None] = {}
    if scores.sinks is not None:
        found["sinks"] = sinks = required(sizes, sizes.broadcast(scores.sinks, (*dims[:-1], "")), "sink")
        if set("".join(sinks.dims)) != set(sizes.dims("hg")[0]):
            raise UnsupportedError("it does not have one sink for each head")
    if not scores.terms:
        return found, Masking()
    mask, *biases = sorted(scores.terms, key=lambda term: term.fill is None)
    if len(biases) > 1 or any(bias.fill is not None for bias in biases):
        raise UnsupportedError("it has more than one mask and one bias")
    if mask.fill is not None and mask.fill != -math.inf and constant(mask.fill) is None:
        raise UnsupportedError("its mask's fill is outside the range of float32 once it is scaled")
    for name, term in zip(("mask", "bias"), (mask, *biases)):
        found[name] = required(sizes, sizes.broadcast(term.value, dims), name)
    fill = None if mask.fill == -math.inf else mask.fill
    return found, Masking(fill, mask.inverted, bias_last=mask is not scores.terms[0])
