"""A match's speed-up over what would run in its place: measured on the card, or estimated by its op."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import torch

from vendorfuse.compiler.ir.value import Value, signature
from vendorfuse.compiler.ir.view import viewed_parameter
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.select import cost_model
from vendorfuse.lowering.args import Role, with_role
from vendorfuse.lowering.op import Search
from vendorfuse.lowering.runtime import availability, fallback
from vendorfuse.lowering.samples import Sample, TensorSpec
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.tuning import autotune
from vendorfuse.lowering.tuning.result import Timing
from vendorfuse.torch_compat.inductor import autotunes_gemms, is_deterministic, multiplies_by_reduction
from vendorfuse.torch_compat.sizes import hint, is_static
from vendorfuse.torch_compat.tensors import fake_run, tree_map_only

T = TypeVar("T")


def can_time() -> bool:
    return not availability.interpreting()


def _may_win_unproven(match: Match, target: Target) -> bool:
    return bool(match.op.autotuning and match.op.autotuning.with_any_blas and target.times_decode)


def _may_prefetch(match: Match) -> bool:
    """As far as its own arguments tell. Its neighbours are not chosen yet."""
    weights = with_role(match.args, Role.WEIGHT, Role.PREFETCHED)
    return all(map(viewed_parameter, weights)) and all(map(is_static, match.args[0].shape))


class Estimator:
    """For one graph, whose layers ask the same questions."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._answers: dict[Any, Any] = {}
        self._timings: list[tuple[Match, Timing]] = []
        self.is_dry_run = options.dry_run

    def speed_up(self, match: Match, target: Target, stored: Collection[Value]) -> float | str:
        """Or the reason why it is not chosen. `stored` holds the values that earlier fused ops leave in memory."""
        if self._options.force or not self._has_rival(match, target):
            return self._why_faulty(match, target) or 1.0
        if reason := cost_model.why_slower(match, stored, self._options):
            return reason
        if search := self._needed_search(match, target):
            failure = None if self.is_dry_run else fallback.why_failed(match.op.kernel_ops)
            return availability.triton_problem() or self._asked(search.why_never, match) or failure or 1.0
        if self._is_timed(match, target):
            if fault := self._why_faulty(match, target):
                return fault
            timing = self._measured(match, target)
            return timing.why_lost or timing.speed_up
        estimate = self._estimated(match, target)
        return estimate if isinstance(estimate, str) else self._why_faulty(match, target) or estimate

    def is_confirmed_on_card(self, match: Match, target: Target) -> bool:
        """Whether, once it is chosen, it must still win a timing, as no measured rule covers this card and shape."""
        if self._needed_search(match, target):
            return True
        is_estimated = (
            match.op.autotuning and match.op.autotuning.on_proven_targets and not self._is_timed(match, target)
        )
        return bool(is_estimated) and not target.is_swept and self._may_time()

    def confirm(self, match: Match, target: Target) -> tuple[Match, Timing]:
        """With the settings that won."""
        if not (search := match.op.search_on(target)):
            match = self.as_chosen(match, target)
            return match, self._measured(match, target)
        sample = self._asked(search.sample, match, _may_prefetch(match))
        is_one_row = math.prod(sample.args[0].shape[:-1]) == 1 and all(map(is_static, match.args[0].shape))
        against_reduction = multiplies_by_reduction(self._options.inductor, is_one_row or search.by_vectors)
        device = match.result.tensor.device
        timing = autotune.timing(sample, target.name, device, self._options.strict, against_reduction)
        if timing.why_lost:
            return match, timing
        tuned = replace(match, config=replace(match.config, **search.candidates(sample, target)[timing.candidate]))
        return tuned, timing._replace(fault=self._why_faulty(tuned, target))  # at the other sizes that it may meet

    def timing_of(self, match: Match) -> Timing | None:
        """If `speed_up` has asked the card."""
        return next((timing for timed, timing in self._timings if timed is match), None)

    def as_chosen(self, match: Match, target: Target) -> Match:
        was_timed = self._is_timed(match, target) and all(map(is_static, match.result.shape))
        autotuning = match.op.autotuning
        if (
            autotuning is None
            or self._options.force
            or was_timed
            or not (target.proven or _may_win_unproven(match, target))
        ):
            return match
        return replace(match, config=autotuning.for_any_size(match.config))

    def _has_rival(self, match: Match, target: Target) -> bool:
        """A library's kernel always is one. Inductor's is none where it is missing, or against interpreted kernels."""
        if match.op.autotuning:
            return True
        is_interpreted = not self._options.dry_run and match.op.implementation and availability.interpreting()
        return availability.has_inductor(target, match.result.tensor.device) and not is_interpreted

    def _may_time(self) -> bool:
        """A dry run answers for the real compile."""
        options = self._options
        return not options.force and not is_deterministic(options.inductor) and (options.dry_run or can_time())

    def _needed_search(self, match: Match, target: Target) -> Search | None:
        search = match.op.search_on(target)
        return search if search and self._may_time() and not self._asked(search.has_rule, match, target) else None

    def _is_timed(self, match: Match, target: Target) -> bool:
        """Under max-autotune, every match is timed before any is chosen."""
        autotuning = match.op.autotuning
        if autotuning is None or (target.proven and not autotuning.on_proven_targets) or match.op.search_on(target):
            return False
        return autotunes_gemms(self._options.inductor) and not self.is_dry_run and self._may_time()

    def _why_faulty(self, match: Match, target: Target) -> str | None:
        if self._options.dry_run or not match.op.implementation:
            return None
        return availability.why_faulty(match.fake_args, match.config, target, match.trains)

    def _estimated(self, match: Match, target: Target) -> float | str:
        if match.op.autotuning and not target.proven and is_deterministic(self._options.inductor):
            return f"its kernel has not been timed on {target.name}, and deterministic algorithms rule out a timing"
        if match.op.autotuning and not (target.proven or (_may_win_unproven(match, target) and self._may_time())):
            return f"its kernel has not been timed on {target.name}; max-autotune measures it on the card"
        if match.op.autotuning and (problem := availability.triton_problem()):
            return problem
        return self._asked(match.op.estimate, match, target, match.trains)

    def _measured(self, match: Match, target: Target) -> Timing:
        """A dynamic size is timed at its first value."""

        def described(arg: Any) -> Any:
            if not isinstance(arg, Value):
                return hint(arg)
            return TensorSpec(tuple(map(hint, arg.shape)), arg.dtype, match.trains and arg.requires_grad)

        sample = Sample(match.config, match.args._make(map(described, match.args)))
        timing = autotune.timing(sample, target.name, match.result.tensor.device, self._options.strict)
        self._timings.append((match, timing))
        return timing

    def _asked(self, question: Callable[..., T], match: Match, *rest: Any) -> T:
        """One of the op's functions, on the match's tensors."""
        key = question, signature(match.fake_args), match.config, *rest
        if key[1] is None or key not in self._answers:
            with fake_run(match.result.tensor):
                args = tree_map_only(torch.Tensor, torch.Tensor.detach, match.fake_args)
                self._answers[key] = question(args, match.config, *rest)
        return self._answers[key]
