"""A report's JSON as tables, with repeated layers counted together."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from tabulate import tabulate

Json = dict[str, Any]  # a report, a site or a launch

_TILING = ("ROWS", "BLOCK", "STAGES")  # in the names of the constants that are launch settings
_LARGEST_LEFTOVERS = 6  # the others share a row


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[tuple[str, ...]]  # a cell may have several lines
    note: str = ""


def text(report: Json, detailed: bool = False) -> str:
    parts = [f"vendorfuse: {summary(report)}"]
    parts += [tabulate(table.rows, table.headers, disable_numparse=True) for table in tables_of(report, detailed)]
    if places := [os.path.basename(source) for source in report["stored_tables"]]:
        parts.append(f"{len(places)} tables of sines or cosines are stored once: {', '.join(dict.fromkeys(places))}")
    parts += [f"A graph went to Inductor whole: {reason}" for reason in report["fallbacks"]]
    parts += [f"A fault: {fault}" for fault in report["faults"]]
    if table := leftovers(report):
        parts += [tabulate(table.rows, table.headers, disable_numparse=True), table.note]
    return "\n\n".join(parts)


def summary(report: Json) -> str:
    lowered = sum(site["kernel"] is not None for site in report["sites"])
    breaks = f", {len(report['graph_breaks'])} graph breaks" if report["graph_breaks"] else ""
    return f"{len(report['sites'])} found, {lowered} lowered, {len(report['near_misses'])} near misses{breaks}"


def tables_of(report: Json, detailed: bool) -> list[Table]:
    """Those that have rows."""
    if detailed:
        headers = ["module\nsource", "patterns\nvariant", "result\ntraffic saved", "kernel\nlaunches"]
    else:
        headers = ["module", "source", "patterns", "result", "kernel"]
    misses = ((m["module"], os.path.basename(m["source"]), m["pattern"], m["reason"]) for m in report["near_misses"])
    breaks = [(os.path.basename(found["source"]), found["reason"]) for found in report["graph_breaks"]]
    tables = [
        Table("Sites", ["count", *headers], _counted(map(_in_detail if detailed else _in_brief, report["sites"]))),
        Table("Near misses", ["count", "module", "source", "near miss of", "reason"], _counted(misses)),
        Table("Graph breaks", ["graph break at", "reason"], list(breaks)),
    ]
    return [table for table in tables if table.rows]


def leftovers(report: Json) -> Table | None:
    """A report of an earlier release has none."""
    if not (lines := report.get("leftovers")):
        return None
    shown = len(lines) if len(lines) <= _LARGEST_LEFTOVERS + 1 else _LARGEST_LEFTOVERS
    rows: list[tuple[str, ...]] = [
        (
            str(line["count"]),
            line["module"],
            os.path.basename(line["source"]),
            f"{', '.join(line['ops'])} of {', '.join(line['dtypes'])}",
            size(line["bytes"]),
        )
        for line in lines[:shown]
    ]
    if rest := lines[shown:]:
        count, moved = (sum(line[key] for line in rest) for key in ("count", "bytes"))
        rows.append((str(count), "", f"{len(rest)} more lines", "", size(moved)))
    note = (
        "These matmuls and attention are in no lowered site. Bytes are a line's operands and results in one forward\n"
        "pass. A weight counts at its stored size, and of experts only as many as the tokens can choose."
    )
    return Table("Left to Inductor", ["count", "module", "source", "left to Inductor", "bytes"], rows, note)


def size(count: float) -> str:
    """A number of bytes."""
    power = next((power for power in (3, 2, 1) if abs(count) >= 1000**power), 0)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"


def settings(launch: Json) -> str:
    tiling = {name: value for name, value in launch["constants"].items() if value and any(t in name for t in _TILING)}
    named = {"grid": "x".join(map(str, launch["grid"])), **launch["options"], **tiling}
    return " ".join(f"{name}={value}" for name, value in named.items())


def _counted(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Each row starts with a module's path. Those that differ only in its numbers become one."""
    groups = defaultdict(list)
    for place, *rest in rows:
        groups[(re.sub(r"(?<![^.])\d+(?![^.\n])", "*", place), *rest)].append(place)
    return [(str(len(like)), row[0] if len(set(like)) > 1 else like[0], *row[1:]) for row, like in groups.items()]


def _in_brief(site: Json) -> tuple[str, ...]:
    result = f"{site['dtype']}[{', '.join(map(str, site['shape']))}]"
    kernel = ", ".join([site["kernel"] or f"Inductor: {site['reason']}", *_timing(site)])
    return site["module"], os.path.basename(site["source"]), "+".join(site["patterns"]), result, kernel


def _timing(site: Json) -> list[str]:
    """A report of an earlier release has none of these fields."""
    if site.get("us"):
        return [f"{site['us']:.1f} us against Inductor's {site['inductor_us']:.1f}"]
    return ["if the card confirms it"] if site.get("awaits_timing") and site["kernel"] else []


def _in_detail(site: Json) -> tuple[str, ...]:
    module, source, patterns, result, kernel = _in_brief(site)
    # The result's dtype is in the next column, and its layout is eager's.
    config = [line for item in site["variant"].items() if item[0] not in ("dtype", "order") for line in _setting(*item)]
    saved = [f"{size(site['bytes_saved'])} each, against eager"] if site["kernel"] else []
    launches = [
        line
        for launch in site["launches"]
        for line in (
            f"backward: {launch['kernel']}" if launch["backward"] else launch["kernel"],
            f"  {settings(launch)}",
        )
    ]
    cells = (
        [module, source],
        [patterns, *config],
        [result, *saved],
        [*launches, *_timing(site)] if launches else [kernel],
    )
    return tuple("\n".join(filter(None, lines)) for lines in cells)


def _setting(name: str, value: Any) -> list[str]:
    """A line, or one for each pair in a list or each field of a step."""
    if name.endswith(".layouts"):  # one for each argument, and of use only to the op
        return []
    if isinstance(value, dict):
        return [line for field, inner in value.items() for line in _setting(f"{name}.{field}", inner)] or [f"  {name}"]
    if isinstance(value, list) and all(isinstance(item, list) for item in value):
        return [f"  {name}={':'.join(map(str, item))}" for item in value]
    return [f"  {name}={value}"]
