"""Steps that guard against an index out of range, and that change nothing because a top-k gives none."""

import torch

from vendorfuse.compiler.ir.value import Value, constant, sizes
from vendorfuse.compiler.ir.walk import walk_back


def is_idle(step: Value) -> bool:
    """Whether it equals its first operand."""
    if step.op == "masked_fill" and sizes(step) == sizes(step.operands[0]):
        test = walk_back(step.args["mask"], lambda v: v.is_reshape)[-1]
        return test.op == "ge" and _is_below(test.operands[0], constant(test.args["other"]))
    if step.op not in ("clamp", "clamp_min", "clamp_max") or len(step.operands) != 1:
        return False
    low, high = (step.args.get(name) for name in ("min", "max"))
    limit = float("inf") if high is None else (constant(high) or 0) + 1
    keeps_dtype = step.dtype == step.operands[0].dtype
    return keeps_dtype and (low is None or constant(low) == 0) and _is_below(step.operands[0], limit)


def keeps_indices(step: Value) -> bool:
    """Whether it has the same indices in the same order."""
    if step.dtype not in (torch.int32, torch.int64):
        return False
    is_cast = step.op == "_to_copy" and step.tensor.device == step.operands[0].tensor.device
    return step.is_reshape or (is_cast and step.operands[0].dtype in (torch.int32, torch.int64)) or is_idle(step)


def _is_below(indices: Value, limit: float | None) -> bool:
    """And not negative."""
    topk = walk_back(indices, lambda v: keeps_indices(v) or (v.op == "sort" and v.output == 0))[-1]
    if limit is None or topk.op != "topk" or topk.output != 1 or not topk.shape:
        return False
    return sizes(topk.args["self"])[topk.args["dim"]] <= limit
