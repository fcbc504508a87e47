"""The residual add in front of a norm, seen through views, exact casts and inactive dropout.

    before:  h = x + residual; y = rms_norm(h)
    after:   y, h = vendorfuse.rms_norm(x, residual)

One of its terms may be a branch: scaled by a number or a weight, or with a norm of its own, as in Gemma.
Or it has a modulation's gate, and then the residual may be another such sum, as in SD3.5.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from vendorfuse.compiler.ir.value import FLOATS, Value, constant, count, is_normal, same_shape, spans_columns
from vendorfuse.compiler.ir.walk import downstream, uncast, walk_back
from vendorfuse.compiler.patterns.match import roundings_at
from vendorfuse.compiler.patterns.norm import modulation
from vendorfuse.compiler.patterns.norm import rms as rms_norm
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import Roundings, dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.norm.config import MODULATION_ARGS, ModulationConfig
from vendorfuse.torch_compat.sizes import statically_known_true

NAME = "add"


def extend(norm: NormMatch, earlier: Earlier) -> Iterator[NormMatch]:
    dims = norm.config.dims
    *steps, read = walk_back(
        norm.args.x, lambda v: v.is_exact_cast or rms_norm.keeps_rows(v, dims) or _moves_rows(v, dims)
    )
    added = read.operands[0] if read.is_cast and read.operands[0].dtype.itemsize == 4 else read
    views = tuple(step for step in reversed(steps) if not step.is_cast)
    only_reshapes = norm.config.quant or norm.side_results  # their results have no views to repeat
    if not _is_add(added) or norm.args.gate or (only_reshapes and not all(view.is_reshape for view in views)):
        return
    if any(value in earlier for value in (*steps, read, added)):
        return  # it is the bias of a LayerNorm, which would lose its kernel
    # A modulation's tensors are broadcast in the norm's shape.
    keeps_shape = all(view.is_reshape and same_shape(view.shape, added.shape) for view in views + norm.views)
    if norm.config.modulation and not (keeps_shape and {*steps, read, added}.isdisjoint(_modulating(norm))):
        return

    # An fp32 sum that only the cast reads is a narrow sum. Otherwise the norm alone sees it rounded.
    total = read if added.users == [read] else added
    # The op works in the sum's shape, so the views between the two are repeated on its result.
    summed = dataclasses.replace(
        norm, patterns=(NAME, *norm.patterns), views=() if norm.config.quant else views + norm.views,
        adds_residual=True, config=norm.config_with(
            roundings_at("sum" if read is total else "input", read),
            order=dim_order(total.tensor) if views else norm.config.order,
        ),
    )  # fmt: skip
    first, second = added.operands
    if (alpha := constant(added.args.get("alpha", 1))) == 1:
        candidates = [_with_terms(summed, first, second)]
        for term, residual in ((second, first), (first, second)):
            if term is not residual and same_shape(term.shape, added.shape):
                branches = [] if norm.config.modulation else list(_with_branch(summed, term, residual, earlier))
                can_gate = keeps_shape and modulation.can_modulate(norm)
                candidates += branches or (_with_gates(summed, term, residual, total, earlier) if can_gate else ())
    elif norm.config.modulation:
        return
    else:
        candidates = [_with_terms(summed, second, first, branch_factor=alpha)]
    for match in candidates:
        yield _storing_the_sum(match, total)


def _is_add(value: Value) -> bool:
    return (
        value.op == "add"
        and len(value.operands) == 2
        and constant(value.args.get("alpha", 1)) is not None
        and all(v.dtype in FLOATS and v.tensor.device == value.tensor.device for v in value.operands)
    )


def _moves_rows(value: Value, dims: int) -> bool:
    """A transpose that leaves the last `dims` dims alone."""
    order = value.permutation
    return order is not None and order[-dims:] == tuple(range(len(order) - dims, len(order)))


def _with_terms(norm: NormMatch, x: Value, residual: Value, weight: Value | None = None, **fields: Any) -> NormMatch:
    args = norm.args._replace(x=uncast(x), residual=uncast(residual), branch_weight=weight and uncast(weight))
    return dataclasses.replace(norm, args=args, config=norm.config_with(**fields))


def _with_branch(norm: NormMatch, term: Value, residual: Value, earlier: Earlier) -> Iterator[NormMatch]:
    steps = walk_back(term, lambda v: v.is_cast and v not in earlier)
    if any(len(step.users) > 1 for step in steps):
        return  # it is in memory anyway
    source, factor = steps[-1], 1.0
    rounding: dict[str, Any] = {"more_roundings": roundings_at("branch", *steps)}
    if source not in earlier and source.op in ("mul", "div") and source.operands[0].dtype in FLOATS:
        if len(source.operands) == 2:
            if source.op == "mul" and (parts := _tensor_and_weight(source, norm)):
                yield _with_terms(norm, parts[0], residual, parts[1], **rounding)
            return
        if not (number := constant(source.args["other"])) or not is_normal(number) or source.args.get("rounding_mode"):
            return
        factor = number if source.op == "mul" else 1 / number
        yield _with_terms(norm, source.operands[0], residual, branch_factor=factor, **rounding)
        source = source.operands[0]

    branch = earlier.get(source)
    is_own = len(source.users) == 1 and norm.config.groups == 1
    if isinstance(branch, NormMatch) and is_own and rms_norm.is_bare(branch, norm.config.dims):
        own = branch.config_with(roundings_at("result", source), dtype=None, order=None)
        both = _with_terms(
            norm, branch.args.x, residual, branch.args.weight,
            branch=own, branch_eps=branch.args.eps, branch_factor=factor, **rounding,
        )  # fmt: skip
        yield both.including(branch, patterns=branch.patterns + both.patterns, merged_anchors=(branch.anchor,))


def _tensor_and_weight(product: Value, norm: NormMatch) -> tuple[Value, Value] | None:
    """If one operand has a value for each column, or one for all."""
    weight, x = sorted(product.operands, key=lambda v: (same_shape(v.shape, product.shape), len(v.shape)))
    count = weight.tensor.numel()
    fits = spans_columns(weight, product) and (
        statically_known_true(count == 1) or statically_known_true(count == norm.span)
    )
    is_usable = all(v.dtype in FLOATS and v.tensor.device == product.tensor.device for v in (weight, x))
    return (x, weight) if fits and is_usable and same_shape(x.shape, product.shape) else None


def _modulating(norm: NormMatch) -> list[Value]:
    return [getattr(norm.args, name) for name in MODULATION_ARGS]


def _with_gates(norm: NormMatch, term: Value, residual: Value, total: Value, earlier: Earlier) -> Iterator[NormMatch]:
    if not (gated := _gated(term, earlier)):
        return
    x, gate, roundings = gated
    if not norm.config.modulation:
        if count(gate) == count(x):
            return  # any product of two tensors
        config = norm.config_with(modulation=ModulationConfig())
        norm = dataclasses.replace(norm, patterns=(*norm.patterns, modulation.NAME), config=config)
    one = _with_terms(norm, x, residual, more_roundings=roundings)
    yield (one := dataclasses.replace(one, args=one.args._replace(mod_gate=gate)))

    # The kernel rounds both adds alike.
    is_own = _is_add(residual) and len(residual.users) == 1 and not residual.overwrites_visible
    if (
        is_own
        and residual not in earlier
        and residual.dtype == total.dtype
        and constant(residual.args.get("alpha", 1)) == 1
    ):
        for term2, stream in (residual.operands[::-1], residual.operands):
            gated = _gated(term2, earlier) if term2 is not stream and same_shape(term2.shape, total.shape) else None
            if gated and gated[2] == roundings:
                args = one.args._replace(residual=uncast(stream), x2=gated[0], mod_gate2=gated[1])
                yield dataclasses.replace(one, args=args)
                return


def _gated(term: Value, earlier: Earlier) -> tuple[Value, Value, Roundings] | None:
    """The branch and its gate, if the term is their product and is not in memory anyway."""
    *_, product = steps = walk_back(term, lambda v: v.is_cast)
    if product.op != "mul" or len(set(product.operands)) != 2 or any(len(v.users) > 1 or v in earlier for v in steps):
        return None
    gate, x = sorted(map(modulation.unexpanded, product.operands), key=lambda v: (count(v), len(v.shape)))
    fits = same_shape(x.shape, product.shape) and all(modulation.is_for_rows(v, product) for v in (x, gate))
    return (x, gate, roundings_at("branch", *steps)) if fits else None


def _storing_the_sum(norm: NormMatch, total: Value) -> NormMatch:
    """With the value that the op must store for the sum's other readers, if there are any."""
    inside = downstream(total, norm.interior).difference(norm.results)
    outside = [user for value in inside for user in value.users if user not in norm.interior]
    if total.overwrites_visible or not outside:  # in the first case the graph's own add stays, to update the tensor
        return norm
    # Summed in fp32 and kept in fewer bits. A backward would need the bits that this drops.
    (kept, *others), is_training = outside, any(value.requires_grad for value in norm.results)
    is_narrowed = not others and kept.is_narrowing_cast and kept.operands == [total] and kept.fx_nodes
    stored = kept if is_narrowed and not is_training else total
    config = norm.config_with(order=dim_order(total.tensor), sum_dtype=dtype_name(stored.dtype))
    return dataclasses.replace(norm, config=config, side_results=(*norm.side_results, stored))


PATTERN = Pattern(NAME, extend=of_norms(extend))
