"""Which matches on tensor subclasses a fused op can take: those on DTensors that its sharding rule covers."""

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.view import CONVERSION
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.lowering import sharding
from vendorfuse.lowering.layout import dim_order, permuted
from vendorfuse.torch_compat.sizes import statically_known_true
from vendorfuse.torch_compat.tensors import is_dtensor


def why_not(match: Match) -> str | None:
    """Reads whole shapes and placements, so that every rank decides alike."""
    wrapped = [value.subclass for value in (*match.inputs, *match.interior) if value.subclass is not None]
    if not wrapped:
        return None
    if others := [tensor for tensor in wrapped if not is_dtensor(tensor)]:
        return f"no kernel takes a {type(others[0]).__name__}"
    if any(value.op == CONVERSION for value in match.interior):
        return "a DTensor is made, unwrapped or redistributed inside it"
    args = match.args._make(arg.as_traced if isinstance(arg, Value) else None for arg in match.args)
    plan = sharding.plan(match.op.splits(args, match.config), args)
    if isinstance(plan, str):
        return plan
    # Dynamo has read the results' placements, and `to_local` shows them.
    if not (_lies_as(match.result, plan, match.views) and all(_lies_as(v, plan, ()) for v in match.side_results)):
        return "DTensor lays out one of its results otherwise than the kernel would"
    return None


def _lies_as(result: Value, plan: sharding.Plan, views: tuple[Value, ...]) -> bool:
    if not is_dtensor(result.subclass):
        return False
    for placed, cut in zip(result.subclass.placements, plan.cuts):
        dim = cut and _dim_after(views, cut.dim)
        if not sharding.is_placed(placed, dim) or (
            cut and (dim is None or not statically_known_true(result.shape[dim] == cut.size))
        ):
            return False
    order = dim_order(permuted(result.local, dim_order(result.tensor)))
    return list(order) == sorted(order)


def _dim_after(views: tuple[Value, ...], dim: int) -> int | None:
    """None if a reshape reaches it."""
    for view in views:
        if view.permutation:
            dim = view.permutation.index(dim)
        elif not same_shape(view.shape[: dim + 1], view.operands[0].shape[: dim + 1]):
            return None
    return dim
