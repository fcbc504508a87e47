"""One normal form, in sympy, for every spelling of the arithmetic around an op.

Casts and reshapes vanish from the form. Floats are not real numbers, so a step whose terms would
cancel (`x / x`, `x - x`, `sqrt(x) ** 2`) has no form at all. Constant factors do cancel, and a step between them
may overflow or underflow, so a pattern asks `largest_factor` how far its steps stray from the kernel's.
"""

import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch

from vendorfuse.compiler.ir.value import FLOATS, Value
from vendorfuse.torch_compat.sizes import expression, hint, statically_known_true

MAX_DEPTH = 10  # steps followed back from a value
MAX_REGION = 40  # values followed forward from an anchor
MAX_TERMS = 24  # operations in one form
MAX_DEGREE = 6  # of a form as a polynomial: a dozen nested powers would take for ever to multiply out

# For functions of forms alone. sympy is slow, and every layer of a model has the same few.
form_lru_cache = functools.lru_cache(maxsize=4096, typed=True)

# Plain symbols, so that sympy applies no identity of its own to them.
SIGMOID, EXP, TANH = (sympy.Function(name) for name in ("sigmoid", "exp", "tanh"))
CLAMPED = sympy.Function("clamped", nonnegative=True)  # part of near misses only


class NoFormError(Exception):
    pass


def _sum(a: Any, b: Any) -> Any:
    def signs(expr: Any) -> dict[Any, bool]:
        return {term: bool(factor > 0) for term, factor in expr.as_coefficients_dict().items() if factor}

    left = signs(a)
    if any(left.get(term, sign) != sign for term, sign in signs(b).items()):
        raise NoFormError
    return a + b


def _product(a: Any, b: Any) -> Any:
    def signs(expr: Any) -> dict[Any, bool]:
        return {base: bool(power > 0) for base, power in expr.as_powers_dict().items() if _has_tensors(base)}

    left = signs(a)
    if a.is_zero or b.is_zero or any(left.get(base, sign) != sign for base, sign in signs(b).items()):
        raise NoFormError
    return a * b


def _power(base: Any, exponent: Any) -> Any:
    if not exponent.is_Number or exponent.is_zero or abs(exponent) > 4 or base.is_zero:
        raise NoFormError
    exponent = sympy.Rational(float(exponent))
    if exponent.q > 2 or (exponent.q == 2 and not base.is_nonnegative):
        raise NoFormError
    return base**exponent


def _reciprocal(x: Any) -> Any:
    return _power(x, sympy.Integer(-1))


def _quotient(self: Any, other: Any, rounding_mode: Any = None) -> Any:
    if rounding_mode is not None:
        raise NoFormError
    return _product(self, _reciprocal(other))


# A new spelling costs one line here. The parameters have ATen's names.
IDENTITIES: dict[str, Callable[..., Any]] = {
    "add": lambda self, other, alpha=1: _sum(self, _product(other, alpha) if alpha != 1 else other),
    "sub": lambda self, other, alpha=1: _sum(self, -alpha * other),
    "rsub": lambda self, other, alpha: _sum(other, -alpha * self),
    "neg": lambda self: -self,
    "abs": lambda self: sympy.Abs(self),
    "mul": lambda self, other: _product(self, other),
    "div": _quotient,
    "reciprocal": lambda self: _reciprocal(self),
    "pow": lambda self, exponent: _power(self, exponent),
    "sqrt": lambda self: _power(self, sympy.S.Half),
    "rsqrt": lambda self: _power(self, -sympy.S.Half),
    "addcmul": lambda self, tensor1, tensor2, value: _sum(self, _product(_product(tensor1, tensor2), value)),
    "sigmoid": lambda self: SIGMOID(self),
    "silu": lambda self: self * SIGMOID(self),
    "exp": lambda self: EXP(self),
    "exp2": lambda self: EXP(self * math.log(2)),
    "tanh": lambda self: TANH(self),
    **dict.fromkeys(("clamp", "clamp_min", "maximum"), lambda **args: CLAMPED(*filter(None, args.values()))),
}


def _has_tensors(expr: Any) -> bool:
    return any(not symbol.is_integer for symbol in expr.free_symbols)


def _degree(form: Any) -> int:
    if form.is_Pow:
        return _degree(form.base) * math.ceil(abs(form.exp))
    if form.is_Add or form.is_Mul:
        return (max if form.is_Add else sum)(map(_degree, form.args))
    return int(_has_tensors(form))


@form_lru_cache
def _applied(op: str, **args: Any) -> Any:
    form = IDENTITIES[op](**args)
    if sympy.count_ops(form) > MAX_TERMS or _degree(form) > MAX_DEGREE:
        raise NoFormError
    return form


@form_lru_cache
def _factor_of(form: Any) -> float:
    tensors = [symbol for symbol in form.free_symbols if not symbol.is_integer]
    factors = [
        term.as_independent(*tensors, as_Add=False)[0] for term in sympy.Add.make_args(form) if term.has(*tensors)
    ]
    # A dynamic size is left out: it is the width, which the kernel applies too.
    numbers = [abs(float(factor.subs(dict.fromkeys(factor.free_symbols, 1)))) for factor in factors]
    return max((max(number, 1 / number) for number in numbers if 0 < number < math.inf), default=1.0)


