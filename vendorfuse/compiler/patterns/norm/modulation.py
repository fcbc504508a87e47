"""The adaptive norm of diffusion transformers, whose scale and shift come for each sample or each token.

    before:  y = layer_norm(x) * (1 + scale) + shift
    after:   y = vendorfuse.rms_norm(x, mod_scale=scale, mod_shift=shift)

One norm may be modulated twice, as in SD3.5. The gate on the branch before it is found with the add, in `residual`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from vendorfuse.compiler.ir.algebra import Algebra, form_lru_cache, is_arithmetic
from vendorfuse.compiler.ir.value import FLOATS, Value, constant, count, same_shape
from vendorfuse.compiler.ir.walk import downstream, narrowed, source_of, subgraph, walk_back
from vendorfuse.compiler.patterns.match import roundings_at
from vendorfuse.compiler.patterns.norm import rms as rms_norm
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import Roundings, dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.norm.config import ModulationConfig
from vendorfuse.torch_compat.sizes import hint

NAME = "modulation"
MAX_SEARCH = 12  # values looked at after the norm
NORMED, SCALE, SHIFT = sympy.symbols("normed scale shift", real=True)


@dataclass(frozen=True)
class _Modulation:
    result: Value
    steps: set[Value]  # from the norm's result to its own
    scale: Value | None
    shift: Value | None
    offset: float
    roundings: Roundings
    rounds_like_eager: bool


def can_modulate(norm: NormMatch) -> bool:
    config = norm.config
    is_simple = (config.dims, config.groups, config.divisor) == (1, 1, "rms") and not (config.gate or config.quant)
    return is_simple and hint(norm.span) > 1


def is_for_rows(value: Value, rows: Value) -> bool:
    """Whether it has a value for each column. It may be broadcast along the other dims."""
    is_usable = value.dtype in FLOATS and value.tensor.device == rows.tensor.device
    return is_usable and same_shape(value.shape[-1:], rows.shape[-1:])


def unexpanded(value: Value) -> Value:
    return source_of(value, lambda v: v.is_exact_cast or v.op == "expand")


def extend(norm: NormMatch, earlier: Earlier) -> Iterator[NormMatch]:
    norm = rms_norm.in_its_own_shape(norm)
    if not can_modulate(norm) or norm.views or not same_shape(norm.args.x.shape, norm.result.shape):
        return
    found = [modulation for end in _ends(norm.result) for modulation in _read(norm, end)]
    for one in found:
        if _hide_nothing(one):
            yield _modulated(norm, one)
    for first, second in itertools.combinations(found, 2):
        is_alike = (first.offset, first.roundings) == (second.offset, second.roundings)
        is_apart = all(value is norm.result or value.is_cast for value in first.steps & second.steps)
        if is_alike and is_apart and _hide_nothing(first, second):
            both = _modulated(norm, first, dtype_name(second.result.dtype))
            yield dataclasses.replace(
                both, args=both.args._replace(mod_scale2=second.scale, mod_shift2=second.shift),
                side_results=(*both.side_results, second.result),
                rounds_like_eager=both.rounds_like_eager and second.rounds_like_eager,
            )  # fmt: skip


def _modulated(norm: NormMatch, found: _Modulation, second_dtype: str | None = None) -> NormMatch:
    config = norm.config_with(
        found.roundings, dtype=dtype_name(found.result.dtype), order=dim_order(found.result.tensor),
        modulation=ModulationConfig(found.offset, second_dtype),
    )  # fmt: skip
    return dataclasses.replace(
        norm, patterns=(*norm.patterns, NAME), config=config, result=found.result,
        args=norm.args._replace(mod_scale=found.scale, mod_shift=found.shift),
        rounds_like_eager=norm.rounds_like_eager and found.rounds_like_eager,
    )  # fmt: skip


def _hide_nothing(*modulations: _Modulation) -> bool:
    steps = set().union(*(modulation.steps for modulation in modulations))
    hidden = steps.difference(modulation.result for modulation in modulations)
    return all(steps.issuperset(step.users) for step in hidden)


def _ends(normed: Value) -> list[Value]:
    """The sums and products that elementwise arithmetic makes of the norm's result, in order."""
    values = [normed]
    for value in values:
        for user in value.users:
            is_step = is_arithmetic(user) and same_shape(user.shape, normed.shape)
            if is_step and user not in values and len(values) < MAX_SEARCH:
                values.append(user)
    return sorted((v for v in values[1:] if v.op in ("add", "mul", "addcmul")), key=lambda value: value.index)


