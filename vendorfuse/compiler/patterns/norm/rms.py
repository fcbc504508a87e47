"""RMSNorm: whatever has the form  x * (mean(x^2) + eps)^(-1/2) * (weight + offset).

The same form of  x - mean(x)  is a LayerNorm, and with a sum for the mean it divides by the L2 norm.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from vendorfuse.compiler.ir.algebra import Algebra, form_lru_cache, nearby_operands, number, repeats
from vendorfuse.compiler.ir.value import FLOATS, Value, is_normal, reduced_dims, same_shape, same_size
from vendorfuse.compiler.ir.walk import source_of, subgraph, uncast, walk_back
from vendorfuse.compiler.patterns import vector_norm
from vendorfuse.compiler.patterns.match import Miss, kept_for_others, last_complete
from vendorfuse.compiler.patterns.norm import formula as norm_formula
from vendorfuse.compiler.patterns.norm import layer as layer_norm
from vendorfuse.compiler.patterns.norm.formula import MEAN, Formula, LookalikeError, X
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.torch_compat.sizes import Size, hint, is_static, statically_known_true

NAME = "rms_norm"
_VARIANCES = {"var": 1, "var_mean": 1, "std": sympy.S.Half, "std_mean": sympy.S.Half}  # by the power of each


@dataclass(frozen=True)
class _Subject:
    """What a reduction measures."""

    reduction: Value
    x: Value
    centrings: list[Value]  # if the mean is subtracted from x
    squares: Any  # the form of the mean of the reduction's terms
    row: tuple[Size, ...]

    @functools.cached_property
    def stand_ins(self) -> list[Value]:
        """The values that the form calls X."""
        return self.centrings or repeats(self.x)

    @property
    def width(self) -> Size:
        return math.prod(self.row)


def match(reduction: Value) -> NormMatch | Miss | None:
    miss = None
    for subject in _subjects(reduction):
        found = _match_on(subject, number(subject.width))
        if isinstance(found, Miss) and not is_static(subject.width):
            # A constant such as 1/width fits a dynamic width at its present value only.
            found = _match_on(subject, number(hint(subject.width)))
            if isinstance(found, NormMatch):
                found = dataclasses.replace(found, assumed_sizes=(*found.assumed_sizes, subject.width))
        if isinstance(found, NormMatch):
            return found
        miss = found or miss
    return miss


def keeps_rows(value: Value, dims: int) -> bool:
    """A reshape that leaves the last `dims` dims alone."""
    return value.is_reshape and same_shape(value.shape[-dims:], value.operands[0].shape[-dims:])


def in_its_own_shape(norm: NormMatch) -> NormMatch:
    """The same norm, on x as it was reshaped for it, if it was: then the op's result needs no views."""
    if not norm.views or norm.config.groups > 1:
        return norm
    x = norm.args.x
    of_x = [
        view
        for view in norm.views
        if walk_back(view, lambda v: v is not x and (v.is_exact_cast or v.is_reshape))[-1] is x
    ]
    if not of_x or not same_shape(of_x[-1].shape, norm.views[-1].shape):  # later ones may only copy
        return norm
    args = norm.args._replace(x=uncast(of_x[-1]))
    return dataclasses.replace(norm, args=args, views=(), config=norm.config_with(order=dim_order(norm.result.tensor)))


def is_bare(norm: NormMatch, dims: int) -> bool:
    """An RMSNorm over this many dims, with nothing before or after it."""
    is_simple = norm.config.dims == dims and norm.config.groups == 1 and not (norm.views or norm.side_results)
    return norm.patterns == (NAME,) and is_simple


def _subjects(reduction: Value) -> Iterator[_Subject]:
    for measured, squares in _measured(reduction):
        row = tuple(measured.shape[dim] for dim in reduced_dims(reduction))
        if reduction.op in _VARIANCES:
            x = uncast(measured)
            yield _Subject(reduction, x, layer_norm.centrings(x, len(row)), squares, row)
            continue
        x = source_of(measured, lambda v, row=row: v.is_exact_cast or keeps_rows(v, len(row)))  # type: ignore[misc]
        source = uncast(x.operands[0]) if x.op == "sub" else x
        centrings = layer_norm.centrings(source, len(row))
        yield _Subject(reduction, *((source, centrings) if x in centrings else (x, [])), squares, row)


