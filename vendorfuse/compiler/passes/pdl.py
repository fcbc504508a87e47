"""Which decode kernels may read their weights before the kernel ahead of them has ended.

Such a kernel lets the next one start only after it has waited for all before it. So once one of a graph's has
begun, nothing from outside the graph is still running, and a parameter that the graph never writes is safe.
The first in a graph never prefetches: an optimiser's step may be just ahead of it.
"""

import bisect
import dataclasses

import torch

from vendorfuse.compiler import placement
from vendorfuse.compiler.aten_view import AtenView, example, storages
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value, chain
from vendorfuse.lowering.decode import Arguments
from vendorfuse.torch_compat import is_static, known


def chained(view: AtenView, match: Match, earlier: Match | None) -> Match:
    """The match with the earlier one's result as an argument, which fixes their order, if that makes it safe."""
    args = match.args
    if not (earlier and isinstance(args, Arguments) and is_decode(earlier)):
        return match
    start, end = earlier.result.ready, placement.position(match)
    is_in_one_stream = bisect.bisect(view.barriers, placement.position(earlier)) == bisect.bisect(view.barriers, end)
    vectors = [vector for vector in (args.norm_weight, args.norm_bias, args.branch_weight) if vector]
    if (
        start <= end
        and is_in_one_stream
        and not view.writes_after(earlier.result)
        and all(_is_constant(view, w) for w in args.weights + vectors)
        and all(known(vector.shape[-1] == args.x.shape[-1]) for vector in vectors)  # or it is spread out first
    ):
        return dataclasses.replace(match, args=args._replace(after=earlier.result))
    return match


def is_decode(match: Match) -> bool:
    """At every size: with a dynamic row count, other kernels may run in its place."""
    return isinstance(match.args, Arguments) and all(map(is_static, match.args.x.shape))


def _is_constant(view: AtenView, weight: Value) -> bool:
    """Any other input may be copied on its way in, if it is misaligned."""
    node = chain(weight, lambda v: v.is_view)[-1].node
    is_parameter = node.op == "placeholder" and isinstance(example(node), torch.nn.Parameter)
    is_read_in_place = bool(weight.shape) and known(weight.tensor.stride(-1) == 1)
    # Inductor may put a write from the graph around a region anywhere before the weight's first reader.
    may_be_written = view.is_region or any(view.writes[storage] for storage in storages(node))
    return is_parameter and is_read_in_place and not may_be_written
