"""RMSNorm: whatever has the form  x * (mean(x^2) + eps)^(-1/2) * (weight + offset)."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from vendorfuse.compiler.algebra import CLAMPED, Algebra, is_close, nearby_operands, number
from vendorfuse.compiler.patterns.match import Match, Miss, last_complete
from vendorfuse.compiler.values import FLOATS, Value, between, chain, downstream, origin, same_shape
from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.rms_norm import RMSNorm
from vendorfuse.torch_compat import hint, is_static, known

NAME = "rms_norm"
ANCHORS = ("mean", "sum", "linalg_vector_norm", "var", "std")

X = sympy.Symbol("x", real=True)
MEAN = sympy.Symbol("mean", positive=True)  # of the squares


class _LookalikeError(Exception):
    """Says why the arithmetic is not an RMSNorm."""


@dataclass(frozen=True)
class _Formula:
    eps: float
    weight: Value | None
    offset: float


def match(reduction: Value) -> Match | Miss | None:
    miss = None
    for measured, squares in _measured(reduction):
        row = tuple(measured.shape[dim] for dim in _reduced_dims(reduction))
        found = _match_on(reduction, measured, squares, row, number(math.prod(row)))
        if isinstance(found, Miss) and not is_static(width := math.prod(row)):
            # A constant such as 1/width fits a dynamic width at its present value only.
            found = _match_on(reduction, measured, squares, row, hint(width))
            found = dataclasses.replace(found, assumed_sizes=(width,)) if isinstance(found, Match) else found
        if isinstance(found, Match):
            return found
        miss = found or miss
    return miss


def _match_on(reduction: Value, measured: Value, squares: Any, row: tuple[Any, ...], width: Any) -> Match | Miss | None:
    dims = _reduced_dims(reduction)
    x = origin(measured, lambda v: v.is_exact_cast or keeps_rows(v, len(row)))
    statistic = {"mean": squares, "sum": squares * width, "var": MEAN, "std": sympy.sqrt(MEAN)}
    algebra = Algebra({x: X, reduction: statistic.get(str(reduction.op), sympy.sqrt(MEAN * width))})

    formulas, reasons = {}, []
    for value in algebra.grow(reduction):
        if _divides_rows(algebra, value, measured):
            try:
                _check_statistic(reduction, x, dims)
                formulas[value] = _read_formula(algebra, value, x, reduction, row)
            except _LookalikeError as error:
                reasons.append(Miss(NAME, str(error), value))
    if not formulas:
        return reasons[0] if reasons else None
    result = last_complete(list(formulas), reduction)
    return _describe(algebra, formulas[result], x, reduction, result, len(row))


def keeps_rows(value: Value, dims: int) -> bool:
    """A reshape that leaves the last `dims` dims alone."""
    return value.is_reshape and same_shape(value.shape[-dims:], value.operands[0].shape[-dims:])


def _measured(reduction: Value) -> Iterator[tuple[Value, Any]]:
    """The tensors whose squares are reduced, nearest first, each with the form of the terms' mean."""
    operand = reduction.operands[0]
    if operand.dtype not in FLOATS or not operand.shape or hint(operand.shape[-1]) == 0:
        return
    if reduction.op not in ("mean", "sum"):
        if hint(reduction.args.get("ord", 2)) == 2:
            yield operand, MEAN
        return
    for value in nearby_operands(operand):
        if value is not operand and same_shape(value.shape, operand.shape):
            mean = Algebra({value: X}).form(operand).subs(X**2, MEAN)
            tensors = {symbol for symbol in mean.free_symbols if not symbol.is_integer}
            if tensors == {MEAN} and mean.is_positive and not mean.diff(MEAN).has(MEAN):
                yield value, mean


def _reduced_dims(reduction: Value) -> list[int]:
    rank = len(reduction.operands[0].shape)
    return sorted(dim % rank for dim in reduction.args.get("dim") or range(rank))


def _divides_rows(algebra: Algebra, value: Value, measured: Value) -> bool:
    """Whether a whole tensor is divided by the statistic here: a norm, or a look-alike of one."""
    form = sympy.factor_terms(algebra.form(value))
    divisor = sympy.denom(form)
    is_whole = known(value.tensor.numel() == measured.tensor.numel())
    return is_whole and divisor.has(MEAN) and sympy.numer(form).has(X, *algebra.foreign)


def _check_statistic(reduction: Value, x: Value, dims: list[int]) -> None:
    rank = len(reduction.operands[0].shape)
    if reduction.op in ("var", "std"):
        raise _LookalikeError("it divides by a variance about the mean, not by the mean of squares")
    if dims != list(range(rank - len(dims), rank)):
        raise _LookalikeError(f"the mean is over dim {', '.join(map(str, dims))} of {rank}, not the last")
    if x.op == "sub" and len(x.operands) == 2:
        centre = chain(x.operands[1], lambda v: v.is_cast or v.is_view)[-1]
        if centre.op == "mean":
            raise _LookalikeError("the mean is subtracted first, as in a LayerNorm")


