"""Attention as a call of `scaled_dot_product_attention`."""

from vendorfuse.compiler.ir.value import Value, constant
from vendorfuse.compiler.patterns.attention.axes import Operand, Sizes
from vendorfuse.compiler.patterns.attention.match import (
    AttentionMatch,
    Phase,
    UnsupportedError,
    described,
    group_sizes,
    leading_dims,
    required,
)


def read(call: Value, phase: Phase) -> AttentionMatch | None:
    """Without its `is_causal`."""
    query, key, value, mask = (call.args[name] for name in ("query", "key", "value", "attn_mask"))
    if not phase.takes(call.shape[-2], key.shape[-2]):
        return None
    if constant(call.args["dropout_p"]) != 0:
        raise UnsupportedError("it has dropout")
    sizes, leading, heads = leading_dims(call.shape[:-2], call.shape[-2], key.shape[-2], phase)
    sizes.of |= {"d": sizes.fixed(query.shape[-1]), "e": sizes.fixed(value.shape[-1])}

    for group in group_sizes(heads) if "hg" in leading else [sizes.of["g"]]:
        sizes.of |= {"h": heads // group, "g": group}
        keys, values = _cache(sizes, call, key, leading, "d"), _cache(sizes, call, value, leading, "e")
        if keys and values:
            break
    else:
        raise UnsupportedError("its keys and values are not laid out by sequence, head and slot")

    q = required(sizes, sizes.broadcast(query, sizes.dims(*leading, "t", "d")), "query", dtype=call.dtype, scales=True)
    if mask is not None:
        cast = None if mask.fx_nodes else call.dtype  # autocast's
        mask = required(sizes, sizes.broadcast(mask, sizes.dims(*leading, "t", "s")), "mask", dtype=cast)
    scale = sizes.of["d"] ** -0.5 if call.args["scale"] is None else constant(call.args["scale"])
    operands = {"q": q, "keys": keys, "values": values, "mask": mask}
    result = Operand(call, sizes.dims(*leading, "t", "e"))
    return described(call, sizes, operands, result, scale or 0.0, empty_is_zero=True)


def rounds_its_mask(match: AttentionMatch) -> bool:
    """Whether the call casts the match's mask to 16 bits, as under autocast."""
    given = match.anchor.args.get("attn_mask")
    return given is not None and given.dtype.itemsize == 2 and given.dtype != match.args.mask.dtype


def _cache(sizes: Sizes, call: Value, given: Value, leading: tuple[str, ...], column: str) -> Operand | None:
    """If the query heads of a group all read the same one."""
    operand = sizes.broadcast(given, sizes.dims(*leading, "s", column))
    if operand is None and call.args["enable_gqa"] and "hg" in leading:
        operand = sizes.broadcast(given, sizes.dims(*leading[:-1], "h", "s", column))
    found = operand and sizes.earliest(sizes.sources(operand, call.dtype, scales=column == "d"))
    return None if found is None or found.has("g") else found
