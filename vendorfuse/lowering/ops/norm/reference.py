"""The row norms in plain PyTorch: their meaning, their fallback and their test oracle."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.config import named_dtype, rounded
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.ops.norm.config import NormArgs, NormBackwardArgs, NormConfig
from vendorfuse.lowering.ops.norm.quant import quantize

Gradients = dict[str, Tensor | None]  # by the arguments' names
_GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


def results(args: NormArgs, config: NormConfig) -> list[Tensor]:
    found = steps(args, config)
    # A cast for each consumer, so that their gradients meet before it.
    return [found["wide_y"].to(found["y"].dtype) if name == "y" else found[name] for name in config.results]


def steps(args: NormArgs, config: NormConfig) -> dict[str, Tensor]:
    """The results and the statistics by name, over the last dim."""
    at = functools.partial(rounded, config.roundings)
    wide = torch.promote_types(args.x.dtype, torch.float32)
    statistics: dict[str, Tensor] = {}
    total = summed(args, config, statistics)
    activation = at("activation", _GATES[config.gate](args.gate.to(wide))) if config.gate else 1

    h = at("input", total * activation if config.gate_first else total)
    h = h.unflatten(-1, (config.groups, h.shape[-1] // config.groups))
    if config.centred:
        mean = h.mean(-1, keepdim=True)
        mean = mean + (h - mean).mean(-1, keepdim=True)  # far from zero, the first sum loses its last bits
        h = at("centred", h - at("centre", mean))
        statistics["mean"] = mean.squeeze(-1)
    scale = _scale(h, args.eps, config, statistics)
    y = _weighted(h, at("scale", scale), args.weight, config).flatten(-2)
    y = at("normed", y if args.bias is None else y + args.bias.to(wide))
    results = {}
    if modulation := config.modulation:
        if modulation.second_dtype:
            y2 = _modulated(y, args.mod_scale2, args.mod_shift2, modulation.offset, config)
            results["y2"] = y2.to(getattr(torch, modulation.second_dtype))
        y = _modulated(y, args.mod_scale, args.mod_shift, modulation.offset, config)
    y = at("result", y * activation if config.gate and not config.gate_first else y)

    results |= statistics | {
        "wide_y": y,
        "y": y.to(named_dtype(config.dtype, args.x.dtype)),
        "scale": scale.squeeze(-1).to(named_dtype(config.scale_dtype, wide)),
        "sum": total.to(named_dtype(config.sum_dtype, wide)),
    }
    if config.quant:
        if args.smooth is not None:
            smooth = args.smooth.to(wide)
            y = at("smoothed", y / smooth if config.quant.smooth_divides else y * smooth)
        results |= quantize(y, args.static_scale, config.quant)
    return results


def summed(args: NormArgs, config: NormConfig, statistics: dict[str, Tensor]) -> Tensor:
    """The residual with its branches, in at least fp32."""
    at = functools.partial(rounded, config.roundings)
    wide = torch.promote_types(args.x.dtype, torch.float32)
    h = args.x.to(wide)
    if config.branch:
        branch = steps(NormArgs(h, weight=args.branch_weight, eps=config.branch_eps), config.branch)
        h, statistics["branch_scale"] = branch["y"], branch["scale"]
    for factor in present([None if config.branch else args.branch_weight, args.mod_gate]):
        h = h * factor.to(wide)
    h = at("branch", h if config.branch_factor == 1 else h * config.branch_factor)
    if args.residual is None:
        return h
    residual = args.residual.to(wide)
    if args.x2 is not None:
        residual = at("sum", at("branch", args.x2.to(wide) * args.mod_gate2.to(wide)) + residual)
    return at("sum", h + residual)


def _modulated(y: Tensor, scale: Tensor | None, shift: Tensor | None, offset: float, config: NormConfig) -> Tensor:
    at = functools.partial(rounded, config.roundings)
    if scale is not None:
        y = y * at("mod_gain", scale.to(y.dtype) + offset if offset else scale.to(y.dtype))
    return y if shift is None else at("mod_product", y) + shift.to(y.dtype)


def _scale(h: Tensor, eps: float, config: NormConfig, statistics: dict[str, Tensor]) -> Tensor:
    at = functools.partial(rounded, config.roundings)
    if config.has_root:
        if config.subgradient:
            root = torch.linalg.vector_norm(h, config.power, -1, keepdim=True)
        else:
            root = at("mean", at("square", h.abs() ** config.power).sum(-1, keepdim=True)) ** (1 / config.power)
        root = at("root", root)
        statistics["root"] = root.squeeze(-1)
        return 1 / at("divisor", root.clamp_min(eps) if config.divisor == "floored" else root + eps)
    reduce = torch.mean if config.divisor == "rms" else torch.sum
    variance = at("variance", at("mean", reduce(at("square", h * h), -1, keepdim=True)) + eps)
    return 1 / at("root", variance.sqrt()) if "root" in dict(config.roundings) else variance.rsqrt()


def _weighted(h: Tensor, scale: Tensor, weight: Tensor | None, config: NormConfig) -> Tensor:
    at = functools.partial(rounded, config.roundings)
    if weight is None:
        return at("product", h * scale)
    gain = at("weight", weight.to(h.dtype)).reshape(h.shape[-2:])
    gain = at("gain", gain + config.offset) if config.offset else gain
    is_first = "weighted" in dict(config.roundings)
    return at("product", at("weighted", h * gain) * scale if is_first else at("partial", h * scale) * gain)


def backward(args: NormBackwardArgs, config: NormConfig) -> Gradients:
    """What the backward kernel gives, in the dtypes of the tensors."""
    found: Gradients = {}
    if dys := present([args.dy, args.dy2, args.dy3]):
        alone = replace(config, branch=None, branch_factor=1.0, roundings=(), dtype="float32")
        tensors = {"x": args.x, "gate": args.gate, "weight": args.weight, "bias": args.bias}
        found = gradients_of(tensors, args.eps, alone, ["y"] * len(dys), dys)
    dh = found.get("x")
    if args.dsum is not None:
        dh = args.dsum if dh is None else dh + args.dsum
    return found | {"residual": dh, "x": dh if dh is None or config.branch_factor == 1 else dh * config.branch_factor}


def gradients_of(
    tensors: Mapping[str, Tensor | None],
    eps: float,
    config: NormConfig,
    results: Sequence[str],
    grads: Sequence[Tensor | None],
) -> Gradients:
    """Given those of these results."""

    def forward(*inputs: Tensor | None) -> list[Tensor]:
        found = steps(NormArgs(**dict(zip(tensors, inputs)), eps=eps), config)
        return [found[name] for name in results]

    return dict(zip(tensors, gradients.by_reference(forward, list(tensors.values()), grads)))
