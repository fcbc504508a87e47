"""The unit of work that is checked and timed: a call of the model and, in training, its backward."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.benchmark.models import Workload
from vendorfuse.torch_compat.tensors import tree_leaves

Results = dict[str, Tensor]
Call = Callable[[], Results]


class Step:
    """Leaves the weights as they are, so that every contender computes the same thing every time."""

    def __init__(self, workload: Workload, model: Callable[..., Any] | None = None) -> None:
        self.workload, self.model = workload, workload.model if model is None else model
        named: dict[str, Tensor] = (
            dict(workload.model.named_parameters()) if isinstance(workload.model, torch.nn.Module) else {}
        )
        named |= {f"input {i}": tensor for i, tensor in enumerate(workload.inputs)}
        self.leaves = {f"the gradient of {name}": tensor for name, tensor in named.items() if tensor.requires_grad}
        self.seeds: list[Tensor] = []

    def __call__(self) -> Results:
        workload = self.workload
        torch.compiler.cudagraph_mark_step_begin()
        with workload.modes():
            returned = self.model(*workload.args, **workload.kwargs)
        workload.rewind()
        outputs = [leaf for leaf in tree_leaves(returned) if torch.is_tensor(leaf) and leaf.is_floating_point()]
        if not outputs:
            raise UsageError("the model returns no floating-point tensor, so its results cannot be checked")
        if not workload.train:
            return {f"output {i}": output for i, output in enumerate(outputs)}

        is_loss = outputs[0].dim() == 0
        outputs = [output for output in (outputs[:1] if is_loss else outputs) if output.requires_grad]
        if not outputs or not self.leaves:
            raise UsageError("there is nothing to train: no parameter or input has a gradient")
        self.seeds = self.seeds or [torch.ones_like(output) if is_loss else _noise(output) for output in outputs]
        grads = torch.autograd.grad(outputs, list(self.leaves.values()), self.seeds, materialize_grads=True)
        return {f"output {i}": output.detach() for i, output in enumerate(outputs)} | dict(zip(self.leaves, grads))

    def generate(self) -> Results:
        """What the generate phase times. A call of the step itself forces the tokens, for the check."""
        with self.workload.modes():
            return {"tokens": self.model(*self.workload.args)}


def _noise(like: Tensor) -> Tensor:
    """A gradient for an output, the same in every dtype."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(like)


def copied(workload: Workload, convert: Callable[[Tensor], Tensor]) -> Workload:
    """Another model and inputs, which hold `convert` of each tensor."""
    converted = {id(tensor): convert(tensor) for tensor in (*workload.weights, *workload.inputs)}
    parts = {name: getattr(workload, name) for name in ("model", "args", "kwargs", "cache")}
    return replace(workload, **copy.deepcopy(parts, converted))


def switch_off_dropout(workload: Workload) -> bool:
    """No two compilers draw the same numbers, so their results could not be checked. Says whether there was any."""
    found = False
    for module in workload.model.modules() if isinstance(workload.model, torch.nn.Module) else ():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and "Drop" in type(module).__name__)
            if is_rate and isinstance(value, float) and value:
                setattr(module, name, 0.0)
                found = True
    return found