def is_arithmetic(value: Value) -> bool:
    if value.op is None or any(v.dtype not in FLOATS for v in (value, *value.operands)):
        return False
    return value.op in IDENTITIES or value.op == "expand" or value.is_cast or value.is_reshape


def is_close(number: Any, expected: float) -> bool:
    """Equal as fp32 constants are: 1/3 typed out is 1/3, but 1.7 is not 1.702."""
    return bool(number.is_Number) and math.isclose(float(number), expected, rel_tol=1.2e-7)


def nearby_operands(value: Value) -> Iterator[Value]:
    """The values that `value` is computed from by arithmetic, nearest first."""
    seen, waiting = {value}, [(-value.index, value)]
    for _ in range(MAX_DEPTH):
        if not waiting:
            return
        _, value = heapq.heappop(waiting)
        yield value
        for operand in value.operands if is_arithmetic(value) else ():
            if operand not in seen:
                seen.add(operand)
                heapq.heappush(waiting, (-operand.index, operand))


def repeats(value: Value) -> list[Value]:
    """`value`, and the same step on the same operands wherever it is written again."""

    def recipe(step: Value) -> Any:
        commutes = step.op in ("add", "mul") and step.args.get("alpha", 1) == 1 and len(step.operands) == 2
        return step.dtype, set(step.operands) if commutes else step.args

    def is_plain(step: Value) -> bool:
        return step.op == value.op and not any(
            isinstance(n, (torch.SymInt, torch.SymFloat)) for n in step.args.values()
        )

    if value.op not in IDENTITIES or not is_arithmetic(value) or not is_plain(value):
        return [value]
    others = max(value.operands, key=lambda operand: operand.index).users
    return [value, *(v for v in others if v is not value and is_plain(v) and recipe(v) == recipe(value))]


class Algebra:
    """The forms of values, in terms of a few that are given names.

    Arithmetic that reads a named value is expanded. Of any other operand only casts, reshapes and
    added constants are; what remains is a free input, which has a symbol of its own.
    """

    def __init__(self, named: dict[Value, Any]) -> None:
        self.forms: dict[Value, Any] = dict(named)
        self.free_inputs: dict[Any, Value] = {}
        self._named = set(named)
        self._oldest = min(value.index for value in named)
        self._reads: dict[tuple[Value, int], bool] = {}

    def form(self, value: Value, depth: int = MAX_DEPTH) -> Any:
        if value not in self.forms:
            try:
                self.forms[value] = self._expand(value, depth)
            except NoFormError:
                # A lone number may be an eps kept in a tensor, which then gets as far as a near miss.
                sign = {"positive": True} if statically_known_true(value.tensor.numel() == 1) else {"real": True}
                self.forms[value] = symbol = sympy.Symbol(f"t{len(self.free_inputs)}", **sign)
                self.free_inputs[symbol] = value
        return self.forms[value]

    def grow(self, anchor: Value) -> list[Value]:
        """The values that arithmetic computes from `anchor`, in order, as far as they have a form."""
        region: list[Value] = []
        seen, waiting = {anchor}, [(anchor.index, anchor)]
        while waiting and len(region) < MAX_REGION:
            _, value = heapq.heappop(waiting)
            if self.form(value) in self.free_inputs or len(self.form(value).free_symbols & self.free_inputs.keys()) > 2:
                continue
            region.append(value)
            for user in value.users:
                if user not in seen and is_arithmetic(user):
                    seen.add(user)
                    heapq.heappush(waiting, (user.index, user))
        return region

    def largest_factor(self, values: Iterable[Value]) -> float:
        """The most that a constant magnifies or shrinks a tensor in the form of any of these values."""
        return max((_factor_of(self.form(value)) for value in values), default=1.0)

    def _expand(self, value: Value, depth: int) -> Any:
        if depth == 0 or not is_arithmetic(value):
            raise NoFormError
        shifts = value.op in ("add", "sub") and len(value.operands) == 1
        if value.op in IDENTITIES and not shifts and not self._reads_named(value, MAX_DEPTH):
            raise NoFormError
        if value.op not in IDENTITIES:
            return self.form(value.operands[0], depth - 1)
        args = {k: self.form(v, depth - 1) if isinstance(v, Value) else number(v) for k, v in value.args.items()}
        return _applied(value.op, **args)

    def _reads_named(self, value: Value, depth: int) -> bool:
        if value in self._named:
            return True
        if depth == 0 or value.index < self._oldest or not is_arithmetic(value):
            return False
        if (value, depth) not in self._reads:
            self._reads[value, depth] = any(self._reads_named(operand, depth - 1) for operand in value.operands)
        return self._reads[value, depth]


def number(constant: Any) -> Any:
    """A symbolic float stands at its present value; the rewrite guards on it. Sizes stay symbolic."""
    if isinstance(constant, torch.SymInt):
        return expression(constant)
    if isinstance(constant, torch.SymFloat):
        constant = hint(constant)
    if constant is None or isinstance(constant, str):
        return constant
    if isinstance(constant, complex) or not math.isfinite(constant):
        raise NoFormError
    is_whole = constant == int(constant) and abs(constant) < 2**24
    return sympy.Integer(int(constant)) if is_whole else sympy.Float(constant)
