"""Whether an op can take a match at all."""

import torch

from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.select import placement, subclasses
from vendorfuse.lowering.runtime import availability
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.dynamo import is_recompiling_often
from vendorfuse.torch_compat.inductor import emulates_precision_casts
from vendorfuse.torch_compat.sizes import guard_is_forbidden


def why_not(view: AtenView, match: Match, target: Target, options: Options) -> str | None:
    if disabled := [name for name in match.patterns if name in options.disable]:
        return f"the pattern {disabled[0]} is disabled"
    if match.op.implementation and (reason := _why_no_kernel(match, target, options)):
        return reason
    if not match.rounds_like_eager and emulates_precision_casts(options.inductor):
        return "emulate_precision_casts is on, and the kernel keeps more precision than the graph"
    if match.assumptions and is_recompiling_often():
        return "it would tie the graph to the value of a symbolic number, and this code keeps recompiling"
    if any(map(guard_is_forbidden, match.assumptions)):
        return "it would narrow a size that `mark_dynamic` has declared"
    return placement.why_not_replaceable(view, match) or subclasses.why_not(match)


def _why_no_kernel(match: Match, target: Target, options: Options) -> str | None:
    if reason := availability.why_unsupported(match.fake_args, match.config, target):
        return reason
    if any(value.dtype == torch.float64 for value in match.interior):
        return "no kernel computes in float64"
    if match.trains and not match.op.has_backward:
        return "its kernel has no backward"
    return None if options.dry_run else availability.why_not_runnable(target, match.result.tensor.device)
