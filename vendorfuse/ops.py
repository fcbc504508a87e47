"""The functional API: the fused ops, differentiable, eager or compiled under any backend.

They honour VENDORFUSE_TARGET, and use their plain PyTorch references where no kernel applies.
A compiled call recompiles for a new eps. Rows are read in place if two strides describe them, and else copied.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from vendorfuse import env
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops import quick_gelu as _quick_gelu
from vendorfuse.lowering.ops.activations import activated
from vendorfuse.lowering.ops.linear import reference as _linear
from vendorfuse.lowering.ops.linear.config import LinearArgs, LinearConfig
from vendorfuse.lowering.ops.norm import quant as _quant
from vendorfuse.lowering.ops.norm import reference as _norm_reference
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.inductor import allows_tf32
from vendorfuse.torch_compat.tensors import constant_when_compiled, inside_transform

__all__ = ["gemma_rms_norm", "linear_quick_gelu", "quick_gelu", "rms_norm", "rms_norm_quant", "vector_norm"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _norm_config(offset: float, summed: torch.dtype | None, *recipe: Any) -> NormConfig:
    return NormConfig(
        offset=offset,
        roundings=(("sum", dtype_name(summed)),) if summed and summed.itemsize == 2 else (),
        sum_dtype=dtype_name(summed) if summed else None,
        quant=_quant.to_nearest(*recipe) if recipe else None,
    )


@constant_when_compiled  # Dynamo cannot trace JSON
def _norm_json(*settings: Any) -> str:
    return _norm_config(*settings).to_json()


@constant_when_compiled
def _linear_json(dtype: torch.dtype) -> str:
    tf32 = dtype == torch.float32 and allows_tf32()
    return LinearConfig(dtype_name(dtype), activation="quick_gelu", tf32=tf32).to_json()


@constant_when_compiled
def _tag_json(target: str) -> str:
    return compile_tag(target).to_json()


_QUICK_GELU_JSON = _quick_gelu.QuickGeluConfig().to_json()


def _check(name: str, tensor: Tensor, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected float16, bfloat16, float32 or float64")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {x.device}")


def _check_like_x(name: str, tensor: Tensor, x: Tensor) -> None:
    _check(name, tensor, x)
    if tensor.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but x has shape {tuple(x.shape)}")


def _check_columns(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None:
        _check(name, tensor, x)
        if tensor.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected ({x.shape[-1]},), the last dim of x")


def _check_norm(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None) -> None:
    _check("x", x, x)
    if x.dim() == 0:
        raise ValueError("x has shape (); a norm needs at least one dim")
    _check_columns("weight", weight, x)
    if residual is not None:
        _check_like_x("residual", residual, x)
    if not isinstance(eps, (int, float, torch.SymFloat)):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")


def _run_norm(args: NormArgs, offset: float, *recipe: Any) -> list[Tensor]:
    settings: tuple[Any, ...] = offset, None if args.residual is None else args.x.dtype, *recipe
    if inside_transform():
        return _norm_reference.results(args, _norm_config(*settings))
    return torch.ops.vendorfuse.rms_norm(*args, _norm_json(*settings), _tag_json(env.target()))


def _norm(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None, offset: float
) -> Tensor | tuple[Tensor, Tensor]:
    _check_norm(x, weight, eps, residual)
    results = _run_norm(NormArgs(x, residual, weight=weight, eps=eps), offset)
    return results[0] if residual is None else (results[0], results[1])


@overload
def rms_norm(x: Tensor, weight: Tensor | None = ..., eps: float = ..., residual: None = ...) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """RMSNorm over the last dim: `y`, or `(y, x + residual)` when given a residual.

    The sum is rounded to x's dtype. The rest is computed in fp32 and rounded once, to x's dtype.
    """
    return _norm(x, weight, eps, residual, offset=0.0)


@overload
def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float = ..., residual: None = ...) -> Tensor: ...
@overload
def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> tuple[Tensor, Tensor]: ...
@overload
def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float = ..., *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
def gemma_rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm` that scales by `1 + weight`, added in fp32."""
    if weight is None:
        raise TypeError("weight must be a tensor, not None")
    return _norm(x, weight, eps, residual, offset=1.0)


class Quantized(NamedTuple):
    values: Tensor
    scale: Tensor
    residual: Tensor | None
    unquantized: Tensor | None


