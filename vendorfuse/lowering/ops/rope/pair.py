"""Two of the rope op in one launch. For inference."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering import layout
from vendorfuse.lowering.args import Float, Number, Table
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.op import Autotuning, FusedOp, call
from vendorfuse.lowering.ops.linear.op import why_tiles_do_not_fit
from vendorfuse.lowering.ops.rope import op as rope
from vendorfuse.lowering.ops.rope import plan
from vendorfuse.lowering.ops.rope.config import MAX_HEAD_WIDTH, RopeArgs, RopeConfig
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.samples import Example, Sample, TensorSpec
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target


class RopePairArgs(NamedTuple):
    q: Float  # too small for a trip through memory to matter
    k: Float
    cos: Table
    sin: Table = None
    q_weight: Float = None
    k_weight: Float = None
    eps: Number = 0.0

    @classmethod
    def of(cls, q: RopeArgs, k: RopeArgs) -> "RopePairArgs":
        return cls(q.x, k.x, q.cos, q.sin, q.weight, k.weight, q.eps)


@dataclass(frozen=True)
class RopePairConfig(OpConfig):
    """The two differ only in layout."""

    q: RopeConfig
    k: RopeConfig


def _each(args: RopePairArgs, config: RopePairConfig) -> list[tuple[RopeArgs, RopeConfig]]:
    q = RopeArgs(args.q, args.cos, args.sin, args.q_weight, args.eps)
    return [(q, config.q), (q._replace(x=args.k, weight=args.k_weight), config.k)]


def _implementation(args: RopePairArgs, config: RopePairConfig, tag: CompileTag) -> list[Tensor]:
    def laid_out(args: RopeArgs, config: RopeConfig) -> tuple[RopeArgs, list[int]]:
        args = rope.broadcast(args, config)
        return rope.walking_in(config.order or layout.dim_order(args.x), args)

    (q, q_order), (k, k_order) = (laid_out(*one) for one in _each(args, config))
    both = plan.PairArgs(q.x, k.x, q.cos, k.cos, q.sin, k.sin, q.weight, k.weight, args.eps)
    return list(map(layout.unpermuted, plan.PAIR(both, config.k, tag), (q_order, k_order)))


def _why_unsupported(args: RopePairArgs, config: RopePairConfig, target: Target) -> str | None:
    reasons = (rope.why_unsupported(*one, target) for one in _each(args, config))
    return why_tiles_do_not_fit(args, config, target) or next(filter(None, reasons), None)


def _estimate(args: RopePairArgs, config: RopePairConfig, target: Target, trains: bool) -> float | str:
    return rope.why_tables_cost_more(*_each(args, config)[0]) or 2.0  # one launch for two


def _self_check_samples(args: RopePairArgs, config: RopePairConfig, target: Target) -> list[Sample]:
    (q,), (k,) = (rope.self_check_samples(*one, target) for one in _each(args, config))
    return [_joined(q, k)]


def _joined(q: Any, k: Any) -> Sample:
    return Sample(RopePairConfig(q.config, k.config), RopePairArgs.of(q.args, k.args)).untrained()


def _example(rows: int, width: int, dtype: torch.dtype) -> Sample:
    q = rope.example(1.0, 8 * min(rows, 16), width, dtype)
    return _joined(q, Sample(q.config, q.args._replace(x=TensorSpec((min(rows, 16), 2, width), dtype))))


ROPE_PAIR = register(
    FusedOp(
        name="paired_rope",
        kernel="rope_pair",
        args=RopePairArgs,
        config=RopePairConfig,
        reference=lambda args, config: [rope.reference(*one)[0] for one in _each(args, config)],
        implementation=_implementation,
        kernel_ops=(plan.PAIR,),
        why_unsupported=_why_unsupported,
        estimate=_estimate,
        autotuning=Autotuning(
            baseline=lambda args, config, tag: [call(*one, tag)[0] for one in _each(args, config)],
            on_proven_targets=False,
        ),
        self_check_samples=_self_check_samples,
        examples=lambda target: (
            [Example("rms_norm+rope (q and k)", _example, 128, MAX_HEAD_WIDTH)] if target.masks_safely else []
        ),
    )
)
