"""What a fused op is. `runtime.dispatch.register` derives the rest from this record."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import samples
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.samples import Example, Sample
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target

Implementation = Callable[[Any, Any, CompileTag], list[Tensor]]


@dataclass(frozen=True)
class Search:
    """For an op of a decode step. Where the target has no rule, a few of its settings are timed on the card."""

    why_never: Callable[[Any, Any], str | None]  # it loses, whatever a timing would say
    has_rule: Callable[[Any, Any, Target], bool]
    sample: Callable[[Any, Any, bool], Sample]  # the call to time. The flag says whether it may prefetch its weights
    candidates: Callable[[Sample, Target], list[dict[str, int]]]  # each as the fields of the config that select it
    by_vectors: bool = False  # each of its products has one row, however many the call has


@dataclass(frozen=True)
class Autotuning:
    """For an op that replaces a library's call, or other ops of ours. It is used only where it is known to win."""

    baseline: Implementation  # the least work that would be done in its place. The values do not matter
    as_compiled: Implementation | None = None  # its own work, if Inductor would leave out some of the op's
    on_proven_targets: bool = True  # whether a timing is trusted there more than the estimate
    for_any_size: Callable[[Any], Any] = lambda config: config  # its config if only the estimate has chosen it
    with_any_blas: bool = False  # `for_any_size`, it may win without a proven GEMM. Cards that time decode then time it
    search: Search | None = None


@dataclass(frozen=True, kw_only=True)
class FusedOp:
    """One node in Dynamo's graph, which AOTAutograd traces through. Each function takes the args, then the config."""

    name: str  # in torch.ops.vendorfuse
    kernel: str  # what the report says runs
    args: Any  # a NamedTuple: see `args`
    config: type[OpConfig]  # a class that no other op has
    reference: Callable[[Any, Any], list[Tensor]]  # its meaning in plain PyTorch: its fallback and its test oracle

    # Layout and autograd around its kernel ops. Without one, the op stands for the torch ops of its reference.
    implementation: Implementation | None = None
    kernel_ops: tuple[KernelOp, ...] = ()
    has_backward: bool = False
    why_unsupported: Callable[[Any, Any, Target], str | None] = lambda args, config, target: None

    # Its speed-up over what would run in its place, or why there is none. The last argument says whether it trains.
    estimate: Callable[[Any, Any, Target, bool], float | str] = lambda args, config, target, trains: 1.0
    autotuning: Autotuning | None = None

    splits: Callable[[Any, Any], Iterable[Split]] = lambda args, config: ()  # without any, it takes only replicas
    self_check_samples: Callable[[Any, Any, Target], list[Sample]] = samples.shrunk  # small, with the same kernels
    examples: Callable[[Target], Iterable[Example]] = lambda target: ()  # for `vendorfuse check` and the tests

    @property
    def overload(self) -> Any:
        return getattr(torch.ops.vendorfuse, self.name).default

    @property
    def is_replayed(self) -> bool:
        return any(kernel_op.replayed for kernel_op in self.kernel_ops)

    def search_on(self, target: Target) -> Search | None:
        """If this target times it as a chain of launches."""
        return self.autotuning.search if self.autotuning and target.times_decode else None


OPS: dict[type[OpConfig], FusedOp] = {}


def op_of(config: OpConfig) -> FusedOp:
    return OPS[type(config)]


def call(args: Any, config: OpConfig, tag: CompileTag) -> list[Tensor]:
    return op_of(config).overload(*args, config.to_json(), tag.to_json())