def _measured(reduction: Value) -> Iterator[tuple[Value, Any]]:
    """The tensors whose squares are reduced, nearest first, each with the form of the terms' mean."""
    operand = reduction.operands[0]
    if operand.dtype not in FLOATS or not operand.shape or hint(operand.shape[-1]) == 0 or reduction.output:
        return
    if reduction.op not in ("mean", "sum"):
        if hint(reduction.args.get("ord", 2)) == 2:
            yield operand, MEAN
        return
    for value in nearby_operands(operand):
        is_candidate = value is not operand and same_shape(value.shape, operand.shape)
        if is_candidate and (mean := _mean_of(Algebra(dict.fromkeys(repeats(value), X)).form(operand))) is not None:
            yield value, mean


@form_lru_cache
def _mean_of(terms: Any) -> Any:
    """In terms of MEAN, if the terms are squares that are at most scaled and shifted."""
    mean = terms.subs(X**2, MEAN)
    tensors = {symbol for symbol in mean.free_symbols if not symbol.is_integer}
    return mean if tensors == {MEAN} and mean.is_positive and not mean.diff(MEAN).has(MEAN) else None


def _statistic(subject: _Subject, width: Any) -> Any:
    op, args = str(subject.reduction.op), subject.reduction.args
    if op in _VARIANCES:
        correction = 1 if args.get("correction") is None else number(hint(args["correction"]))
        return (MEAN * width / (width - correction) if width != correction else 2 * MEAN) ** _VARIANCES[op]
    return {"mean": subject.squares, "sum": subject.squares * width}.get(op, sympy.sqrt(MEAN * width))


def _match_on(subject: _Subject, width: Any) -> NormMatch | Miss | None:
    reduction = subject.reduction
    algebra = Algebra(dict.fromkeys(subject.stand_ins, X) | {reduction: _statistic(subject, width)})
    formulas, reasons = {}, []
    for value in algebra.grow(reduction):
        if same_size(value, subject.x) and norm_formula.divides_by_statistic(algebra.form(value)):
            try:
                formulas[value] = _read(algebra, value, subject, width)
            except LookalikeError as error:
                reasons.append(Miss(layer_norm.NAME if subject.centrings else NAME, str(error), value))
    if not formulas:
        return reasons[0] if reasons else None
    # An RMSNorm that is scaled by width^(-1/2) afterwards, as T5's last is, stays an RMSNorm.
    result = last_complete([value for value in formulas if formulas[value].count == 1] or list(formulas), reduction)
    return _describe(algebra, formulas[result], subject, result)


def _read(algebra: Algebra, value: Value, subject: _Subject, width: Any) -> Formula:
    dims, rank = reduced_dims(subject.reduction), len(subject.reduction.operands[0].shape)
    if subject.reduction.op in _VARIANCES and not subject.centrings:
        raise LookalikeError("it divides by a variance about the mean, not by the mean of squares")
    if dims != tuple(range(rank - len(dims), rank)):
        raise LookalikeError(f"the mean is over dim {', '.join(map(str, dims))} of {rank}, not the last")
    formula = norm_formula.read(algebra, value, width)
    if formula.bias and not subject.centrings:
        raise LookalikeError("a tensor is added to it")
    if formula.count != 1 and subject.centrings:
        raise LookalikeError("it divides by the root of a sum, not of a mean")
    norm_formula.check_broadcasts(formula, subject.stand_ins, subject.reduction, value, subject.row)
    _input_and_dims(subject, norm_formula.groups_of(formula, subject.x, subject.width))
    _check_range(algebra, formula, subject, value)
    return formula


def _check_range(algebra: Algebra, formula: Formula, subject: _Subject, result: Value) -> None:
    """The kernel squares and sums x as it is. After the sum, a spelling needs no larger factor than the width."""
    terms = subgraph(subject.stand_ins, subject.reduction.operands[0], since=subject.x.index)
    if algebra.largest_factor(terms) != 1:
        raise LookalikeError("a factor before the sum of squares changes their range")
    steps = subgraph([*subject.stand_ins, subject.reduction, formula.weight, formula.bias], result)
    if algebra.largest_factor(steps) > 4 * hint(subject.width):
        raise LookalikeError("a factor that cancels later changes the range of its steps")
    if not is_normal(formula.eps):
        raise LookalikeError(f"eps comes to {formula.eps:.3g}, which is outside the range of float32")


