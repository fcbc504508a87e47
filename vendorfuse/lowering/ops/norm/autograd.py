"""A row norm's kernels, over the last dim, as one differentiable function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import gradients
from vendorfuse.lowering.fused_op import named_dtype
from vendorfuse.lowering.rms_norm import definition
from vendorfuse.lowering.rms_norm.variant import MAX_READERS, Arguments, RMSNorm

_TENSORS = Arguments._fields[:-1]

Gradients = dict[str, Tensor | None]  # by the arguments' names


def run(args: Arguments, variant: RMSNorm, build: str) -> list[Tensor]:
    names, scale_dtype = variant.results, variant.scale_dtype
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in args[:-1])
    if training and args.residual is not None and variant.sum_dtype is None and not variant.quant:
        # The backward reads the sum, which takes half the memory of its two terms.
        variant = dataclasses.replace(variant, sum_dtype=variant.exact_sum_dtype)
    if training and scale_dtype:  # and it needs all bits of the scale
        variant = dataclasses.replace(variant, scale_dtype="float32")
    results = zip(names, _Kernels.apply(*args, variant, build, training))
    return [
        result.to(named_dtype(scale_dtype, result.dtype)) if name == "scale" else result for name, result in results
    ]


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        args, (variant, build, training) = Arguments(*inputs[:-3]), inputs[-3:]
        keeps_statistics = training and not variant.quant
        outputs = torch.ops.vendorfuse.rms_norm_forward(*args, keeps_statistics, variant.encode(), build)
        stored = dict(zip(variant.stored(keeps_statistics), outputs))
        if quant := variant.quant:
            stored["codes"] = stored["codes"].view(getattr(torch, quant.dtype))
            if quant.scales_by_column:
                stored["code_scale"] = stored["code_scale"].movedim(0, -1)

        if training:
            saved = {name: t for name, t in zip(_TENSORS, args) if t is not None}
            ctx.dtypes = {name: t.dtype for name, t in saved.items()}
            ctx.needed = {name for name, is_needed in zip(_TENSORS, ctx.needs_input_grad) if is_needed}
            if keeps_statistics:
                saved |= {name: t for name, t in stored.items() if name != "y"}
                if saved.pop("residual", None) is not None and not (variant.branch or "branch_weight" in saved):
                    del saved["x"]
            ctx.save_for_backward(*saved.values())
            ctx.set_materialize_grads(False)
            ctx.names, ctx.settings = list(saved), (args.eps, variant, build)
            _mark_constants(ctx, stored, variant)
        first, *rest = (stored[name] for name in variant.results)
        return first, *(result.detach() if result is first else result for result in rest)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.names, ctx.saved_tensors))
        eps, variant, build = ctx.settings
        if variant.quant:  # it has no backward kernel
            found = _by_definition(saved, eps, variant, variant.results, grads)
        else:
            dys = [grad for grad in grads[: variant.readers] if grad is not None]
            if len(dys) > MAX_READERS:  # the kernel reads no more, so Inductor adds up the rest
                rest = [dy.float() for dy in dys[MAX_READERS - 1 :]]
                dys[MAX_READERS - 1 :] = [sum(rest[1:], rest[0])]
            dsum = grads[-1] if variant.sum_dtype else None
            found = _through_norm_and_branch(saved, dys, dsum, ctx.dtypes, ctx.needed, eps, variant, build)
        return *(found.get(name) if name in ctx.needed else None for name in _TENSORS), None, None, None, None


def _mark_constants(ctx: Any, stored: Mapping[str, Tensor], variant: RMSNorm) -> None:
    """As in eager, a result has a gradient only if one of the arguments behind it has."""
    behind = {"x", "residual", "branch_weight"}
    constants = ["scale"] if behind & ctx.needed else ["scale", "sum"]  # a scale that has one is never returned
    if variant.quant and not (behind | {"gate", "weight", "bias"}) & ctx.needed:
        constants.append("y")
    ctx.mark_non_differentiable(*(stored[name] for name in constants if name in stored))


def _through_norm_and_branch(
    saved: Mapping[str, Tensor], dys: list[Tensor], dsum: Tensor | None,
    dtypes: Mapping[str, torch.dtype], needed: set[str], eps: float, variant: RMSNorm, build: str,
) -> Gradients:  # fmt: skip
    if "residual" not in dtypes:
        return _through_norm(saved, dys, None, dtypes["x"], None, needed, eps, variant, build)

    # The norm's input is the sum, and the gradient that it calls x's is that of the branch's term.
    has_branch = "x" in saved
    dx_dtype = saved["sum"].dtype if has_branch else dtypes["x"]
    is_shared = variant.branch_factor == 1 and dx_dtype == dtypes["residual"]
    dresidual_dtype = dtypes["residual"] if "residual" in needed and not is_shared else None
    found = _through_norm(
        {**saved, "x": saved["sum"]}, dys, dsum, dx_dtype, dresidual_dtype, needed, eps, variant, build
    )
    found.setdefault("residual", found["x"])
    dterm = found["x"]
    if not has_branch or dterm is None or not needed & {"x", "branch_weight"}:
        return found

    x, weight = saved["x"], saved.get("branch_weight")
    if variant.branch is None:
        assert weight is not None
        dweight = (dterm.float() * x).reshape(-1, x.shape[-1]).sum(0)
        return found | {"x": dterm.float() * weight, "branch_weight": dweight}
    inner = {"x": x, "scale": saved["branch_scale"]} | ({} if weight is None else {"weight": weight})
    wanted = {"weight"} if "branch_weight" in needed else set()
    branch = _through_norm(inner, [dterm], None, x.dtype, None, wanted, variant.branch_eps, variant.branch, build)
    return found | {"x": branch["x"], "branch_weight": branch.get("weight")}


def _through_norm(
    saved: Mapping[str, Tensor], dys: list[Tensor], dsum: Tensor | None, dx_dtype: torch.dtype,
    dresidual_dtype: torch.dtype | None, needed: set[str], eps: float, variant: RMSNorm, build: str,
) -> Gradients:  # fmt: skip
    """x's gradient includes the branch's factor. The residual's is there only if it is another tensor."""
    tensors = {name: saved.get(name) for name in ("x", "gate", "weight", "bias")}
    if dys and not gradients.need_definition(*dys, dsum):
        optional = {"residual": dresidual_dtype is not None} | {name: name in needed for name in list(tensors)[1:]}
        results = torch.ops.vendorfuse.rms_norm_backward(
            *tensors.values(), saved["scale"], saved.get("mean"), saved.get("root"), dys, dsum, eps,
            dx_dtype, dresidual_dtype, *list(optional.values())[1:], variant.encode(), build,
        )  # fmt: skip
        return dict(zip(["x", *filter(optional.get, optional)], results))
    return through_definition(tensors, dys, dsum, eps, variant)


def through_definition(
    tensors: Mapping[str, Tensor | None], dys: list[Tensor], dsum: Tensor | None, eps: float, variant: RMSNorm
) -> Gradients:
    """What the backward kernel gives, in the dtypes of the tensors."""
    found: Gradients = {}
    if dys:
        alone = dataclasses.replace(variant, branch=None, branch_factor=1.0, roundings=(), dtype="float32")
        found = _by_definition(tensors, eps, alone, ["y"] * len(dys), dys)
    dh = found.get("x")
    dh = dsum if dh is None else dh if dsum is None else dh + dsum
    return found | {"residual": dh, "x": dh if dh is None or variant.branch_factor == 1 else dh * variant.branch_factor}


def _by_definition(
    tensors: Mapping[str, Tensor | None], eps: float, variant: RMSNorm,
    results: Sequence[str], grads: Sequence[Tensor | None],
) -> Gradients:  # fmt: skip
    def forward(*inputs: Tensor | None) -> list[Tensor]:
        found = definition.forward(Arguments(**dict(zip(tensors, inputs)), eps=eps), variant)
        return [found[name] for name in results]

    return dict(zip(tensors, gradients.by_definition(forward, list(tensors.values()), grads)))