def _read(norm: NormMatch, end: Value) -> Iterator[_Modulation]:
    normed, result = norm.result, narrowed(end)
    steps = downstream(normed, subgraph([normed], end, since=normed.index))
    if not all(is_arithmetic(step) and same_shape(step.shape, normed.shape) for step in steps - {normed}):
        return
    operands = sorted({v for step in steps - {normed} for v in step.operands} - steps, key=lambda value: value.index)
    if len(operands) == 1 and _is_shift_of_weight(norm, unexpanded(operands[0])):
        readings: list[tuple[Any, Any]] = [(None, operands[0]), (operands[0], None)]
    else:
        readings = [(*order, None)[:2] for order in itertools.permutations(operands)] if 1 <= len(operands) <= 2 else []

    for factor, term in readings:
        gains = _gains(factor) if factor else []
        scale, shift = factor and unexpanded(gains[-1].operands[0] if gains else factor), term and unexpanded(term)
        if scale is shift or not all(is_for_rows(value, normed) for value in (scale, shift) if value):
            continue
        named = {normed: NORMED, scale: SCALE, shift: SHIFT}
        algebra = Algebra({value: symbol for value, symbol in named.items() if value})
        forms = {step: algebra.form(step) for step in steps}
        offset, points = _points(forms[end], bool(scale), bool(shift))
        if not all(_expanded(form) in points for form in forms.values()):
            continue
        if scale and not offset and not _is_gain(scale, shift):
            continue
        rounding = {step: points[_expanded(form)] for step, form in forms.items() if step.dtype.itemsize == 2}
        roundings = {pair for step, point in rounding.items() if point for pair in roundings_at(point, step)}
        roundings = {pair for pair in roundings if pair[0] != "result"}.union(roundings_at("mod_gain", *gains))
        yield _Modulation(
            result, steps | {result}, scale, shift, offset, tuple(sorted(roundings)), all(rounding.values())
        )


def _gains(factor: Value) -> list[Value]:
    """From the factor back to  scale + offset; empty if it is no such sum."""
    steps = walk_back(factor, lambda v: v.is_cast or v.op == "expand")
    return steps if _adds_number(steps[-1]) and not steps[-1].overwrites_visible else []


def _adds_number(value: Value) -> bool:
    is_sum = value.op in ("add", "sub") and len(value.operands) == 1 and is_arithmetic(value)
    return is_sum and bool(constant(value.args["other"]))


def _is_gain(scale: Value, shift: Value | None) -> bool:
    """Without an offset, a product is more often a gate or a branch's weight, and what is added to it the stream."""
    has_own_offset = _adds_number(walk_back(scale, lambda v: v.is_reshape or v.is_cast)[-1])
    return has_own_offset or (shift is not None and same_shape(scale.shape, shift.shape))


def _is_shift_of_weight(norm: NormMatch, shift: Value) -> bool:
    """The scale of a single sample is taken for a written-out norm's own weight."""
    weight = norm.args.weight
    return bool(weight and norm.config.offset and count(weight) == count(shift) < count(norm.result))


@form_lru_cache
def _expanded(form: Any) -> Any:
    return sympy.expand(form)


@form_lru_cache
def _points(form: Any, scales: bool, shifts: bool) -> tuple[float, dict[Any, str]]:
    """The offset, and the forms of the steps that may lead to this one; none if it is no modulation.

    Each has the name of its rounding point, or "" if the kernel does not take that step.
    """
    scale, shift = SCALE if scales else 1, SHIFT if shifts else 0
    offset = _expanded((form - shift) / NORMED - scale)
    if not offset.is_Number or (offset and not scales):
        return 0.0, {}
    points = dict.fromkeys((NORMED * scale, NORMED * scale + shift, NORMED + shift), "")
    points |= {NORMED * (scale + offset): "mod_product", form: "result", NORMED: "normed"}
    return float(offset), {_expanded(step): point for step, point in points.items()}


PATTERN = Pattern(NAME, extend=of_norms(extend))
