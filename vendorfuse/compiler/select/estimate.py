"""A match's speed-up over what would run in its place: measured on the card, or estimated by its op."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from vendorfuse.compiler.ir.value import Value, signature
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.select import cost_model
from vendorfuse.lowering.runtime import availability, fallback
from vendorfuse.lowering.samples import Sample, TensorSpec
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.tuning import autotune
from vendorfuse.torch_compat.inductor import autotunes_gemms
from vendorfuse.torch_compat.sizes import hint, is_static
from vendorfuse.torch_compat.tensors import fake_run, tree_map_only


def can_time() -> bool:
    return not availability.interpreting()


class Estimator:
    """For one graph, whose layers ask the same questions."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._estimates: dict[Any, float | str] = {}

    def speed_up(self, match: Match, target: Target, stored: Collection[Value]) -> float | str:
        """Or the reason why it is not chosen. `stored` holds the values that earlier fused ops leave in memory."""
        if self._options.force or not self._has_rival(match, target):
            return self._why_faulty(match, target) or 1.0
        if reason := cost_model.why_slower(match, stored, self._options):
            return reason
        if self._is_timed(match, target):
            return self._why_faulty(match, target) or self._measured(match, target)
        estimate = self._estimated(match, target)
        return estimate if isinstance(estimate, str) else self._why_faulty(match, target) or estimate

    def as_chosen(self, match: Match, target: Target) -> Match:
        was_timed = self._is_timed(match, target) and all(map(is_static, match.result.shape))
        if match.op.autotuning is None or self._options.force or was_timed or not target.proven:
            return match
        return replace(match, config=match.op.autotuning.for_any_size(match.config))

    def _has_rival(self, match: Match, target: Target) -> bool:
        """A library's kernel always is one. Inductor's is none where it is missing, or against interpreted kernels."""
        if match.op.autotuning:
            return True
        is_interpreted = not self._options.dry_run and match.op.implementation and availability.interpreting()
        return availability.has_inductor(target, match.result.tensor.device) and not is_interpreted

    def _is_timed(self, match: Match, target: Target) -> bool:
        autotuning, options = match.op.autotuning, self._options
        if autotuning is None or (target.proven and not autotuning.on_proven_targets):
            return False
        return autotunes_gemms(options.inductor) and not options.dry_run and can_time()

    def _why_faulty(self, match: Match, target: Target) -> str | None:
        if self._options.dry_run or not match.op.implementation:
            return None
        return availability.why_faulty(match.fake_args, match.config, target, match.trains)

    def _estimated(self, match: Match, target: Target) -> float | str:
        if match.op.autotuning and not target.proven:
            return f"its kernel has not been timed on {target.name}; max-autotune measures it on the card"
        if match.op.autotuning and (problem := availability.triton_problem()):
            return problem
        key = signature(match.fake_args), match.config, match.trains, target.name
        if key[0] is None or key not in self._estimates:
            with fake_run(match.result.tensor):
                args = tree_map_only(torch.Tensor, torch.Tensor.detach, match.fake_args)
                self._estimates[key] = match.op.estimate(args, match.config, target, match.trains)
        return self._estimates[key]

    def _measured(self, match: Match, target: Target) -> float | str:
        """A dynamic size is timed at its first value."""

        def described(arg: Any) -> Any:
            if not isinstance(arg, Value):
                return hint(arg)
            return TensorSpec(tuple(map(hint, arg.shape)), arg.dtype, match.trains and arg.requires_grad)

        sample = Sample(match.config, match.args._make(map(described, match.args)))
        try:
            found = autotune.speed_up(sample, target.name, match.result.tensor.device)
        except Exception as error:  # no room on the card, say: that need not cost the rest of the graph its kernels
            if self._options.strict and not isinstance(error, torch.OutOfMemoryError):
                raise
            return fallback.reason("timing it", error)
        return found if found >= autotune.MIN_SPEED_UP else f"on this card it ran at {found:.2f} times the BLAS's speed"
