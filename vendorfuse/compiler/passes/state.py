"""What the passes over one graph share."""

import functools
from dataclasses import dataclass, field

from torch.fx import GraphModule

from vendorfuse.compiler.ir.view import AtenView, Autocasts
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.report.model import Report
from vendorfuse.compiler.select.choose import Decision
from vendorfuse.lowering.runtime.prebuild import Build


class Declined(Exception):
    """No further pass runs, and the graph goes to Inductor whole. Says why."""


@dataclass
class GraphState:
    gm: GraphModule
    options: Options
    edits: bool  # else the passes only decide and report
    in_detail: bool  # the report gets each site's launches and traffic
    autocasts: Autocasts = ()  # those that are open around the graph
    is_region: bool = False  # a checkpointed part of a graph, whose other nodes are not seen
    build: Build | None = None  # starts building a kernel
    decisions: list[Decision] = field(default_factory=list)  # in the graph's order
    region_decisions: list[Decision] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    report: Report = field(default_factory=Report)

    @functools.cached_property
    def view(self) -> AtenView:
        """Of the graph as it was before any pass edited it."""
        return AtenView(self.gm.graph, self.autocasts)

    @property
    def lowered(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.reason is None]