def rms_norm_quant(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, residual: Tensor | None = None, *, dtype: torch.dtype,
    smooth: Tensor | None = None, group_size: int | None = None, scale: Tensor | float | None = None,
    keep_unquantized: bool = False,
) -> Quantized:  # fmt: skip
    """`rms_norm`, times `smooth`, quantized to int8 or fp8 so that `values * scale` comes nearest to it.

    There is an fp32 scale for each row, or for every `group_size` columns, unless one `scale` is given
    for all. Values round to nearest and saturate. No result has a gradient.
    """
    _check_norm(x, weight, eps, residual)
    _check_columns("smooth", smooth, x)
    if dtype not in _quant.DTYPES:
        raise TypeError(f"dtype is {dtype}; expected int8, float8_e4m3fn, float8_e4m3fnuz or float8_e5m2")
    if x.shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; an empty row has no scale")
    group = 0 if group_size is None else _checked_group(group_size, x, scale)
    static = None if scale is None else _checked_scale(scale, x)
    residual, weight, smooth = (None if tensor is None else tensor.detach() for tensor in (residual, weight, smooth))
    args = NormArgs(x.detach(), residual, weight=weight, smooth=smooth, static_scale=static, eps=eps)
    values, *rest = _run_norm(args, 0.0, dtype, static is None, group, bool(keep_unquantized))
    scales, *rest = rest if static is None else (static, *rest)
    return Quantized(values, scales, None if residual is None else rest[-1], rest[0] if keep_unquantized else None)


def _checked_group(group_size: int, x: Tensor, scale: Tensor | float | None) -> int:
    if scale is not None:
        raise ValueError("give group_size or scale, not both: a given scale serves the whole tensor")
    if not isinstance(group_size, int) or isinstance(group_size, bool):
        raise TypeError(f"group_size must be an int, not {type(group_size).__name__}")
    if group_size < 1 or x.shape[-1] % group_size:
        raise ValueError(f"group_size is {group_size}, which does not divide {x.shape[-1]}, the last dim of x")
    return operator.index(group_size)  # makes it a constant when compiled


def _checked_scale(scale: Tensor | float, x: Tensor) -> Tensor:
    if isinstance(scale, (int, float)):
        return torch.full((), scale, dtype=torch.float32, device=x.device)
    _check("scale", scale, x)
    if scale.numel() != 1:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; expected one element")
    return scale.detach().float()


def quick_gelu(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(1.702 * x)`, computed in fp32. `out` may be strided, and may be x itself."""
    _check("x", x, x)
    if out is None:
        if inside_transform():
            return activated(x, "quick_gelu")
        return torch.ops.vendorfuse.quick_gelu(x, _QUICK_GELU_JSON, _tag_json(env.target()))[0]

    _check_like_x("out", out, x)
    if out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but x has dtype {x.dtype}")
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride())):
        raise ValueError(f"out has strides {out.stride()}: several of its elements share one address")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        return out.copy_(quick_gelu(x.clone()))  # the backward needs x, which `out` may overwrite
    if (
        torch.compiler.is_compiling()
        or inside_transform()
        or not _quick_gelu.write_into(x, out, compile_tag(env.target()))
    ):
        out.copy_(quick_gelu(x))
    return out


def linear_quick_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`quick_gelu(F.linear(x, weight, bias))` in one GEMM. Like `F.linear`, it follows autocast and TF32."""
    given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, tensor in given.items():
        _check(name, tensor, x)
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, which does not multiply x of shape {tuple(x.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({weight.shape[0]},), the rows of weight")
    dtype = _multiplied_as(x)
    for name, tensor in given.items():
        if _multiplied_as(tensor) != dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but x has dtype {x.dtype}")
    if inside_transform():
        return _linear.forward(LinearArgs(x, weight, bias), LinearConfig(activation="quick_gelu"))
    return torch.ops.vendorfuse.linear(*LinearArgs(x, weight, bias), _linear_json(dtype), _tag_json(env.target()))[0]


def _multiplied_as(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = kind != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.linalg.vector_norm`, with its errors. Summed in fp32 and rounded once."""
    dims = () if dim is None else dim if isinstance(dim, (tuple, list)) else (dim,)
    kinds: list[tuple[object, Any]] = [(x, Tensor), (ord, (int, float)), (keepdim, bool), *((d, int) for d in dims)]
    is_usual = all(isinstance(arg, kind) for arg, kind in kinds) and (dtype is None or isinstance(dtype, torch.dtype))
    if not is_usual or inside_transform():
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)
    return torch.ops.vendorfuse.linalg_vector_norm(x, float(ord), dims, keepdim, dtype, _tag_json(env.target()))[0]
