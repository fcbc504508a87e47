"""One call of each pattern's op, at any size. Together they reach every kernel and each of its branches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from vendorfuse.lowering import decode, linear
from vendorfuse.lowering.fused_op import Input, Probe, dtype_name
from vendorfuse.lowering.quick_gelu import QuickGELU
from vendorfuse.lowering.rms_norm import Arguments, RMSNorm
from vendorfuse.lowering.rms_norm.quant import to_nearest
from vendorfuse.lowering.rope import WIDEST_HEAD, Rope, RopePair
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.vector_norm import VectorNorm


class Entry(NamedTuple):
    name: str
    probe: Callable[[int, int, torch.dtype], Probe]  # for these rows, this width and this dtype
    width: int = 4096  # a usual one
    widest: int = 2**31


def _norm(tensors: str, rows: int, width: int, dtype: torch.dtype, **options: Any) -> Probe:
    """With x and the tensors named. It rounds as Llama does."""
    names = ["x", *tensors.split()]
    shapes = {name: (rows, width) if name in ("x", "residual", "gate") else (width,) for name in names}
    variant = RMSNorm(**options, sum_dtype=dtype_name(dtype) if "residual" in shapes else None)
    if dtype.itemsize == 2:
        points = ["partial"] * (not variant.offset) + ["sum"] * ("residual" in shapes)
        variant = replace(variant, roundings=tuple((point, dtype_name(dtype)) for point in points))
    inputs = {name: Input(shape, dtype, trained=not variant.quant) for name, shape in shapes.items()}
    return Probe(variant, Arguments(**inputs, eps=1e-6))


def _rope(turning: float, rows: int, width: int, dtype: torch.dtype) -> Probe:
    heads, half = math.gcd(rows, 8), max(int(width * turning) // 2, 1)
    table = Input((rows // heads, 1, 2 * half), dtype, trained=False)
    x = Input((rows // heads, heads, width), dtype)
    return Probe(Rope(half=half), (x, Input((width,), dtype), table, table, 1e-6))


def _rope_pair(rows: int, width: int, dtype: torch.dtype) -> Probe:
    q = _rope(1.0, 8 * min(rows, 16), width, dtype)
    assert isinstance(q.variant, Rope)
    fewer_heads = Input((min(rows, 16), 2, width), dtype)
    return Probe(RopePair(q=q.variant, k=q.variant), (*q.arguments[:2], fewer_heads, *q.arguments[1:])).untrained()


def _linear(tensors: str, activation: str, rows: int, width: int, dtype: torch.dtype) -> Probe:
    """With x, a square weight and the tensors named."""
    rows = min(rows, 2**24)
    shapes = {"x": (rows, width), "residual": (rows, width), "bias": (width,), "down_bias": (width,)}
    inputs = {name: Input(shapes.get(name, (width, width)), dtype) for name in ("x", "weight", *tensors.split())}
    return Probe(linear.Linear(activation=activation), linear.Arguments(**inputs))


def _decode(tensors: str, most_rows: int, rows: int, width: int, dtype: torch.dtype, **options: Any) -> Probe:
    """With x, a weight of 96 rows and the tensors named."""
    rows = min(rows, most_rows)
    shapes = {"x": (rows, width), "residual": (rows, width), "addend": (rows, 96), "bias0": (96,), "after": (1,)}
    shapes |= dict.fromkeys(("weight0", "weight1", "weight2", "up"), (96, width))
    inputs = {name: Input(shapes.get(name, (width,)), dtype) for name in ("x", "weight0", *tensors.split())}
    return Probe(decode.Decode(**options), decode.Arguments(**inputs, eps=1e-6)).untrained()


def _quick_gelu(rows: int, width: int, dtype: torch.dtype) -> Probe:
    return Probe(QuickGELU(), (Input((rows, width), dtype),))


def _vector_norm(p: float, dims: tuple[int, ...], rows: int, width: int, dtype: torch.dtype) -> Probe:
    return Probe(VectorNorm(p=p, dims=dims), (Input((rows, width), dtype, trained=p != 0),))


def entries(target: Target) -> Iterator[Entry]:
    int8, fp8 = to_nearest(torch.int8, True, 0, True), to_nearest(target.fp8, True, 0, False)
    norms: dict[str, tuple[str, dict[str, Any]]] = {
        "rms_norm": ("weight", {}),
        "add+rms_norm": ("residual weight", {}),
        "rms_norm (Gemma)": ("weight", {"offset": 1.0}),
        "add+rms_norm (Gemma)": ("residual weight", {"offset": 1.0}),
        "rms_norm+add+rms_norm": ("residual weight branch_weight", {"branch": RMSNorm(), "branch_eps": 1e-6}),
        "add+layer_norm": ("residual weight bias", {"centred": True, "readers": 3}),
        "gate+rms_norm": ("gate weight", {"gate": "silu", "gate_first": True, "groups": 2}),
        "layer_norm+gate": ("gate weight bias", {"centred": True, "gate": "silu"}),
        "add+rms_norm+quant (int8)": ("residual weight smooth", {"quant": int8}),
        "add+rms_norm+quant (fp8)": ("residual weight", {"quant": fp8}),
        "rms_norm+quant (fp8, groups)": ("weight", {"quant": to_nearest(target.fp8, True, 32, False)}),
        "vector_norm (normalize)": ("", {"divisor": "floored"}),
    }
    for name, (tensors, options) in norms.items():
        yield Entry(name, partial(_norm, tensors, **options))
    yield Entry("rms_norm+rope", partial(_rope, 1.0), 128, WIDEST_HEAD)
    yield Entry("rms_norm+rope (partial)", partial(_rope, 0.5), 128, WIDEST_HEAD)
    yield Entry("quick_gelu", _quick_gelu)
    rows, columns, whole = (1,), (0,), (0, 1)
    finite = (2, rows), (2, whole), (1, columns), (0, rows), (1.7, rows), (-2, rows)
    for p, dims in (*finite, (math.inf, whole), (-math.inf, columns)):
        yield Entry(f"vector_norm (p={p}, dim={','.join(map(str, dims))})", partial(_vector_norm, float(p), dims))
    if target.masks_safely:
        yield from _contenders()


def _contenders() -> Iterator[Entry]:
    yield Entry("linear+quick_gelu+linear", partial(_linear, "bias down down_bias", "quick_gelu"), 512, 1024)
    yield Entry("linear+linear+add (gated)", partial(_linear, "up down residual", "silu"), 512, 1024)
    summed, gemma = RMSNorm(sum_dtype="bfloat16"), RMSNorm(offset=1.0, branch=RMSNorm(), branch_eps=1e-6)
    few_rows: dict[str, tuple[str, int, dict[str, Any]]] = {
        "add+rms_norm+linear (1 row)": ("residual norm_weight weight1 weight2 bias0", 1, {"norm": summed}),
        "rms_norm+add+rms_norm+linear (16 rows, gated)": (
            "residual norm_weight branch_weight up after", 16, {"norm": gemma, "activation": "gelu_tanh"},
        ),
        "layer_norm+linear (16 rows)": ("norm_weight norm_bias", 16, {"norm": RMSNorm(centred=True)}),
        "linear+add (1 row)": ("addend after", 1, {}),
    }  # fmt: skip
    for name, (tensors, most_rows, options) in few_rows.items():
        yield Entry(name, partial(_decode, tensors, most_rows, **options), widest=2**16)
    yield Entry("rms_norm+rope (q and k)", _rope_pair, 128, WIDEST_HEAD)
