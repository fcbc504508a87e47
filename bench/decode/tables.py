"""The rows as a table for each card."""

import statistics
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from bench.decode import configs

Row = dict[str, Any]
HEADERS = [
    "model", "half", "batch", "setting", "Inductor, us", "ours, us", "speed-up", "a block's parameters",
    "blocks, % of ceiling", "compile, s: ours / Inductor", "right",
]  # fmt: skip


def render(rows: Sequence[Row]) -> str:
    cards = dict.fromkeys(row["card"] for row in rows)
    return "\n\n".join(_section([row for row in rows if row["card"] == card]) for card in cards)


def _section(rows: list[Row]) -> str:
    rows.sort(key=lambda row: (row["setting"], row["batch"], _half(row), row["block_bytes"]))
    versions = ", ".join(f"{name} {rows[0]['versions'][name]}" for name in ("torch", "transformers"))
    parts = [f"## {rows[0]['card']}", f"{versions}, bfloat16, {rows[0]['layers']} layers, with CUDA graphs."]
    parts.append(tabulate(map(_line, rows), HEADERS, tablefmt="github", disable_numparse=True))
    plain = [row for row in rows if _half(row) == "held out" and row["batch"] == 1 and not row["setting"]]
    if found := [row["speedup"]["cuda_graph"] for row in plain]:
        mean = statistics.geometric_mean(found)
        parts.append(
            f"The {len(found)} held-out models: {mean:.2f}x as a geometric mean, and {min(found):.2f}x at worst."
        )
    return "\n\n".join(parts)


def _half(row: Row) -> str:
    return "held out" if row["model"] in configs.HELD_OUT else "tuned on" if row["model"] in configs.TUNED else ""


def _line(row: Row) -> list[Any]:
    ours, inductor = (row["contenders"][name] for name in ("vendorfuse", "inductor"))
    ours_us, inductor_us = (1e3 * each["time_ms"]["cuda_graph"]["median"] for each in (ours, inductor))
    # The head is taken to run at the ceiling, and all the rest of the step counts against the blocks.
    bytes_per_us = row["ceiling_bytes_per_s"] / 1e6
    share = row["block_bytes"] / (ours_us * bytes_per_us - row["head_bytes"])
    return [
        row["model"], _half(row), row["batch"], row["setting"], f"{inductor_us:.0f}", f"{ours_us:.0f}",
        f"{row['speedup']['cuda_graph']:.2f}x", f"{row['block_bytes'] / 2 / row['layers'] / 1e6:.0f}M", f"{share:.0%}",
        f"{ours['compile_s']:.0f} / {inductor['compile_s']:.0f}", "yes" if row["correct"] else "NO",
    ]  # fmt: skip
