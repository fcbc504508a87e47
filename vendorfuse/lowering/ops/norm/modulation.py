"""The backward of a modulated norm, in plain PyTorch.

Up to six sums over a sample's rows would not fit in the backward kernel's registers. So Inductor compiles this, as it
would have the graph's own backward.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from vendorfuse.lowering.config import rounded
from vendorfuse.lowering.layout import present
from vendorfuse.lowering.ops.norm.config import NormConfig
from vendorfuse.lowering.ops.norm.reference import Gradients


def backward(
    saved: Mapping[str, Tensor], eps: float, config: NormConfig, grads: Sequence[Tensor | None], needed: Collection[str]
) -> Gradients:
    """In fp32, given the gradients of the op's results."""
    assert config.modulation
    wide = {name: tensor.float() for name, tensor in saved.items()}
    sent = [(name, grad.float()) for name, grad in zip(config.results, grads) if grad is not None]
    dy, dy2, dsum = (_total([grad for name, grad in sent if name == result]) for result in ("y", "y2", "sum"))
    n, scale = _normalised(wide, eps, config)
    gain = wide["weight"] + config.offset if "weight" in wide else 1
    normed = n * gain + wide.get("bias", 0)

    terms: dict[str, Tensor] = {}  # not yet summed over the dims along which an argument is broadcast
    parts = []
    for which, grad in (("", dy), ("2", dy2)):
        if grad is not None:
            terms |= {f"mod_scale{which}": grad * normed, f"mod_shift{which}": grad}
            factor = wide.get(f"mod_scale{which}")
            parts.append(grad if factor is None else grad * (factor + config.modulation.offset))
    dh = dsum
    if (dnormed := _total(parts)) is not None:
        terms |= {"weight": dnormed * n, "bias": dnormed}
        g = dnormed * gain
        along_n = n * (g * n).mean(-1, keepdim=True)
        dh = _total([(g - g.mean(-1, keepdim=True) - along_n if config.centred else g - along_n) * scale, dsum])
    if dh is not None:
        terms |= {"x": dh, "residual": dh}
        for branch, gate in (("x", "mod_gate"), ("x2", "mod_gate2")):
            if gate in wide:
                terms |= {branch: dh * wide[gate], gate: dh * wide[branch]}
    return {
        name: term.sum_to_size(saved[name].shape) if name in saved else term
        for name, term in terms.items()
        if name in needed
    }


def _total(terms: Sequence[Tensor | None]) -> Tensor | None:
    given = present(terms)
    return sum(given[1:], given[0]) if given else None


def _normalised(saved: Mapping[str, Tensor], eps: float, config: NormConfig) -> tuple[Tensor, Tensor]:
    """The rows before the affine step, and their inverse rms. A second derivative needs the statistics' own."""
    h, again = rounded(config.roundings, "input", saved["sum" if "sum" in saved else "x"]), torch.is_grad_enabled()
    if config.centred:
        h = h - (h.mean(-1, keepdim=True) if again else saved["mean"])
    scale = (h.square().mean(-1, keepdim=True) + eps).rsqrt() if again else saved["scale"]
    return h * scale, scale
