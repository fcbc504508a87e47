"""Put the model suite's results into the docs, as tables and a chart."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench import model_tables
from vendorfuse.cli.errors import UsageError, blaming
from vendorfuse.cli.measuring.render import TIMINGS

PAGE = Path(__file__).parents[1] / "docs/model-benchmarks.md"
HEADING = "\n## Results\n"  # everything after it is replaced


def chart(results: dict[str, Any]) -> Figure:
    """A bar from 1x for each row and timing, so that a loss points the other way."""
    rows = [row for row in model_tables.in_order(results) if row["correct"]]
    figure = Figure(figsize=(8, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    timings = [how for how in TIMINGS if any(how in row["speedup"] for row in rows)]
    height = 0.8 / max(len(timings), 1)
    for index, how in enumerate(timings):
        speedups = {y: row["speedup"][how] for y, row in enumerate(rows) if how in row["speedup"]}
        places = [y + (index + 0.5) * height - 0.4 for y in speedups]
        bars = axes.barh(places, [speedup - 1 for speedup in speedups.values()], height, left=1, label=TIMINGS[how])
        axes.bar_label(bars, [f"{speedup:.2f}x" for speedup in speedups.values()], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(map(model_tables.title, rows)), fontsize=9)
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("vendorfuse's speed-up over Inductor")
    figure.suptitle(textwrap.fill(model_tables.conditions(results), 100), fontsize=9)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("json", type=Path, help="from `python -m bench.models`")
    parser.add_argument("--page", type=Path, default=PAGE, help="its last section, Results, is replaced")
    args = parser.parse_args(argv)
    picture = args.page.with_suffix(".svg")
    try:
        results = model_tables.read(args.json)
        if not results["rows"]:
            raise UsageError(f"{args.json} has no finished row")
        with blaming(f"cannot write {args.page}"):
            method = args.page.read_text(encoding="utf-8").partition(HEADING)[0] if args.page.exists() else ""
            chart(results).savefig(picture, metadata={"Date": None})
            body = f"![Speed-up over Inductor]({picture.name})\n\n{model_tables.render(results)}"
            args.page.write_text(f"{method}{HEADING}\n{body}\n", encoding="utf-8")
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(f"Wrote {args.page} and {picture}")


if __name__ == "__main__":
    main()
