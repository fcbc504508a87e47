"""The fused linear's record."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.layout import same_shape
from vendorfuse.lowering.op import Autotuning, FusedOp
from vendorfuse.lowering.ops.linear import autograd, blas, gluon, plan, reference, samples
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig, LinearArgs, LinearConfig
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint, is_static, statically_known_true

ADD_IS_FUSED_LATER = "it is faster to fuse the addition with the operation that follows it"


def on_matrices(run: Callable[..., Tensor | list[Tensor]], args: Any, config: Any, *tag: object) -> list[Tensor]:
    """Runs a linear of any kind on its `config.matrices`. The results get x's leading dims back."""
    found = run(config.matrices(args), config, *tag)
    return [y.view(*args.x.shape[:-1], y.shape[-1]) for y in ([found] if isinstance(found, Tensor) else found)]


def why_tiles_do_not_fit(args: Any, config: object, target: Target) -> str | None:
    """For any op whose tiles reach past its matrices, and whose indices have 32 bits."""
    if not target.masks_safely:
        return f"its tiles reach past the tensors, and on {target.name} even a masked-off address may fault"
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    if any(statically_known_true(tensor.numel() == 0) for tensor in tensors):
        return "it is empty"
    sizes = [hint(size) for tensor in tensors for size in (math.prod(tensor.shape[:-1]), *tensor.shape[-1:])]
    return "a side of a matrix does not fit in 32 bits" if max(sizes) >= 2**31 - 1024 else None


def _estimate(args: LinearArgs, config: LinearConfig, target: Target, trains: bool) -> float | str:
    args = config.unpacked(config.matrices(args))
    if args.down is not None and config.gate_half is not None:
        return "the gradients of a packed weight's halves would have to be copied side by side"
    if args.residual is not None and (trains or not is_static(args.x.shape[0])):
        # In training the norm's backward would lose the add too. With dynamic rows it may have to be a pass.
        return f"{'in training' if trains else 'with a dynamic row count'}, {ADD_IS_FUSED_LATER}"
    if args.down is not None and args.up is not None:
        dy, product = (args.x.new_empty((args.x.shape[0], width)) for width in args.down.shape)
        backward = GemmArgs(dy, args.down.t(), aux=product, aux_up=product)
        if isinstance(found := gluon.estimate(target, backward, GemmConfig(config.activation, backward=True)), str):
            return found
    forward = GemmConfig(config.activation, save_preactivation=trains and config.needs_preactivation(args))
    return gluon.estimate(target, GemmArgs(args.x, args.weight, args.up, aux=args.residual), forward)


def baseline(args: LinearArgs, config: LinearConfig, tag: CompileTag) -> list[Tensor]:
    """The BLAS, and one pass for the activation. Whatever else took the add would read one tensor more."""
    args = config.unpacked(config.matrices(args))
    y = F.linear(args.x, args.weight, args.bias)
    if config.activation:
        y = y.relu() if args.up is None else y * F.linear(args.x, args.up, args.up_bias)
    if args.down is not None:
        y = F.linear(y, args.down, args.down_bias)
    if args.residual is not None:
        y.detach()[: len(y) // 2].neg()
    return [y]


def _splits(args: LinearArgs, config: LinearConfig) -> Iterator[Split]:
    """Between rows; or between columns, as a column-parallel linear is, unless `down` sums over them."""
    last = args.x.dim() - 1
    if args.residual is not None and not same_shape(args.residual.shape[:-1], args.x.shape[:-1]):
        return
    for dim in range(last):
        yield Split(LinearArgs(x=dim, weight=None, residual=dim, up_x=dim, before=dim), dim)
    if args.down is None and args.before is None and config.gate_half is None:
        weight, up = (int(name in config.transposed) for name in ("weight", "up"))
        yield Split(LinearArgs(x=None, weight=weight, bias=-1, up=up, up_bias=-1, residual=-1), last)


LINEAR = register(
    FusedOp(
        name="linear",
        kernel="linear",
        args=LinearArgs,
        config=LinearConfig,
        reference=functools.partial(on_matrices, reference.forward),
        implementation=functools.partial(on_matrices, autograd.run),
        kernel_ops=(plan.GEMM, blas.ACCUMULATE),
        has_backward=True,
        why_unsupported=why_tiles_do_not_fit,
        estimate=_estimate,
        # The estimate is made again for each GEMM as it runs: the backward's, a shard's and those of other sizes.
        autotuning=Autotuning(baseline, for_any_size=lambda config: replace(config, blas_if_slower=True)),
        splits=_splits,
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
