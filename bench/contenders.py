"""The benchmarked operators, as a model writes them, and everyone who can run them."""

import functools
import importlib.util
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench import ceiling

EPS = 1e-6
Call = Callable[..., Any]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


@dataclass(frozen=True)
class Operator:
    fn: Call
    tensors: int  # full-size inputs, and as many results
    weighted: bool


OPERATORS = {
    "rms_norm": Operator(rms_norm, 1, True),
    "add_rms_norm": Operator(add_rms_norm, 2, True),
    "quick_gelu": Operator(quick_gelu, 1, False),
}


@dataclass(frozen=True)
class Case:
    operator: str
    train: bool  # forward and backward
    rows: int
    width: int
    dtype: torch.dtype

    @property
    def bytes_moved(self) -> int:
        """The least possible: the backward reads one saved tensor and the gradients, and writes one."""
        tensors = OPERATORS[self.operator].tensors
        return (2 * tensors + self.train * (tensors + 2)) * self.rows * self.width * self.dtype.itemsize

    def input_sets(self, count: int) -> list[tuple[list[Tensor], list[Tensor]]]:
        """(arguments, gradients of the results). All share one weight."""
        operator = OPERATORS[self.operator]

        def random(tensors: int, *shape: int, grad: bool) -> list[Tensor]:
            return [torch.randn(shape, dtype=self.dtype, device="cuda", requires_grad=grad) for _ in range(tensors)]

        weight = random(operator.weighted, self.width, grad=self.train)
        return [
            (
                random(operator.tensors, self.rows, self.width, grad=self.train) + weight,
                random(operator.tensors * self.train, self.rows, self.width, grad=False),
            )
            for _ in range(count)
        ]


def step(fn: Call, args: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """fn's results and, given their gradients, those of its arguments."""
    results = fn(*args)
    results = [results] if isinstance(results, Tensor) else list(results)
    return [*(result.detach() for result in results), *(torch.autograd.grad(results, args, grads) if grads else ())]


def _compiled(fn: Any, **settings: Any) -> Call:
    own_code = types.FunctionType(fn.__code__.replace(), fn.__globals__)  # Dynamo limits the compiles of one
    return torch.compile(own_code, fullgraph=True, dynamic=False, **settings)


def _liger(case: Case) -> Call | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    function = {"rms_norm": LigerRMSNormFunction, "add_rms_norm": LigerFusedAddRMSNormFunction}.get(case.operator)
    return function and (lambda *args: function.apply(*args, EPS, 0.0, "llama", False))


def _flag_gems(case: Case) -> Call | None:
    import flag_gems

    if case.operator == "rms_norm":
        return lambda x, weight: flag_gems.rms_norm(x, [case.width], weight, EPS)
    if case.operator == "add_rms_norm" and not case.train:  # in place, and with no backward
        return lambda x, residual, weight: flag_gems.fused_add_rms_norm(x, residual, [case.width], weight, EPS)
    return None


def contenders(case: Case, max_autotune: bool) -> dict[str, Call]:
    fn = OPERATORS[case.operator].fn
    fns = {
        "vendorfuse": _compiled(fn, backend="vendorfuse", options={"vendorfuse.strict": True}),
        "eager": fn,
        "inductor": _compiled(fn),
        "max-autotune": _compiled(fn, mode="max-autotune-no-cudagraphs") if max_autotune else None,
        "liger": _liger(case) if importlib.util.find_spec("liger_kernel") else None,
        "flaggems": _flag_gems(case) if importlib.util.find_spec("flag_gems") else None,
    }
    return {name: functools.partial(step, fn) for name, fn in fns.items() if fn}


def ceilings(case: Case) -> list[Call]:
    def call(block: int, warps: int, args: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        inputs = args[: OPERATORS[case.operator].tensors]
        results = ceiling.move(inputs, len(inputs), block, warps)
        saved = results[-1] if len(inputs) > 1 else inputs[0]
        return results + (ceiling.move([saved, *grads], 1, block, warps) if grads else [])

    return [functools.partial(call, *settings) for settings in ceiling.SETTINGS]
