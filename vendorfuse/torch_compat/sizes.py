"""Symbolic numbers."""

import math
from typing import Any

import torch

Size = int | torch.SymInt


def statically_known_true(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds at every size. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.statically_known_true(condition)


def guard_or_true(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds, with a guard on the answer. True if that depends on data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.guard_or_true(condition)


def hint(number: Any) -> Any:
    """A symbolic number's value in the example. Adds no guard.

    A size that depends on data is taken to be 4096, and such a float to be NaN.
    """
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    if number.node.hint is not None or isinstance(number, torch.SymFloat):
        return math.nan if number.node.hint is None else number.node.hint
    size, examples = expression(number), _examples(number)
    return int(size.subs({symbol: examples.get(symbol, 4096) for symbol in size.free_symbols}))


def depends_on_data(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def guard(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> None:
    """Make Dynamo recompile when the number changes."""
    if isinstance(number, torch.SymBool):
        bool(number)
    else:
        (float if isinstance(number, torch.SymFloat) else int)(number)


def guard_is_forbidden(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> bool:
    """Whether `guard` would break a promise of the user's `mark_dynamic`. Dynamo raises then."""
    if isinstance(number, (int, float)):
        return False
    for tracked in number.node.shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints):
            if constraint and not constraint.warn_only and not is_static(size):
                is_narrowed = hasattr(constraint, "vr") or not isinstance(number, torch.SymBool)
                if is_narrowed and expression(size).free_symbols & expression(number).free_symbols:
                    return True
    return False


def expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return number.node.expr


def symbols(size: Size) -> dict[Any, torch.SymInt]:
    """Those that it is made of and that do not depend on data, each as a size of its own."""
    if isinstance(size, int):
        return {}
    shape_env, examples = size.node.shape_env, _examples(size)
    found = (symbol for symbol in expression(size).free_symbols if symbol in examples)
    return {symbol: shape_env.create_symintnode(symbol, hint=int(examples[symbol])) for symbol in found}


def _examples(size: torch.SymInt | torch.SymFloat) -> dict[Any, Any]:
    shape_env = size.node.shape_env
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


def is_static(size: Size) -> bool:
    return isinstance(size, int) or bool(expression(size).is_number)
