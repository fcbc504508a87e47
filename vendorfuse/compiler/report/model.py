"""What was found and what became of it, as data, and who hears of it."""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vendorfuse.compiler.report import text as report_text
from vendorfuse.lowering.runtime import fallback
from vendorfuse.lowering.runtime.recording import LaunchRecord
from vendorfuse.torch_compat.dynamo import is_tracing_to_file, trace_artifact

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Site:
    """One place where patterns were found."""

    patterns: tuple[str, ...]
    kernel: str | None  # None when it is left to Inductor
    reason: str | None  # why it is
    module: str  # its path in the model; "" outside any submodule
    source: str  # file:line
    target: str
    shape: tuple[int | str, ...]  # a dynamic size is a symbol's name
    dtype: str
    variant: dict[str, Any] = field(default_factory=dict, hash=False)  # the op's settings that are not its defaults
    launches: tuple[LaunchRecord, ...] = field(default=(), hash=False)  # forward, then backward; none without Triton
    bytes_saved: int = 0  # of memory traffic in one forward pass, against eager
    us: float | None = None  # of one call, if it was timed on the card
    inductor_us: float | None = None  # of what would run in its place
    awaits_timing: bool = False  # from `explain`: a real compile keeps the kernel only if it wins on the card


@dataclass(frozen=True)
class NearMiss:
    """A look-alike, which computes something else."""

    pattern: str
    reason: str
    module: str
    source: str


@dataclass(frozen=True)
class GraphBreak:
    """Where Dynamo had to stop. No pattern is found across it."""

    reason: str
    source: str


@dataclass(frozen=True)
class Leftover:
    """The matmuls and attention of one source line that no lowered site covers."""

    source: str
    module: str  # with `*` where the calls' paths differ
    ops: tuple[str, ...]
    dtypes: tuple[str, ...]  # in which their weights are stored, or else their largest operands
    count: int
    bytes: int  # of their operands and results in one forward pass, with each weight as it is stored


def by_line(leftovers: Iterable[Leftover]) -> list[Leftover]:
    """One for each source line, the largest first."""
    lines: dict[str, list[Leftover]] = {}
    for leftover in leftovers:
        lines.setdefault(leftover.source, []).append(leftover)
    summed = (
        Leftover(
            source=source,
            module=_common_path(each.module for each in like),
            ops=tuple(sorted({op for each in like for op in each.ops})),
            dtypes=tuple(sorted({dtype for each in like for dtype in each.dtypes})),
            count=sum(each.count for each in like),
            bytes=sum(each.bytes for each in like),
        )
        for source, like in lines.items()
    )
    return sorted(summed, key=lambda leftover: -leftover.bytes)


def _common_path(paths: Iterable[str]) -> str:
    levels = itertools.zip_longest(*(path.split(".") for path in paths))
    return re.sub(r"\*(\.\*)+$", "*", ".".join(names[0] if len(set(names)) == 1 else "*" for names in levels))


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # why whole graphs went to Inductor
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # of kernels, when it was too late to hand their graph to Inductor
    stored_tables: list[str] = field(default_factory=list)  # file:line of each table of sines that is computed once
    leftovers: list[Leftover] = field(default_factory=list)  # the largest first
    _fused: list[Leftover] = field(default_factory=list, repr=False, compare=False)  # left too if the graph falls back

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        del data["_fused"]
        for launch in (launch for site in data["sites"] for launch in site["launches"]):
            del launch["module"], launch["arguments"]
        # JSON has no number for a kernel's constant such as -inf, so that becomes a string.
        return {"schema_version": SCHEMA_VERSION, **json.loads(json.dumps(data, default=str), parse_constant=str)}

    def __str__(self) -> str:
        return report_text.text(self.to_dict())

    def fallen_back(self, reason: str) -> "Report":
        """The report of the same graph once it has gone to Inductor whole."""
        sites = [
            dataclasses.replace(site, kernel=None, reason=site.reason or reason, launches=(), bytes_saved=0)
            for site in self.sites
        ]
        leftovers = by_line([*self.leftovers, *self._fused])
        return dataclasses.replace(
            self, sites=sites, fallbacks=[*self.fallbacks, reason], stored_tables=[], leftovers=leftovers, _fused=[]
        )


_log = logging.getLogger("vendorfuse")
_recording: list[tuple[Report, bool]] = []


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect a report from every graph that is compiled inside the block, in any thread."""
    with collecting(in_detail=True) as report:
        yield report


@contextlib.contextmanager
def collecting(in_detail: bool) -> Iterator[Report]:
    """Without the sites' launches and traffic, it adds nothing to a compile's time."""
    report = Report()
    _recording.append((report, in_detail))
    try:
        yield report
    finally:
        _recording.pop(next(i for i, (other, _) in enumerate(_recording) if other is report))


def merge(report: Report, into: Report) -> None:
    into.sites += report.sites
    into.near_misses += report.near_misses
    into.fallbacks += report.fallbacks
    into.faults += report.faults
    into.stored_tables += report.stored_tables
    into.leftovers = by_line([*into.leftovers, *report.leftovers])
    into._fused = by_line([*into._fused, *report._fused])
    # Dynamo meets a break again in each function on the way to it.
    into.graph_breaks = list(dict.fromkeys([*into.graph_breaks, *report.graph_breaks]))


def is_collected() -> bool:
    """Whether anyone would see a site's launches and traffic, which take time to work out."""
    return any(in_detail for _, in_detail in list(_recording)) or is_tracing_to_file()


def is_logged() -> bool:
    return _log.isEnabledFor(logging.INFO)


def publish(report: Report) -> None:
    for recording, _ in list(_recording):
        merge(report, recording)
    has_news = report.sites or report.near_misses or report.fallbacks or report.faults or report.leftovers
    _log.log(logging.INFO if has_news else logging.DEBUG, "%s", report)
    trace_artifact("vendorfuse_report", "json", lambda: json.dumps(report.to_dict()))
    trace_artifact("vendorfuse_table", "string", lambda: report_text.text(report.to_dict(), detailed=True))


fallback.listeners.append(lambda fault: publish(Report(faults=[fault])))
