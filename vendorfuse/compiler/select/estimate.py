"""Whether a kernel that competes with the vendor's BLAS is chosen: forced, by a race on the card, or by a rule."""

import dataclasses
import math
from typing import Any

import torch

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import profit
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value, signature
from vendorfuse.lowering import availability, faults, linear, measure
from vendorfuse.lowering.fused_op import Input, Probe
from vendorfuse.lowering.targets.base import Target


def can_time() -> bool:
    return not availability.interpreting()


def speed_up(match: Match, target: Target, options: Options, expected: dict[Any, float | str]) -> float | str:
    """As measured or expected, or 1 if it is forced. Otherwise the reason why it is not chosen.

    `expected` keeps the rule's answers for the graph's other layers.
    """
    assert isinstance(match.variant, measure.Contender)
    if options.force:
        return _why_dropped(match, target, options) or 1.0
    if reason := _why_unsuited(match, options):
        return reason
    if _races(match, target, options):
        return _why_dropped(match, target, options) or _raced(match, target, options)
    if not target.proven:
        return f"its kernel has not been timed on {target.name}; max-autotune measures it on the card"
    if problem := availability.triton_problem():
        return problem
    key = signature(match.tensors), match.variant, match.trains, target.name
    if key[0] is None or key not in expected:
        with compat.rehearsing(match.result.tensor):
            tensors = compat.tree_map_only(torch.Tensor, torch.Tensor.detach, match.tensors)
            expected[key] = match.variant.expected(target, tensors, match.trains)
    found = expected[key]
    return found if isinstance(found, str) else _why_dropped(match, target, options) or found


def as_chosen(match: Match, target: Target, options: Options) -> Match:
    """The rule is applied again to each GEMM as it runs: the backward's, a shard's and those of other sizes."""
    assert isinstance(match.variant, measure.Contender)
    was_timed = _races(match, target, options) and all(map(compat.is_static, match.result.shape))
    if options.force or was_timed or not target.proven:
        return match
    return dataclasses.replace(match, variant=match.variant.at_any_size())


def _races(match: Match, target: Target, options: Options) -> bool:
    assert isinstance(match.variant, measure.Contender)
    is_wanted = compat.autotunes_gemms(options.inductor) and match.variant.races(target)
    return is_wanted and not options.dry_run and can_time()


def _why_dropped(match: Match, target: Target, options: Options) -> str | None:
    return None if options.dry_run else availability.why_dropped(target, match.variant, match.tensors, match.trains)


def _why_unsuited(match: Match, options: Options) -> str | None:
    """What neither a race nor the rule would see."""
    if any(map(compat.depends_on_data, match.result.shape)):
        return "its size depends on data"
    if match.trains and compat.saves_only_matmuls(match.anchor.node.graph):
        return "selective checkpointing would save a matmul's result, but compute ours again"
    rows = math.prod(match.args[0].shape[:-1])
    if compat.fuses_into_matmuls(options.inductor, one_row=compat.known(rows == 1)) and (
        reason := profit.why_weight_unstored(getattr(match.args, "weights", ()))
    ):
        return reason
    if isinstance(match.args, linear.Arguments) and match.args.residual:
        return profit.why_unstored(match, match.args.residual)
    ends_in_activation = getattr(match.variant, "activation", None) and not getattr(match.args, "down", None)
    return profit.why_fused_later(match) if ends_in_activation else None


def _raced(match: Match, target: Target, options: Options) -> float | str:
    try:
        found = measure.speed_up(_probe(match), target.name, match.result.tensor.device)
    except Exception as error:  # no room on the card, say: that need not cost the rest of the graph its kernels
        if options.strict and not isinstance(error, torch.OutOfMemoryError):
            raise
        return faults.reason("its race", error)
    return found if found >= measure.MARGIN else f"on this card it ran at {found:.2f} times its rival's speed"


def _probe(match: Match) -> Probe:
    def described(arg: Any) -> Any:
        if not isinstance(arg, Value):
            return compat.hint(arg)
        return Input(tuple(map(compat.hint, arg.shape)), arg.dtype, trained=match.trains and arg.requires_grad)

    return Probe(match.variant, tuple(map(described, match.args)))
