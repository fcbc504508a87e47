"""Whether a kernel that competes with the vendor's BLAS is chosen: when it is forced, or wins on the user's card."""

from typing import Any

import torch

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import profit
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value
from vendorfuse.lowering import availability, faults, measure
from vendorfuse.lowering.fused_op import Input, Probe
from vendorfuse.lowering.targets.base import Target


def is_open(options: Options) -> bool:
    return options.force or (compat.autotunes_gemms(options.inductor) and not options.dry_run and can_time())


def can_time() -> bool:
    return not availability.interpreting()


def why_not_entered(match: Match, target: Target) -> str:
    """Where the contest is not open."""
    with compat.rehearsing(match.result.tensor):
        tensors = compat.tree_map_only(torch.Tensor, torch.Tensor.detach, match.tensors)
        unfit = availability.triton_problem() or match.variant.why_slow(target, tensors)
    return unfit or f"its kernel has not been timed on {target.name}; max-autotune measures it on the card"


def speed_up(match: Match, target: Target, options: Options) -> float | str:
    """As measured, or 1 if it is forced. Otherwise the reason why it is not chosen."""
    if not options.force and _ends_in_activation(match) and (reason := profit.why_fused_later(match)):
        return reason  # so the pass that the race would charge the rival for would remain
    if not options.dry_run and (fault := availability.why_dropped(target, match.variant, match.tensors, match.trains)):
        return fault
    if options.force:
        return 1.0
    try:
        found = measure.speed_up(_probe(match), target.name, match.result.tensor.device)
    except Exception as error:  # no room on the card, say: that need not cost the rest of the graph its kernels
        if options.strict and not isinstance(error, torch.OutOfMemoryError):
            raise
        return faults.reason("its race", error)
    return found if found >= measure.MARGIN else f"on this card it ran at {found:.2f} times its rival's speed"


def _ends_in_activation(match: Match) -> bool:
    return bool(getattr(match.variant, "activation", None)) and not getattr(match.args, "down", None)


def _probe(match: Match) -> Probe:
    def described(arg: Any) -> Any:
        if not isinstance(arg, Value):
            return compat.hint(arg)
        return Input(tuple(map(compat.hint, arg.shape)), arg.dtype, trained=match.trains and arg.requires_grad)

    return Probe(match.variant, tuple(map(described, match.args)))
