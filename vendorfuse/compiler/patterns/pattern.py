"""What a pattern is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.match import Match, Miss

Earlier = Mapping[Value, Match]  # the matches at earlier anchors, not extended, by their results


@dataclass(frozen=True)
class Pattern:
    """It finds matches in one of three ways."""

    name: str  # as reports and the option `disable` have it

    # At an anchor: a value that one of these ATen ops has made.
    anchors: tuple[str, ...] = ()
    match: Callable[[Value], Match | Miss | None] = lambda anchor: None
    # By taking more into another pattern's match.
    extend: Callable[[Match, Earlier], Iterable[Match]] = lambda match, earlier: ()
    # From the whole graph, and all the matches of the other two kinds.
    combine: Callable[[AtenView, Sequence[Match]], Iterable[Match | Miss]] = lambda view, matches: ()
