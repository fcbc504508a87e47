"""An op that allocates its results and launches kernels. A fused op's implementation calls these."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.args import Role, names_with, with_signature
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.runtime import recording
from vendorfuse.lowering.runtime.plan import Plan
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.tensors import without_autocast


@dataclass(frozen=True, kw_only=True, eq=False)
class KernelOp:
    """One that updates an argument in place has no results: torch could not take it apart otherwise."""

    name: str  # in torch.ops.vendorfuse
    args: Any  # a NamedTuple: see `lowering.args`
    allocate: Callable[[Any, Any], list[Tensor]]  # its results, for the args and the config
    plan: Callable[[Any, Any, list[Tensor], Target], Plan]  # for those two, the results and the target
    reference: Callable[[Any, Any], Sequence[Tensor | None]]  # the results' values, in plain PyTorch
    replayed: bool = False  # it launches its kernels itself. Else Inductor does

    def __call__(self, args: Any, config: OpConfig, tag: CompileTag) -> list[Tensor]:
        return getattr(torch.ops.vendorfuse, self.name)(*args, config.to_json(), tag.to_json()) or []

    @functools.cached_property
    def written(self) -> list[str]:
        return names_with(self.args, Role.WRITTEN)

    def declared(self, body: Callable[..., list[Tensor]]) -> Callable[..., Any]:
        """`body` with the op's signature. Like the methods below, it takes the inputs as torch passes them."""

        def function(*inputs: Any) -> list[Tensor] | None:
            return body(*inputs) or None

        return with_signature(function, self.args, None if self.written else list[Tensor])

    def schema(self) -> str:
        return torch.library.infer_schema(self.declared(self.fake), mutates_args=self.written)

    def results_for(self, inputs: Sequence[Any]) -> list[Tensor]:
        return self.allocate(self.args(*inputs[:-2]), OpConfig.from_json(inputs[-2]))

    def plan_for(self, inputs: Sequence[Any], results: list[Tensor]) -> Plan:
        target = CompileTag.from_json(inputs[-1]).target_on(inputs[0].device)
        return self.plan(self.args(*inputs[:-2]), OpConfig.from_json(inputs[-2]), results, target)

    def fake(self, *inputs: Any) -> list[Tensor]:
        results = self.results_for(inputs)
        if recording.is_active():
            recording.record(self.plan_for(inputs, results))
        return results

    def fall_back(self, *inputs: Any) -> list[Tensor]:
        """The reference's values, laid out as the kernels' results are."""
        args, config = self.args(*inputs[:-2]), OpConfig.from_json(inputs[-2])
        with torch.no_grad(), without_autocast(inputs[0].device):
            if self.written:
                self.reference(args, config)
                return []
            # Torch switches autograd off inside an op, and the reference of a backward needs it.
            with torch.inference_mode(False), torch.no_grad():
                values: Any = self.reference(args, config)
            return [result.copy_(value) for result, value in zip(self.allocate(args, config), values, strict=True)]
