"""Reading  X * (MEAN + eps)^(-1/2) * (weight + offset) + bias  out of a normal form, or saying why it is not that."""

from dataclasses import dataclass, replace
from typing import Any

import sympy

from vendorfuse.compiler.ir.algebra import CLAMPED, Algebra, form_lru_cache, is_close
from vendorfuse.compiler.ir.value import Value, same_shape, same_size, spans_columns
from vendorfuse.compiler.ir.walk import subgraph
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true

X = sympy.Symbol("x", real=True)
MEAN = sympy.Symbol("mean", positive=True)  # of the squares


class LookalikeError(Exception):
    """Says why the arithmetic is not a norm."""


@dataclass(frozen=True)
class Formula:
    eps: float
    weight: Value | None
    offset: float
    bias: Value | None
    count: Any  # the root is of  count * MEAN + eps: the width in an L2 norm, else 1


@form_lru_cache
def divides_by_statistic(form: Any) -> bool:
    """Whether a tensor is divided by the statistic here: a norm, or a look-alike of one."""
    numerator, denominator = sympy.fraction(sympy.factor_terms(_without_bias(form)[0]))
    return bool(denominator.has(MEAN) and numerator.has(X, *_free_inputs(form)))


def _free_inputs(form: Any) -> set[Any]:
    return {symbol for symbol in form.free_symbols if not symbol.is_integer} - {X, MEAN}


def _without_bias(form: Any) -> tuple[Any, Any]:
    bias, rest = form.as_independent(MEAN, as_Add=True)
    return (rest, bias) if bias in _free_inputs(form) else (form, None)


def read(algebra: Algebra, value: Value, width: Any) -> Formula:
    formula = _in_symbols(algebra.form(value), width)
    return replace(formula, weight=algebra.free_inputs.get(formula.weight), bias=algebra.free_inputs.get(formula.bias))


@form_lru_cache
def _in_symbols(form: Any, width: Any) -> Formula:
    """With symbols for the weight and the bias."""
    free_inputs = _free_inputs(form)
    form, bias = _without_bias(form)
    rest, scale = sympy.factor_terms(form).as_independent(MEAN, as_Add=False)
    constant, tensors = rest.as_independent(X, *free_inputs, as_Add=False)
    gain = sympy.expand(tensors / X)
    if not tensors.has(X):
        raise LookalikeError("the statistics are those of another tensor than the one they scale")
    if gain.has(X) or scale.has(X):
        raise LookalikeError("the result is not proportional to the tensor that was measured")
    if scale.has(CLAMPED):
        raise LookalikeError("a clamp stands in place of an added eps")
    if scale.has(*free_inputs):
        raise LookalikeError("eps is a tensor, not a number")

    weight, offset = None, sympy.S.Zero
    if gain != 1:
        symbol = next(iter(gain.free_symbols & free_inputs), X)
        slope = gain.diff(symbol)
        if not (slope.is_Number and slope != 0 and (offset := gain.subs(symbol, 0) / slope).is_Number):
            raise LookalikeError("the gain is not one weight plus a constant")
        weight, constant = symbol, constant * slope

    variance = sympy.expand((constant * scale) ** -2)
    eps, rest = variance.as_independent(MEAN, as_Add=True)
    if (rest / MEAN).has(MEAN):
        is_outside = variance.has(sympy.sqrt(MEAN)) and variance.has(MEAN) and eps != 0
        raise LookalikeError("eps is added outside the root" if is_outside else "it does not divide by the root")
    count = next((count for count in (1, width) if is_close(rest / MEAN / count, 1)), None)
    if count is None or not (constant * scale).is_positive:
        raise LookalikeError(f"the mean of squares is scaled by {sympy.N(rest / MEAN, 6)}, as by an unbiased one")
    if not eps.is_Number:
        raise LookalikeError("eps depends on a dynamic size")
    return Formula(float(eps), weight, float(offset), bias, count)


def groups_of(formula: Formula, x: Value, width: Size) -> int:
    """How many rows the weight and the bias span."""
    columns = [value for value in (formula.weight, formula.bias) if value]
    if not columns:
        return 1
    groups = hint(columns[0].tensor.numel()) // hint(width)
    # One of x's own shape is no weight, but a second tensor.
    repeats = groups == 1 or not all(same_size(v, x) and len(v.shape) >= len(x.shape) for v in columns)
    if not (
        groups and repeats and all(statically_known_true(value.tensor.numel() == groups * width) for value in columns)
    ):
        raise LookalikeError("the weight does not have one value a column")
    return groups


def check_broadcasts(formula: Formula, xs: list[Value], reduction: Value, result: Value, row: tuple[Any, ...]) -> None:
    """The form says nothing of shapes: each statistic must meet its own row, and each weight its column."""
    kinds = {formula.weight: "weight", formula.bias: "weight", reduction: "statistic"} | dict.fromkeys(xs, "tensor")
    for value in sorted(subgraph(kinds, result), key=lambda value: value.index):
        if not value.operands:
            raise LookalikeError("another tensor takes part")
        own = {kinds[operand] for operand in value.operands}
        spreads = len(own) > 1 or (value.op == "expand" and not value.is_reshape)
        kinds[value] = "tensor" if spreads else own.pop()
        if kinds[value] != "tensor":
            if not same_size(value, value.operands[0]):
                raise LookalikeError("the statistics are broadcast against each other")
            continue
        for operand in value.operands:
            padded = (1,) * (len(value.shape) - len(operand.shape)) + operand.shape
            fits = {
                "tensor": value.is_reshape or same_shape(padded, value.shape),
                "statistic": same_shape(value.shape[-len(row) :], row)
                and same_shape(padded, value.shape[: -len(row)] + (1,) * len(row)),
                "weight": spans_columns(operand, value),
            }
            if not (fits[kinds[operand]] and same_size(value, xs[0])):
                raise LookalikeError(f"the {kinds[operand]} is broadcast along another axis")


def rounding_points(algebra: Algebra, formula: Formula, values: set[Value], width: Size) -> dict[Value, str]:
    """Name each value by what it comes to for one sample: "" for a step that the kernel does not take."""
    x, weight, bias, mean = 0.7, 0.37, 0.11, 1.3 * formula.eps or 1.3
    count = 1 if formula.count == 1 else hint(width)
    gain, scale = weight + formula.offset if formula.weight else 1, (mean + formula.eps) ** -0.5
    samples = {
        "x": x, "square": x * x, "mean": mean, "variance": mean + formula.eps, "root": 1 / scale, "scale": scale,
        "weight": weight, "gain": gain, "bias": bias, "product": x * scale * gain, "partial": x * scale,
        "weighted": x * gain, "normed": x * scale * gain + bias,
    }  # fmt: skip
    sample = {X: x, MEAN: mean / count} | {
        t: bias if v is formula.bias else weight for t, v in algebra.free_inputs.items()
    }
    sample |= {} if sympy.sympify(formula.count).is_Number else {formula.count: count}
    results = {value: _evaluated(algebra.form(value), tuple(sample.items())) for value in values}
    return {value: next((n for n, v in samples.items() if is_close(at, v)), "") for value, at in results.items()}


@form_lru_cache
def _evaluated(form: Any, sample: tuple[tuple[Any, float], ...]) -> Any:
    return sympy.N(sympy.sympify(form.xreplace(dict(sample))))
