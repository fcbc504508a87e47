"""The model suite's JSON as Markdown."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from bench.models.rows import GROUPS
from bench.models.suite import DEPTHS, TUNED_MODES
from vendorfuse.benchmark import render as rendering
from vendorfuse.benchmark.errors import UsageError, as_usage_error
from vendorfuse.benchmark.models.workload import PHASES, PROMPT_TOKENS, SPARE_POSITIONS
from vendorfuse.benchmark.profiling import KINDS
from vendorfuse.benchmark.render import TIMINGS, Row
from vendorfuse.benchmark.timing import speedup as speedup_over
from vendorfuse.benchmark.trial import SCHEMA_VERSION
from vendorfuse.compiler.report.text import size

MIN_SPEEDUP = 0.99  # of Inductor
_PAIR = "vendorfuse", "inductor"


def read(path: Path) -> dict[str, Any]:
    with as_usage_error(f"cannot read {path}"):
        results = json.loads(path.read_text())
    if not isinstance(results, dict) or results.get("schema_version") != SCHEMA_VERSION or "skipped" not in results:
        raise UsageError(f"{path} does not hold results of the model suite with schema_version {SCHEMA_VERSION}")
    return results


def in_order(results: dict[str, Any]) -> list[Row]:
    groups = [name for name, _ in GROUPS]

    def place(row: Row) -> tuple[Any, ...]:
        group = groups.index(row["group"]) if row.get("group") in groups else -1
        return (
            group,
            PHASES.index(row["phase"]),
            row["batch"] * (row["phase"] == "decode"),
            row["model"],
            row["seq"] or 0,
        )

    return sorted(results["rows"].values(), key=place)


def title(row: Row) -> str:
    depth = [f"{row['layers']} layers"] if row["model"] in DEPTHS else []  # it is cut in a run at full depth too
    is_long = row["phase"] == "decode" and (row.get("capacity") or 0) > PROMPT_TOKENS + SPARE_POSITIONS
    depth += [f"{row['seq']} tokens in {row['capacity']} slots"] if is_long else []
    flags = [flag for flag in ("dynamic", "autocast") if row.get(flag)]
    flags += ["no mask"] if row.get("mask") == "none" else []
    return ", ".join([rendering.title(row), *depth, *flags])


def in_brief(row: Row) -> str:
    speedups = [f"{speedup:.3f}x Inductor {TIMINGS[how]}" for how, speedup in row["speedup"].items()]
    return "; ".join([*speedups, *rendering.faults(row)])


def conditions(results: dict[str, Any]) -> str:
    depth = f"cut to {results['layers']} layers" if results["layers"] else "full depth"
    parts = [rendering.machine(results), results["dtype"], depth, f"mode {results['mode']}"]
    if results["dynamic"]:
        parts.append("dynamic shapes")
    if results.get("autocast"):
        parts.append("autocast")
    return ", ".join([*parts, *(f"{name}={value}" for name, value in results["variables"].items())])


def derived(row: Row) -> dict[str, Any]:
    """The figures that the tables compute from a row."""
    times = {name: found["time_ms"] for name, found in row["contenders"].items()}

    def least_speedup(*names: str) -> dict[str, float]:
        speedups = {}
        for how, ours in times["vendorfuse"].items():
            others = [times[name][how] for name in names if how in times.get(name, {})]
            if others:
                speedups[how] = min(speedup_over(theirs, ours) for theirs in others)
        return speedups

    figures: dict[str, Any] = {
        "spread_percent": {
            name: {how: rendering.spread_percent(own[how]) for how in own} for name, own in times.items()
        },
        "speedup_over_liger": least_speedup("liger", "liger+inductor"),
    }
    if any(name in times for name in TUNED_MODES):
        figures["speedup_over_best_mode"] = least_speedup("inductor", *TUNED_MODES)
    if row["phase"] == "decode" and "cuda_graph" in row["speedup"]:
        seconds = [times[name]["cuda_graph"]["median"] / 1e3 for name in _PAIR]
        figures["tokens_per_s"] = [row["batch"] / own for own in seconds]
        if row.get("read_weight_bytes"):
            figures["ceiling_share"] = [row["read_weight_bytes"] / row["ceiling_bytes_per_s"] / own for own in seconds]
    return figures


def render(results: dict[str, Any]) -> str:
    rows = in_order(results)
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
    timings = [how for how in TIMINGS if any(how in row["speedup"] for row in rows)]
    parts = [f"{conditions(results)}; {results['rounds']} rounds of {results['seconds']:g} s."]
    if rows:
        parts += ["Speed-up over Inductor: geometric mean (worst).", summary(rows, timings)]
        for how in timings:
            parts += [f"### Time {TIMINGS[how]}", _times(rows, names, how)]
        if baselines := _baselines(rows, timings):
            parts += [
                "### Against Inductor's tuned modes and Liger",
                f"Our speed-up, {' / '.join(map(TIMINGS.__getitem__, timings))}.",
                baselines,
            ]
        if decoding := _decoding(rows):
            parts += ["### Decode with CUDA graphs", decoding]
        parts += ["### Memory, compile time and error", "Each cell is vendorfuse / Inductor.", _costs(rows)]
        if profiles := _profiles(rows):
            parts += ["### Profile", "Milliseconds of each kind of kernel, vendorfuse / Inductor.", profiles]
    parts.append("\n".join(f"- {note}" for note in _notes(results, rows)))
    return "\n\n".join(filter(None, parts))


def _table(rows: list[list[str]], *headers: str) -> str:
    """A column that no row fills is left out."""
    columns = {header: cells for header, *cells in zip(headers, *rows) if any(cells) or not rows}
    return tabulate(columns, "keys", tablefmt="github", disable_numparse=True)


def summary(rows: list[Row], timings: list[str]) -> str:
    """A wrong result has no speed."""
    groups = defaultdict(list)
    for row in filter(lambda row: row["correct"], rows):
        by_phase = f"decode, batch {row['batch']}" if row["phase"] == "decode" else row["phase"]
        groups[row.get("group") or by_phase].append(row["speedup"])

    def cell(speedups: list[float]) -> str:
        return f"{statistics.geometric_mean(speedups):.3f}x ({min(speedups):.3f}x)" if speedups else ""

    lines = [
        [name, str(len(group)), *(cell([own[how] for own in group if how in own]) for how in timings)]
        for name, group in groups.items()
    ]
    return _table(lines, "", "rows", *(TIMINGS[how] for how in timings))


def _times(rows: list[Row], names: list[str], how: str) -> str:
    def line(row: Row) -> list[str]:
        times = {name: found["time_ms"].get(how) for name, found in row["contenders"].items()}
        spreads = derived(row)["spread_percent"]
        cells = [
            rendering.milliseconds(times[name]["median"], spreads[name][how]) if times.get(name) else ""
            for name in names
        ]
        speedup = row["speedup"].get(how)
        return [title(row), *cells, "WRONG" if not row["correct"] else f"{speedup:.3f}x" if speedup else ""]

    return _table(list(map(line, rows)), "milliseconds", *names, "vs inductor")


def _baselines(rows: list[Row], timings: list[str]) -> str:
    def cell(speedups: dict[str, float] | None) -> str:
        if not speedups:
            return ""
        return " / ".join(f"{speedups[how]:.3f}x" if how in speedups else "-" for how in timings)

    def line(row: Row) -> list[str]:
        figures = derived(row)
        seconds = [row["contenders"].get(name, {}).get("compile_s") for name in ("vendorfuse", "max-autotune")]
        return [
            title(row),
            cell(figures.get("speedup_over_best_mode")),
            cell(figures.get("speedup_over_liger")),
            " / ".join(f"{own:.0f} s" for own in seconds) if all(seconds) else "",
        ]

    lines = [cells for cells in (line(row) for row in rows if row["correct"]) if any(cells[1:])]
    headers = "", "Inductor's best mode", "Liger", "cold compile, ours / max-autotune's"
    return _table(lines, *headers) if lines else ""


def _decoding(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        figures = derived(row)
        return [
            title(row),
            " / ".join(f"{own:.0f}" for own in figures["tokens_per_s"]),
            " / ".join(f"{own:.0%}" for own in figures.get("ceiling_share", ())),
        ]

    lines = [
        line(row) for row in rows if row["phase"] == "decode" and "cuda_graph" in row["speedup"] and row["correct"]
    ]
    headers = "vendorfuse / Inductor", "tokens/s", "weights read, share of the ceiling"
    return _table(lines, *headers) if lines else ""


def _profiles(rows: list[Row]) -> str:
    pairs = {title(row): [row["contenders"][name].get("profile") for name in _PAIR] for row in rows}
    pairs = {name: pair for name, pair in pairs.items() if all(pair)}
    kinds = [kind for kind in KINDS if any(kind in own for pair in pairs.values() for own in pair)]
    lines = [
        [name, *(" / ".join(f"{own[kind]['ms']:.2f}" if kind in own else "-" for own in pair) for kind in kinds)]
        for name, pair in pairs.items()
    ]
    return _table(lines, "", *kinds) if lines else ""


def _costs(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        pair = [row["contenders"][name] for name in _PAIR]
        seconds = "{:.1f} s".format
        formats = {"peak_bytes": size, "compile_s": seconds, "warm_compile_s": seconds, "error": "{:.1e}".format}
        cells = [
            " / ".join("-" if own.get(key) is None else show(own[key]) for own in pair) for key, show in formats.items()
        ]
        return [title(row), f"{row['sites']['lowered']} of {row['sites']['found']}", *cells]

    return _table(list(map(line, rows)), "", "sites lowered", "peak memory", "cold compile", "warm compile", "error")


def _notes(results: dict[str, Any], rows: list[Row]) -> list[str]:
    about = defaultdict(list)
    for row in rows:
        slow = [how for how, speedup in row["speedup"].items() if speedup < MIN_SPEEDUP]
        losses = [f"**Under {MIN_SPEEDUP}x of Inductor {TIMINGS[how]}.**" for how in slow]
        for note in (*rendering.faults(row), *losses, *row["notes"]):
            about[note].append(title(row))
    notes = [
        f"{note} ({'every row' if len(where) == len(rows) else '; '.join(where)})" for note, where in about.items()
    ]
    notes += [f"{name} {reason}." for name, reason in results["skipped"].items()]
    return notes + [f"{name} FAILED: {reason}" for name, reason in results["failed"].items()]
