"""The row norms in plain PyTorch: their meaning, their fallback and their test oracle."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.fused_op import named_dtype, rounded
from vendorfuse.lowering.rms_norm.quant import quantise
from vendorfuse.lowering.rms_norm.variant import Arguments, RMSNorm

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


def results(args: Arguments, variant: RMSNorm) -> list[Tensor]:
    found = forward(args, variant)
    # A cast for each reader, so that their gradients meet before it.
    return [found["wide_y"].to(found["y"].dtype) if name == "y" else found[name] for name in variant.results]


def forward(args: Arguments, variant: RMSNorm) -> dict[str, Tensor]:
    """The results and the statistics by name, over the last dim."""
    at = functools.partial(rounded, variant.roundings)
    wide = torch.promote_types(args.x.dtype, torch.float32)
    h = args.x.to(wide)
    statistics = {}
    if variant.branch:
        branch = forward(Arguments(h, weight=args.branch_weight, eps=variant.branch_eps), variant.branch)
        h, statistics["branch_scale"] = branch["y"], branch["scale"]
    elif args.branch_weight is not None:
        h = h * args.branch_weight.to(wide)
    h = at("branch", h if variant.branch_factor == 1 else h * variant.branch_factor)
    total = h if args.residual is None else at("sum", h + args.residual.to(wide))
    activation = at("activation", _ACTIVATIONS[variant.gate](args.gate.to(wide))) if variant.gate else 1

    h = at("input", total * activation if variant.gate_first else total)
    h = h.unflatten(-1, (variant.groups, h.shape[-1] // variant.groups))
    if variant.centred:
        mean = h.mean(-1, keepdim=True)
        mean = mean + (h - mean).mean(-1, keepdim=True)  # far from zero, the first sum loses its last bits
        h = at("centred", h - at("centre", mean))
        statistics["mean"] = mean.squeeze(-1)
    scale = _scale(h, args.eps, variant, statistics)
    y = _weighted(h, at("scale", scale), args.weight, variant).flatten(-2)
    y = at("normed", y if args.bias is None else y + args.bias.to(wide))
    y = at("result", y * activation if variant.gate and not variant.gate_first else y)

    results = statistics | {
        "wide_y": y,
        "y": y.to(named_dtype(variant.dtype, args.x.dtype)),
        "scale": scale.squeeze(-1).to(named_dtype(variant.scale_dtype, wide)),
        "sum": total.to(named_dtype(variant.sum_dtype, wide)),
    }
    if variant.quant:
        if args.smooth is not None:
            smooth = args.smooth.to(wide)
            y = at("smoothed", y / smooth if variant.quant.smooth_divides else y * smooth)
        results |= quantise(y, args.static_scale, variant.quant)
    return results


def _scale(h: Tensor, eps: float, variant: RMSNorm, statistics: dict[str, Tensor]) -> Tensor:
    at = functools.partial(rounded, variant.roundings)
    if variant.has_root:
        if variant.subgradient:
            root = torch.linalg.vector_norm(h, variant.power, -1, keepdim=True)
        else:
            root = at("mean", at("square", h.abs() ** variant.power).sum(-1, keepdim=True)) ** (1 / variant.power)
        root = at("root", root)
        statistics["root"] = root.squeeze(-1)
        return 1 / at("divisor", root.clamp_min(eps) if variant.divisor == "floored" else root + eps)
    reduce = torch.mean if variant.divisor == "rms" else torch.sum
    variance = at("variance", at("mean", reduce(at("square", h * h), -1, keepdim=True)) + eps)
    return 1 / at("root", variance.sqrt()) if "root" in dict(variant.roundings) else variance.rsqrt()


def _weighted(h: Tensor, scale: Tensor, weight: Tensor | None, variant: RMSNorm) -> Tensor:
    at = functools.partial(rounded, variant.roundings)
    if weight is None:
        return at("product", h * scale)
    gain = at("weight", weight.to(h.dtype)).reshape(h.shape[-2:])
    gain = at("gain", gain + variant.offset) if variant.offset else gain
    is_first = "weighted" in dict(variant.roundings)
    return at("product", at("weighted", h * gain) * scale if is_first else at("partial", h * scale) * gain)
