"""Linears, with what can ride in their epilogue and, at a few rows, in their prologue.

`product` reads a matmul as a linear, and `layer` adds what follows it. `gemm` and `decode` make matches of those.
"""

from collections.abc import Collection, Iterator, Sequence

from vendorfuse.compiler.aten_view import AtenView
from vendorfuse.compiler.patterns.linear import decode, gemm, layer
from vendorfuse.compiler.patterns.linear.layer import NAME
from vendorfuse.compiler.patterns.linear.product import Products
from vendorfuse.compiler.patterns.match import Match, Miss, Norm

__all__ = ["NAME", "find"]


def find(view: AtenView, others: Sequence[Match | Miss], disabled: Collection[str]) -> Iterator[list[Match]]:
    """`others` is what the other patterns have found. Each place is one match, as all of them overlap something."""
    products = Products(view.values)
    layers = list(layer.find(view.values, products, others))
    norms = [match for match in others if isinstance(match, Norm)]
    few = [own for own in layers if decode.takes_layer(own)]
    many = [own for own in layers if not decode.takes_layer(own)]
    for match in (*gemm.matches(many, products), *decode.matches(few, products, norms)):
        if set(match.patterns).isdisjoint(disabled) and _is_closed(match):
            yield [match]


def _is_closed(match: Match) -> bool:
    """Otherwise the graph would multiply again, for another reader."""
    return all(match.interior.issuperset(value.readers) for value in match.own_values.difference(match.results))
