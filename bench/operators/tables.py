"""The operator benchmark's JSON as Markdown."""

import statistics
from typing import Any

from tabulate import tabulate

LARGE_BYTES = 50e6
CONTENDERS = ("vendorfuse", "eager", "inductor", "max-autotune", "liger", "flaggems")

Row = dict[str, Any]


def _table(rows: list[list[str]], headers: list[str]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _share(rows: list[Row], name: str) -> str:
    """Geometric mean (worst) share of the ceiling; starred if the contender misses some shapes."""
    large = [row["time_us"] for row in rows if row["bytes"] > LARGE_BYTES]
    shares = [100 * times["ceiling"] / times[name] for times in large if name in times]
    if not shares:
        return ""
    return f"{statistics.geometric_mean(shares):.1f}% ({min(shares):.0f}){'*' if len(shares) < len(large) else ''}"


def _label(row: Row) -> str:
    """The shape and, for a vector norm, its order and dims."""
    _, *kind = row["operator"].split(":")
    return "x".join(map(str, row["shape"])) + (", p={}, {}".format(*kind) if kind else "")


def derived(row: Row) -> dict[str, float]:
    """The ratios that the tables show. A row whose measurements are rounded brings its own."""
    if "derived" in row:
        return row["derived"]
    times, peaks = row["time_us"], row["peak_bytes"]
    best_peer = min(time for name, time in times.items() if name not in ("vendorfuse", "ceiling"))
    ratios = {"ceiling_share": times["ceiling"] / times["vendorfuse"], "speedup": best_peer / times["vendorfuse"]}
    if row["pass"] != "forward" and "inductor" in peaks:
        ratios["memory_ratio"] = peaks["vendorfuse"] / peaks["inductor"]
    return ratios


def _detail(row: Row, names: list[str]) -> list[str]:
    times, ratios = row["time_us"], derived(row)
    cells = [_label(row), *(f"{times[name]:.2f}" if name in times else "" for name in ["ceiling", *names])]
    cells += [f"{ratios['ceiling_share']:.0%}", f"{ratios['speedup']:.2f}x"]
    if row["pass"] != "forward":
        cells.append(f"{ratios['memory_ratio']:.3f}" if "memory_ratio" in ratios else "")
    return cells


def render(results: dict[str, Any]) -> str:
    names = [name for name in CONTENDERS if any(name in row["time_us"] for row in results["rows"])]
    groups: dict[str, list[Row]] = {}
    for row in results["rows"]:
        groups.setdefault(f"{row['operator'].partition(':')[0]}, {row['pass']}", []).append(row)
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{results['card']}, {results['dtype']}, {versions}.",
        "Share of the ceiling on shapes that move over 50 MB: geometric mean (worst). * Not on every shape.",
        _table([[title, *(_share(rows, name) for name in names)] for title, rows in groups.items()], ["", *names]),
    ]
    for title, rows in groups.items():
        present = [name for name in names if any(name in row["time_us"] for row in rows)]
        headers = ["microseconds", "ceiling", *present, "of ceiling", "vs best peer"]
        if rows[0]["pass"] != "forward":
            headers.append("memory / inductor")
        parts += [f"### {title}", _table([_detail(row, present) for row in rows], headers)]
        notes = [f"- {name} at {_label(r)}: {note}" for r in rows for name, note in r["notes"].items()]
        if notes:
            parts.append("\n".join(notes))
    return "\n\n".join(parts)