def _read_formula(algebra: Algebra, value: Value, x: Value, reduction: Value, row: tuple[Any, ...]) -> _Formula:
    rest, scale = sympy.factor_terms(algebra.form(value)).as_independent(MEAN, as_Add=False)
    constant, tensors = rest.as_independent(X, *algebra.foreign, as_Add=False)
    gain = sympy.expand(tensors / X)
    if not tensors.has(X):
        raise _LookalikeError("the statistics are those of another tensor than the one they scale")
    if gain.has(X) or scale.has(X):
        raise _LookalikeError("the result is not proportional to the tensor that was measured")
    if scale.has(CLAMPED):
        raise _LookalikeError("a clamp stands in place of an added eps")
    if scale.has(*algebra.foreign):
        raise _LookalikeError("eps is a tensor, not a number")

    weight, offset = None, sympy.S.Zero
    if gain != 1:
        symbol = next(iter(gain.free_symbols & algebra.foreign.keys()), X)
        slope = gain.diff(symbol)
        if not (slope.is_Number and slope != 0 and (offset := gain.subs(symbol, 0) / slope).is_Number):
            raise _LookalikeError("the gain is not one weight plus a constant")
        weight, constant = algebra.foreign[symbol], constant * slope

    variance = sympy.expand((constant * scale) ** -2)
    eps, rest = variance.as_independent(MEAN, as_Add=True)
    if (rest / MEAN).has(MEAN):
        is_outside = variance.has(sympy.sqrt(MEAN)) and variance.has(MEAN) and eps != 0
        raise _LookalikeError("eps is added outside the root" if is_outside else "it does not divide by the root")
    if not is_close(rest / MEAN, 1) or not (constant * scale).is_positive:
        raise _LookalikeError(
            f"the mean of squares is scaled by {sympy.N(rest / MEAN, 6)}, as by an unbiased or an L2 norm"
        )
    if not eps.is_Number:
        raise _LookalikeError("eps depends on a dynamic size")
    _check_broadcasts(x, weight, reduction, value, row)
    return _Formula(float(eps), weight, float(offset))


def _check_broadcasts(x: Value, weight: Value | None, reduction: Value, result: Value, row: tuple[Any, ...]) -> None:
    """The form says nothing of shapes: each statistic must meet its own row, and each weight its column."""
    kinds = {x: "whole", weight: "weight"}
    if weight and not known(weight.tensor.numel() == math.prod(row)):
        raise _LookalikeError("the weight does not have one value a column")
    for value in sorted(between([x, weight], result), key=lambda value: value.index):
        if not value.operands:
            raise _LookalikeError("another tensor takes part")
        own = {kinds[operand] for operand in value.operands}
        spreads = len(own) > 1 or (value.op == "expand" and not value.is_reshape)
        kinds[value] = "statistic" if value is reduction else "whole" if spreads else own.pop()
        if kinds[value] != "whole":
            if value is not reduction and not known(value.tensor.numel() == value.operands[0].tensor.numel()):
                raise _LookalikeError("the statistics are broadcast against each other")
            continue
        leading = value.shape[: -len(row)]
        has_the_rows = same_shape(value.shape[-len(row) :], row) and known(value.tensor.numel() == x.tensor.numel())
        expected = {
            "whole": value.operands[0].shape if value.is_reshape else value.shape,
            "statistic": leading + (1,) * len(row),
            "weight": (1,) * len(leading) + row,
        }
        for operand in value.operands:
            kind = kinds[operand]
            padding = (1,) * (len(value.shape) - len(operand.shape) if kind != "whole" else 0)
            if not (has_the_rows and same_shape(padding + operand.shape, expected[kind])):
                raise _LookalikeError(f"the {'tensor' if kind == 'whole' else kind} is broadcast along another axis")


def _describe(algebra: Algebra, formula: _Formula, x: Value, reduction: Value, result: Value, dims: int) -> Match:
    weight = formula.weight
    interior = between([x, weight], result)
    points = _rounding_points(algebra, formula, interior)
    narrow = [value for value in interior if value.dtype.itemsize == 2]
    exact = {("x", x.dtype), ("weight", weight and weight.dtype), ("product", result.dtype)}
    roundings = {(points[value], value.dtype) for value in narrow} - exact
    known_roundings = {
        (point.replace("weighted", "partial"), dtype) for point, dtype in roundings if point not in ("x", "")
    }

    from_x = downstream(x, interior)
    path = [result]
    while path[-1] is not x:
        wholes = [v for v in path[-1].operands if v in from_x and algebra.form(v).has(X)]
        path.append(wholes[0])
    views = () if same_shape(x.shape, result.shape) else tuple(v for v in reversed(path[:-1]) if v.is_reshape)
    variant = RMSNorm(
        dtype=dtype_name(result.dtype),
        order=dim_order((x if views else result).tensor),
        dims=dims,
        offset=formula.offset,
        weight_first=weight is not None and "weighted" in points.values(),
        roundings=tuple(sorted((point, dtype_name(dtype)) for point, dtype in known_roundings)),
    )
    exact_as_eager = len(known_roundings) == len(roundings)
    return Match((NAME,), variant, (x, None, weight, formula.eps), reduction, result, views, None, exact_as_eager)


def _rounding_points(algebra: Algebra, formula: _Formula, values: set[Value]) -> dict[Value, str]:
    """Name each value by what it comes to for one sample: "" for a step that the kernel does not take."""
    x, weight, mean = 0.7, 0.37, 1.3 * formula.eps or 1.3
    gain, scale = weight + formula.offset if formula.weight else 1, (mean + formula.eps) ** -0.5
    samples = {
        "x": x, "square": x * x, "mean": mean, "variance": mean + formula.eps, "root": 1 / scale, "scale": scale,
        "weight": weight, "gain": gain, "product": x * scale * gain, "partial": x * scale, "weighted": x * gain,
    }  # fmt: skip
    sample = {X: x, MEAN: mean, **dict.fromkeys(algebra.foreign, weight)}
    results = {value: sympy.N(sympy.sympify(algebra.form(value).xreplace(sample))) for value in values}
    return {value: next((n for n, v in samples.items() if is_close(at, v)), "") for value, at in results.items()}
