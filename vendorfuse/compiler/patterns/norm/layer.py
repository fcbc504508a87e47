"""LayerNorm. torch's own is matched here. Written out, it is an RMSNorm of  x - mean(x),  which `centrings` finds."""

import math
from typing import NamedTuple

import torch

from vendorfuse.compiler.ir.algebra import is_arithmetic
from vendorfuse.compiler.ir.value import FLOATS, Value, constant, reduced_dims, same_shape
from vendorfuse.compiler.ir.walk import narrowed, uncast, walk_back
from vendorfuse.compiler.patterns.match import roundings_at
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.lowering.config import Roundings, dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true

NAME = "layer_norm"


def match(call: Value) -> NormMatch | None:
    eps = constant(call.args["eps"])
    if call.output or call.dtype not in FLOATS or eps is None:
        return None
    x, weight, bias = (call.args[name] and uncast(call.args[name]) for name in ("input", "weight", "bias"))
    result = narrowed(call)
    config = NormConfig(
        dtype_name(result.dtype), dim_order(result.tensor), len(call.args["normalized_shape"]), centred=True
    )
    return NormMatch((NAME,), config, NormArgs(x, weight=weight, bias=bias, eps=eps), call, result)


def centrings(x: Value, dims: int) -> list[Value]:
    """Every  x - mean(x)  over the last `dims` dims: a model may write it twice."""
    aliases = [x]
    for alias in aliases:
        aliases += [user for user in alias.users if user.is_exact_cast]
    differences = dict.fromkeys(user for alias in aliases for user in alias.users)
    return [value for value in differences if _mean_steps(value, dims) and uncast(value.operands[0]) is x]


class Centring(NamedTuple):
    roundings: Roundings
    rounds_like_eager: bool
    assumed_sizes: tuple[Size, ...]


def centring(differences: list[Value], row: tuple[Size, ...]) -> Centring:
    """How these of `centrings` are computed."""
    width, means = math.prod(row), [_mean_steps(difference, len(row)) for difference in differences]
    steps = [step for steps in means for step in steps]
    # A sum's divisor was compared with the width at their present values. Symbolic floats are guarded anyway.
    divisors = [step.args["other"] for step in steps if _is_scaling(step)]
    unsure = [n for n in divisors if isinstance(n, torch.SymFloat) or not statically_known_true(n == width)]
    roundings = {roundings_at("centre", *steps) for steps in means}
    return Centring(
        max(roundings, default=()) + roundings_at("centred", *differences[:1]),
        len(roundings) <= 1 and not any(step.op == "sum" and step.dtype.itemsize == 2 for step in steps),
        tuple(n for n in (width, *unsure) if unsure and isinstance(n, torch.SymInt)),
    )


def _mean_steps(difference: Value, dims: int) -> list[Value]:
    """From the value that is subtracted back to the reduction; empty if that is not the mean of each row."""
    if difference.op != "sub" or len(difference.operands) != 2 or constant(difference.args.get("alpha", 1)) != 1:
        return []
    x, centre = difference.operands
    steps = walk_back(centre, lambda v: v.is_cast or v.is_reshape or _is_scaling(v))
    mean, rank = steps[-1], len(x.shape)
    scalings = [(step.op, hint(step.args["other"])) for step in steps if _is_scaling(step)]
    if mean.op == "sum" and len(scalings) == 1:
        (op, factor), width = scalings[0], hint(math.prod(x.shape[-dims:]))
        is_mean = factor == width if op == "div" else math.isclose(factor * width, 1, rel_tol=1.2e-7)
    else:
        is_mean = not scalings and (mean.op, mean.output) in (("mean", 0), ("var_mean", 1), ("std_mean", 1))
    is_of_rows = (
        is_mean
        and uncast(mean.operands[0]) is uncast(x)
        and reduced_dims(mean) == tuple(range(rank - dims, rank))
        and same_shape(centre.shape, x.shape[:-dims] + (1,) * dims)
    )
    return steps if is_of_rows else []


def _is_scaling(step: Value) -> bool:
    is_by_number = step.op in ("mul", "div") and step.operands == [step.args["self"]]
    return is_by_number and is_arithmetic(step) and not step.args.get("rounding_mode")


PATTERN = Pattern(NAME, anchors=("native_layer_norm",), match=match)
