"""The implementations that are compared on a case, and its ceiling."""

import functools
import importlib.util
import types
from typing import Any

import torch
from torch import Tensor

from bench import ceiling
from bench.operators.cases import OPERATORS, Call, Case, LinearCase, as_list
from bench.operators.formulas import EPS
from bench.operators.linears import LINEARS


def step(fn: Call, args: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """fn's results and, given their gradients, those of its arguments."""
    results = as_list(fn(*args))
    trained = [arg for arg in args if arg.requires_grad]
    return [*(result.detach() for result in results), *(torch.autograd.grad(results, trained, grads) if grads else ())]


def compiled(fn: Any, **settings: Any) -> Call:
    # Dynamo limits the compiles of one code object.
    own_code = types.FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
    return torch.compile(own_code, fullgraph=True, dynamic=False, **settings)


def _liger(case: Case) -> Call | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return {
        "rms_norm": lambda *args: LigerRMSNormFunction.apply(*args, EPS, 0.0, "llama", False),
        "add_rms_norm": lambda *args: LigerFusedAddRMSNormFunction.apply(*args, EPS, 0.0, "llama", False),
        "add_layer_norm": lambda x, r, *weights: (LigerLayerNormFunction.apply(h := x + r, *weights, EPS), h),
    }.get(case.operator)


def _flag_gems(case: Case) -> Call | None:
    import flag_gems

    row = list(case.shape[-1:])
    if case.operator == "rms_norm":
        return lambda x, weight: flag_gems.rms_norm(x, row, weight, EPS)
    if case.train or isinstance(case, LinearCase):  # the others have no backward, and it has no epilogues
        return None
    if case.operator == "add_rms_norm":  # in place
        return lambda x, residual, weight: flag_gems.fused_add_rms_norm(x, residual, row, weight, EPS)
    if norm := OPERATORS[case.operator].norm:
        return lambda x: flag_gems.vector_norm(x, norm[0], None if norm[1] is None else [norm[1]])
    return None


def contenders(case: Case, max_autotune: bool) -> dict[str, Call]:
    fn = case.fn
    fns = {
        "vendorfuse": compiled(fn, backend="vendorfuse", options={"vendorfuse.strict": True}),
        "eager": fn,
        "inductor": compiled(fn),
        "max-autotune": compiled(fn, mode="max-autotune-no-cudagraphs") if max_autotune else None,
        "liger": _liger(case) if importlib.util.find_spec("liger_kernel") else None,
        "flaggems": _flag_gems(case) if importlib.util.find_spec("flag_gems") else None,
    }
    return {name: functools.partial(step, fn) for name, fn in fns.items() if fn}


def ceilings(case: Case) -> list[Call]:
    """Where an operator only reads a tensor, the ceiling reads one half of it and writes as much."""
    if isinstance(case, LinearCase):
        return [functools.partial(step, LINEARS[case.operator].bare)]
    operator = OPERATORS[case.operator]

    def call(block: int, warps: int, args: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        inputs = args[: operator.inputs]
        read = inputs if operator.writes else list(inputs[0].flatten().chunk(2)[:1])
        written = [case.dtype] * max(operator.writes, 1)
        if operator.quantises:
            written.append(torch.int8)
        results = ceiling.move(read, written, block, warps)
        if grads and operator.backward:
            reads, writes = operator.backward
            saved = [results[-1], inputs[0]] if operator.writes > 1 else inputs
            full_size = [grad for grad in grads if grad.numel() == inputs[0].numel()]
            results += ceiling.move([*saved[: reads - len(full_size)], *full_size], [case.dtype] * writes, block, warps)
        return results

    return [functools.partial(call, *settings) for settings in ceiling.SETTINGS]
