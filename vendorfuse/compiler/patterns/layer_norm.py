"""LayerNorm. torch's own is matched here. Written out, it is an RMSNorm of  x - mean(x),  which `centrings` finds."""

from vendorfuse.compiler.patterns.match import Norm, roundings_at
from vendorfuse.compiler.patterns.steps import constant
from vendorfuse.compiler.values import FLOATS, Value, chain, narrowed, reduced_dims, same_shape, uncast
from vendorfuse.lowering.fused_op import Roundings, dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.rms_norm import Arguments, RMSNorm

NAME = "layer_norm"
ANCHORS = ("native_layer_norm",)


def match(call: Value) -> Norm | None:
    eps = constant(call.args["eps"])
    if call.output or call.dtype not in FLOATS or eps is None:
        return None
    x, weight, bias = (call.args[name] and uncast(call.args[name]) for name in ("input", "weight", "bias"))
    result = narrowed(call)
    variant = RMSNorm(
        dtype_name(result.dtype), dim_order(result.tensor), len(call.args["normalized_shape"]), centred=True
    )
    return Norm((NAME,), variant, Arguments(x, weight=weight, bias=bias, eps=eps), call, result)


def centrings(x: Value, dims: int) -> list[Value]:
    """Every  x - mean(x)  over the last `dims` dims: a model may write it twice."""
    aliases = [x]
    for alias in aliases:
        aliases += [reader for reader in alias.readers if reader.is_exact_cast]
    differences = dict.fromkeys(reader for alias in aliases for reader in alias.readers)
    return [value for value in differences if _mean_steps(value, dims) and uncast(value.operands[0]) is x]


def centring_roundings(difference: Value, dims: int) -> Roundings:
    return roundings_at("centre", *_mean_steps(difference, dims)) + roundings_at("centred", difference)


def _mean_steps(difference: Value, dims: int) -> list[Value]:
    """From the value that is subtracted back to the mean; empty if that is not the mean of each row."""
    if difference.op != "sub" or len(difference.operands) != 2 or constant(difference.args["alpha"]) != 1:
        return []
    x, centre = difference.operands
    steps = chain(centre, lambda v: v.is_cast or v.is_reshape)
    mean, rank = steps[-1], len(x.shape)
    is_of_rows = (
        (mean.op, mean.output) in (("mean", 0), ("var_mean", 1), ("std_mean", 1))
        and uncast(mean.operands[0]) is uncast(x)
        and reduced_dims(mean) == tuple(range(rank - dims, rank))
        and same_shape(centre.shape, x.shape[:-dims] + (1,) * dims)
    )
    return steps if is_of_rows else []
