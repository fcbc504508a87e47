"""The model suite's speed-ups as a chart."""

import textwrap
from typing import Any

from matplotlib.figure import Figure

from bench.models import tables
from vendorfuse.benchmark.render import TIMINGS


def chart(results: dict[str, Any]) -> Figure:
    """A bar from 1x for each row and timing, so that a loss points the other way."""
    rows = [row for row in tables.in_order(results) if row["correct"]]
    figure = Figure(figsize=(8, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    timings = [how for how in TIMINGS if any(how in row["speedup"] for row in rows)]
    height = 0.8 / max(len(timings), 1)
    for index, how in enumerate(timings):
        speedups = {y: row["speedup"][how] for y, row in enumerate(rows) if how in row["speedup"]}
        places = [y + (index + 0.5) * height - 0.4 for y in speedups]
        bars = axes.barh(places, [speedup - 1 for speedup in speedups.values()], height, left=1, label=TIMINGS[how])
        axes.bar_label(bars, [f"{speedup:.2f}x" for speedup in speedups.values()], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(map(tables.title, rows)), fontsize=9)
    axes.set_xscale("log", base=2)  # or one large speed-up would flatten the rest
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("vendorfuse's speed-up over Inductor")
    figure.suptitle(textwrap.fill(tables.conditions(results), 100), fontsize=9)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
