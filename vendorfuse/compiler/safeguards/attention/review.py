"""Set what a match computes against the call that Inductor would put in its place."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from vendorfuse.compiler.safeguards.attention import masks
from vendorfuse.compiler.safeguards.attention.written import Differs, WrittenAttention, require, shape
from vendorfuse.lowering.layout import same_shape
from vendorfuse.torch_compat.attention_patterns import InductorMatch
from vendorfuse.torch_compat.sizes import guard, statically_known_true

aten = torch.ops.aten

_attention = aten.scaled_dot_product_attention
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_CPU_LANES = 16  # with fewer keys and no mask, the CPU's kernel turns a row of NaN into zeros


def review(match: InductorMatch) -> Callable[..., Any] | None:
    """The replacement to use, or None where the site must stay as it is written."""
    try:
        written = _verified(match)
    except (Differs, RuntimeError, IndexError, ValueError, ArithmeticError):  # shapes or scalars that do not fit
        return None
    is_masked = bool(written.fill or written.bias)
    needs_levelling = is_masked and not masks.spares_every_row(written)
    if needs_levelling and match.has_backward:  # a zeroed query would lose the gradients of its row
        return None
    shows_strides = _shows_strides(match.outputs[0])

    def replacement(*args: Any) -> Any:
        def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **rest: Any) -> Tensor:
            mask = None
            if is_masked:
                mask = masks.additive(written, dict(zip(match.inputs.values(), args)), query.shape[0])
                mask = mask[(None,) * (query.dim() - mask.dim())]
                if needs_levelling:
                    query, mask = masks.levelled(query, mask, written.zeroes_masked_rows)
                mask = mask.to(query.dtype)
            elif query.is_cpu and not statically_known_true(key.shape[-2] >= _CPU_LANES):
                mask = query.new_zeros(1, key.shape[-2])
            result = _attention(query, key, value, attn_mask=mask, **rest)
            return result.contiguous() if shows_strides else result

        with _Attending(attend):
            return match.replacement(*args)

    return replacement


def _shows_strides(result: Any) -> bool:
    """Whether its layout can reach the caller or an `as_strided`. The kernels' layout is not eager's."""
    seen, ahead = set(), list(result.users)
    while ahead:
        node = ahead.pop()
        if node.op == "output" or node.target is aten.as_strided.default:
            return True
        is_laid_out_anew = node.target in _PRODUCTS or node.kwargs.get("memory_format") == torch.contiguous_format
        if node not in seen and not is_laid_out_anew:
            seen.add(node)
            ahead += node.users
    return False


class _Attending(TorchFunctionMode):
    """Hands a replacement's call of fused attention to a function of ours."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.attend if func is _attention else func)(*args, **(kwargs or {}))


def _verified(match: InductorMatch) -> WrittenAttention:
    """Runs the replacement on contiguous meta tensors, whose strides then show how it has permuted them."""
    stand_ins = {name: _stand_in(name, value) for name, value in match.inputs.items()}
    call: dict[str, Any] = {}

    def attend(query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
        batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        call.update(rest, query=query, key=key.mT, value=value, batch=batch)
        return query.new_empty(*batch, query.shape[-2], value.shape[-1])

    with _Attending(attend):
        returned = match.replacement(*stand_ins.values())
    result, *passed_on = returned if isinstance(returned, tuple) else (returned,)
    outputs: Any = match.outputs
    require(same_shape(result.shape, shape(outputs[0])) and result.dtype == outputs[0].meta["val"].dtype)

    written = WrittenAttention(match.inputs, call["batch"])
    written.read(outputs[0])
    for name, permutes in written.permutes.items():
        require(call[name].dtype == result.dtype and _is_permuted(call[name], stand_ins[name], permutes))
    for name, tensor, node in zip(("key", "value"), passed_on, outputs[1:]):
        require(_is_permuted(tensor, stand_ins[name], written.operand(node, match.inputs[name])))
    scale = call.get("scale")
    scale = written.number(call["query"].shape[-1]) ** -0.5 if scale is None else scale
    require(0 < scale < math.inf and math.isclose(scale, written.scale, rel_tol=written.scale_error))
    require(call.get("dropout_p", 0.0) == written.dropout and not call.get("is_causal"))
    masks.require_additive(written, result.dtype)
    for symbol in written.symbols:
        guard(symbol)
    return written


def _stand_in(name: str, value: Any) -> Any:
    if name not in ("query", "key", "value") and "mask" not in name:
        require(isinstance(value, int | float) and (value != 0 or name == "dropout_p"))
        return value
    require(isinstance(value, Node) and isinstance(value.meta["val"], Tensor))
    return torch.empty(shape(value), dtype=value.meta["val"].dtype, device="meta")


def _is_permuted(tensor: Tensor, source: Tensor, permutes: list[Any]) -> bool:
    expected = functools.reduce(torch.permute, permutes, source)
    expected = expected[(None,) * (tensor.dim() - expected.dim())]
    axes = zip(tensor.shape, tensor.stride(), expected.stride())
    return same_shape(tensor.shape, expected.shape) and all(
        statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in axes
    )
