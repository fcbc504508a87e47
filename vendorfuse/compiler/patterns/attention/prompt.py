"""SDPA of many queries, called in a cheaper way: without a mask that is causal or all true, and without repeated heads.

before:  y = scaled_dot_product_attention(q, repeat(k), repeat(v), ones(n, n).tril())
after:   y = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch

from vendorfuse.compiler.ir import constants
from vendorfuse.compiler.ir.value import Value, constant, same_shape
from vendorfuse.compiler.ir.view import SDPA, AtenView
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.compiler.patterns.attention.axes import Sizes
from vendorfuse.compiler.patterns.attention.match import NAME, group_sizes
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.attention.live_keys import FLOAT16_GAP, GAP
from vendorfuse.lowering.ops.attention.sdpa import SdpaArgs, SdpaConfig
from vendorfuse.torch_compat.sizes import is_static, statically_known_true
from vendorfuse.torch_compat.tensors import real_tensors

MaskKind = Literal["causal", "all true"] | None


def find(view: AtenView, others: Sequence[Match]) -> Iterator[Match]:
    kind_of = functools.cache(functools.partial(_kind_of, view))  # the layers share their mask
    return filter(None, (_match(call, kind_of) for call in view.values if call.op == SDPA))


def _match(call: Value, kind_of: Callable[[Value], MaskKind]) -> Match | None:
    q, keys, values, mask = (_as_given(call.args[name]) for name in ("query", "key", "value", "attn_mask"))
    is_causal, scale = call.args["is_causal"], call.args["scale"]
    if constant(call.args["dropout_p"]) != 0 or not isinstance(is_causal, bool) or (mask and is_causal):
        return None
    # Under `is_causal`, torch's kernels scale the scores after they have set the hidden ones to -inf.
    if scale is not None and (constant(scale) or 0) < torch.finfo(torch.float32).tiny:
        return None
    if not all(len(v.shape) == 4 for v in (q, keys, values)) or not same_shape(q.shape[:-1], call.shape[:-1]):
        return None
    if not (same_shape(keys.shape[:-1], values.shape[:-1]) and statically_known_true(q.shape[0] == keys.shape[0])):
        return None
    if mask:
        kind = kind_of(walk_back(mask, _changes_nothing)[-1])
        is_causal = kind == "causal"
        if kind is None or (is_causal and not same_shape(mask.shape[-2:], (q.shape[2], keys.shape[2]))):
            return None
    sizes = Sizes(keys.shape[0], keys.shape[2])
    unrepeated = _unrepeated(call, sizes, keys, values)
    if not (mask or unrepeated):
        return None
    config = SdpaConfig(dtype_name(call.dtype), constant(scale), is_causal)
    args = SdpaArgs(q, *(unrepeated or (keys, values)), mask)
    assumed = tuple(sizes.assumed.values()) if unrepeated else ()
    return Match((NAME,), config, args, call, call, assumed_sizes=assumed, loses_to_user_fusion=False)


def _as_given(value: Value) -> Value:
    """Before autocast's cast."""
    return value and walk_back(value, lambda v: v.is_cast and not v.fx_nodes)[-1]


def _changes_nothing(value: Value) -> bool:
    source = value.operands[0] if value.is_view and value.is_reshape else None
    return source is not None and bool(source.fx_nodes) and same_shape(value.shape, source.shape)


def _kind_of(view: AtenView, mask: Value) -> MaskKind:
    if len(mask.shape) < 2 or not all(map(is_static, mask.shape)):
        return None
    if (given := constants.evaluate(view, mask)) is None:
        return None
    with real_tensors():
        given = given[tuple(slice(None if stride else 1) for stride in given.stride())]  # without its repeats
        allowed = given if given.dtype == torch.bool else given == 0
        if allowed.all():
            return "all true"
        if given.dtype != torch.bool:
            gap = FLOAT16_GAP if given.dtype == torch.float16 else GAP
            if not (allowed | (given <= -gap)).all():
                return None
        queries, keys = allowed.shape[-2:]
        causal = torch.ones(queries, keys, dtype=torch.bool, device=allowed.device).tril()
        return "causal" if queries == keys and (allowed == causal).all() else None


def _unrepeated(call: Value, sizes: Sizes, keys: Value, values: Value) -> tuple[Value, Value] | None:
    """Not if the gradients of the repeats would have been summed in more bits than the call has."""
    if call.requires_grad and not keys.dtype == values.dtype == call.dtype:
        return None
    if not statically_known_true(keys.shape[1] == call.shape[1]):
        return None
    heads = sizes.fixed(keys.shape[1])
    sizes.of |= {"d": sizes.fixed(keys.shape[3]), "e": sizes.fixed(values.shape[3])}

    def source(given: Value, column: str) -> Value | None:
        operand, wanted = sizes.broadcast(given, sizes.dims("b", "hg", "s", column)), sizes.dims("b", "h", "s", column)
        found = (step.value for step in (sizes.sources(operand) if operand else ()) if step.dims == wanted)
        return next((value for value in found if value.fx_nodes and value.dtype == given.dtype), None)

    for group in group_sizes(heads)[:-1]:
        sizes.of |= {"h": heads // group, "g": group}
        if (own_keys := source(keys, "d")) and (own_values := source(values, "e")):
            return own_keys, own_values
    return None
