"""A row norm's kernels, over the last dim, as one differentiable function."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.args import needs_gradient
from vendorfuse.lowering.config import dtype_name, named_dtype
from vendorfuse.lowering.layout import padded, present
from vendorfuse.lowering.ops.norm import modulation, plan, reference
from vendorfuse.lowering.ops.norm.config import NormArgs, NormBackwardArgs, NormBackwardConfig, NormConfig
from vendorfuse.lowering.ops.norm.reference import Gradients
from vendorfuse.lowering.tag import CompileTag

MAX_CONSUMERS = 3  # whose gradients the backward kernel reads
_TENSORS = NormArgs._fields[:-1]


@dataclass(frozen=True)
class _Backward:
    """What a forward leaves for its backward, besides tensors."""

    config: NormConfig
    tag: CompileTag
    eps: float
    dtypes: Mapping[str, torch.dtype]  # of the arguments
    needed: set[str]  # the arguments that get a gradient


def run(args: NormArgs, config: NormConfig, tag: CompileTag) -> list[Tensor]:
    names, scale_dtype, trains = config.results, config.scale_dtype, needs_gradient(args)
    if trains and not config.quant:
        config = replace(config, save_statistics=True)
        if args.residual is not None and config.sum_dtype is None:
            # The backward reads the sum, which takes half the memory of its two terms.
            config = replace(config, sum_dtype=config.exact_sum_dtype)
    if trains and scale_dtype:  # and it needs all bits of the scale
        config = replace(config, scale_dtype="float32")
    results = zip(names, _Function.apply(*args, config, tag, trains))
    return [
        result.to(named_dtype(scale_dtype, result.dtype)) if name == "scale" else result for name, result in results
    ]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        args, (config, tag, trains) = NormArgs(*inputs[:-3]), inputs[-3:]
        stored = dict(zip(config.stored, plan.FORWARD(args, config, tag)))
        if quant := config.quant:
            stored["quantized"] = stored["quantized"].view(getattr(torch, quant.dtype))
            if quant.scales_by_column:
                stored["quant_scale"] = stored["quant_scale"].movedim(0, -1)
        if trains:
            saved = {name: t for name, t in zip(_TENSORS, args) if t is not None}
            needed = {name for name, is_needed in zip(_TENSORS, ctx.needs_input_grad) if is_needed}
            ctx.state = _Backward(config, tag, args.eps, {name: t.dtype for name, t in saved.items()}, needed)
            if config.save_statistics:
                saved |= {name: t for name, t in stored.items() if name not in ("y", "y2")}
                has_branch = config.branch or saved.keys() & {"branch_weight", "mod_gate"}
                if saved.pop("residual", None) is not None and not has_branch:
                    del saved["x"]
            ctx.names = list(saved)
            ctx.save_for_backward(*saved.values())
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*(stored[name] for name in _constants(needed, config) if name in stored))
        first, *rest = (stored[name] for name in config.results)
        return first, *(result.detach() if result is first else result for result in rest)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, state = dict(zip(ctx.names, ctx.saved_tensors)), ctx.state
        if state.config.quant:  # it has no backward kernel
            found = reference.gradients_of(saved, state.eps, state.config, state.config.results, grads)
        elif state.config.modulation:
            found = modulation.backward(saved, state.eps, state.config, grads, state.needed)
        else:
            dys = present(grads[: state.config.consumers])
            if len(dys) > MAX_CONSUMERS:  # Inductor adds up the rest
                rest = [dy.float() for dy in dys[MAX_CONSUMERS - 1 :]]
                dys[MAX_CONSUMERS - 1 :] = [sum(rest[1:], rest[0])]
            found = _through_norm_and_branch(state, saved, dys, dsum=grads[-1] if state.config.sum_dtype else None)
        return *(found.get(name) if name in state.needed else None for name in _TENSORS), None, None, None, None


def _constants(needed: set[str], config: NormConfig) -> list[str]:
    """As in eager, a result has a gradient only if one of the arguments behind it has."""
    behind = {"x", "residual", "branch_weight", "mod_gate", "x2", "mod_gate2"}
    constants = ["scale"] if behind & needed else ["scale", "sum"]  # a scale that has one is never returned
    if (config.quant or config.modulation) and not (behind | {"gate", "weight", "bias"}) & needed:
        constants += [f"y{which}" for which in ("", "2") if not {f"mod_scale{which}", f"mod_shift{which}"} & needed]
    return constants


def _through_norm_and_branch(
    state: _Backward, saved: Mapping[str, Tensor], dys: list[Tensor], dsum: Tensor | None
) -> Gradients:
    config, dtypes, needed = state.config, state.dtypes, state.needed
    if "residual" not in dtypes:
        return _through_norm(state, saved, dys, None, {"x": dtypes["x"]})

    # The norm's input is the sum, and the gradient that it calls x's is that of the branch's term.
    has_branch = "x" in saved
    wanted = {"x": saved["sum"].dtype if has_branch else dtypes["x"]}
    if "residual" in needed and (config.branch_factor != 1 or wanted["x"] != dtypes["residual"]):
        wanted["residual"] = dtypes["residual"]
    found = _through_norm(state, {**saved, "x": saved["sum"]}, dys, dsum, wanted)
    found.setdefault("residual", found["x"])
    dterm = found["x"]
    if not has_branch or dterm is None or not needed & {"x", "branch_weight"}:
        return found

    x, weight = saved["x"], saved.get("branch_weight")
    if config.branch is None:
        assert weight is not None
        dweight = (dterm.float() * x).reshape(-1, x.shape[-1]).sum(0)
        return found | {"x": dterm.float() * weight, "branch_weight": dweight}
    inner = {"x": x, "scale": saved["branch_scale"]} | ({} if weight is None else {"weight": weight})
    inner_needed = {"weight"} if "branch_weight" in needed else set()
    inner_state = replace(state, config=config.branch, eps=config.branch_eps, needed=inner_needed)
    branch = _through_norm(inner_state, inner, [dterm], None, {"x": x.dtype})
    return found | {"x": branch["x"], "branch_weight": branch.get("weight")}


def _through_norm(
    state: _Backward,
    saved: Mapping[str, Tensor],
    dys: list[Tensor],
    dsum: Tensor | None,
    wanted: dict[str, torch.dtype],
) -> Gradients:
    """`wanted` has the dtype of x's gradient, which includes the branch's factor, and of any other for the residual."""
    given = {name: saved.get(name) for name in ("x", "scale", "gate", "weight", "bias", "mean", "root")}
    dy, dy2, dy3 = padded(dys, MAX_CONSUMERS)
    args = NormBackwardArgs(**given, dy=dy, dy2=dy2, dy3=dy3, dsum=dsum, eps=state.eps)
    if not dys or gradients.need_reference(*dys, dsum):
        return reference.backward(args, state.config)
    wanted = wanted | {name: saved[name].dtype for name in ("gate", "weight", "bias") if name in state.needed}
    config = NormBackwardConfig(state.config, tuple((name, dtype_name(dtype)) for name, dtype in wanted.items()))
    return dict(zip(wanted, plan.BACKWARD(args, config, state.tag)))