def _input_and_dims(subject: _Subject, groups: int) -> tuple[Value, int]:
    """The op's x, whose last dims hold all groups of a row: from before it was cut into them, if it can be."""
    if groups == 1:
        return subject.x, len(subject.row)
    for x in reversed(walk_back(subject.x, lambda v: v.is_exact_cast or v.is_reshape)):
        for dims in range(1, len(x.shape) + 1):
            if x.fx_nodes and statically_known_true(math.prod(x.shape[-dims:]) == groups * subject.width):
                return x, dims
    raise LookalikeError("the weight does not have one value a column")


def _describe(algebra: Algebra, formula: Formula, subject: _Subject, result: Value) -> NormMatch:
    weight, bias, stand_ins = formula.weight, formula.bias, subject.stand_ins
    groups = norm_formula.groups_of(formula, subject.x, subject.width)
    x, dims = _input_and_dims(subject, groups)

    arithmetic = subgraph([subject.x, *stand_ins, weight, bias], result)
    copies = [subject.x] if subject.centrings else stand_ins
    input_aliases = tuple(copy for copy in copies[1:] if arithmetic.intersection(copy.users))
    arithmetic = {value for value in arithmetic if not (value.is_cast and uncast(value) in copies)}
    points = norm_formula.rounding_points(algebra, formula, arithmetic, subject.width)
    exact = {("x", stand_ins[0].dtype), ("normed" if bias else "product", result.dtype)}
    exact |= {(name, value.dtype) for name, value in (("weight", weight), ("bias", bias)) if value}
    roundings = {(point, value.dtype) for value, point in points.items() if value.dtype.itemsize == 2} - exact
    taken = {(point, dtype_name(dtype)) for point, dtype in roundings if point not in ("x", "bias", "")}
    centring = layer_norm.centring([v for v in subject.centrings if arithmetic.intersection(v.users)], subject.row)

    path = [result]
    while path[-1] not in stand_ins:
        path.append(next(v for v in path[-1].operands if v is not subject.reduction and algebra.form(v).has(X)))
    scaled = path.pop()
    path += walk_back(subject.x if scaled in input_aliases else scaled, lambda v: v is not x)
    # `F.rms_norm` ends in a copy, which cannot be repeated without the rest of that call, and need not be.
    reshapes = [v for v in path[:-1] if v.is_reshape and not (v.op == "clone" and v.operands[0].node is v.node)]
    views = () if same_shape(x.shape, result.shape) else tuple(reversed(reshapes))

    scales = [value for value in sorted(points, key=lambda value: value.index) if points[value] == "scale"]
    kept = (
        kept_for_others(v, arithmetic, lambda v: v.is_narrowing_cast) for v in scales if same_size(v, subject.reduction)
    )
    scale = next((value for value in kept if value and value.fx_nodes and not value.requires_grad), None)

    name = layer_norm.NAME if subject.centrings else NAME if formula.count == 1 else vector_norm.NAME
    config = NormConfig(
        dtype_name(result.dtype), dim_order((x if views else result).tensor), dims,
        groups=groups, offset=formula.offset, roundings=tuple(sorted({*taken, *centring.roundings})),
        centred=bool(subject.centrings), divisor="rms" if formula.count == 1 else "root",
        scale_dtype=dtype_name(scale.dtype) if scale else None,
    )  # fmt: skip
    return NormMatch(
        (name,), config, NormArgs(x, weight=weight, bias=bias, eps=formula.eps), subject.reduction, result, views,
        side_results=(scale,) if scale else (), input_aliases=input_aliases, assumed_sizes=centring.assumed_sizes,
        rounds_like_eager=len(taken) == len(roundings) and centring.rounds_like_eager,
    )  # fmt: skip


PATTERN = Pattern(NAME, anchors=("mean", "sum", "linalg_vector_norm", *_VARIANCES), match=match)
