"""What was found and what became of it, as data and as a table."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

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


@dataclass(frozen=True)
class NearMiss:
    """A look-alike, which computes something else."""

    pattern: str
    reason: str
    module: str
    source: str


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # why whole graphs went to Inductor

    def to_dict(self) -> dict[str, Any]:
        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}

        return {"schema_version": SCHEMA_VERSION, **dataclasses.asdict(self, dict_factory=plain)}

    def __str__(self) -> str:
        lowered = sum(site.kernel is not None for site in self.sites)
        parts = [f"vendorfuse: {len(self.sites)} found, {lowered} lowered, {len(self.near_misses)} near misses"]
        if self.sites:
            rows = (
                (
                    site.module, os.path.basename(site.source), "+".join(site.patterns),
                    f"{site.dtype}[{', '.join(map(str, site.shape))}]", site.kernel or f"Inductor: {site.reason}",
                )
                for site in self.sites
            )  # fmt: skip
            parts.append(_table(rows, "patterns", "result", "kernel"))
        if self.near_misses:
            misses = ((m.module, os.path.basename(m.source), m.pattern, m.reason) for m in self.near_misses)
            parts.append(_table(misses, "near miss of", "reason"))
        parts += [f"A graph went to Inductor whole: {reason}" for reason in self.fallbacks]
        return "\n\n".join(parts)


def _table(rows: Iterable[tuple[str, ...]], *headers: str) -> str:
    """Rows that differ only in a layer's number are counted together."""
    counts = Counter((".".join("*" if p.isdigit() else p for p in module.split(".")), *rest) for module, *rest in rows)
    return tabulate([(count, *row) for row, count in counts.items()], ["count", "module", "source", *headers])


_recording: list[Report] = []


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect a report from every graph that is compiled inside the block, in any thread."""
    report = Report()
    _recording.append(report)
    try:
        yield report
    finally:
        _recording.pop(next(i for i, other in enumerate(_recording) if other is report))


def merge(report: Report, into: Report) -> None:
    into.sites += report.sites
    into.near_misses += report.near_misses
    into.fallbacks += report.fallbacks


def publish(report: Report) -> None:
    for recording in list(_recording):
        merge(report, recording)
