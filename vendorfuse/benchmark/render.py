"""A trial's row as text."""

from typing import Any

from tabulate import tabulate

from vendorfuse.benchmark.profiling import KINDS
from vendorfuse.benchmark.timing import speedup
from vendorfuse.compiler.report.text import size

Row = dict[str, Any]

TIMINGS = {"plain": "without CUDA graphs", "cuda_graph": "with CUDA graphs"}


def machine(results: dict[str, Any]) -> str:
    return ", ".join([results["card"], *(f"{name} {version}" for name, version in results["versions"].items())])


def title(row: Row) -> str:
    shape = "x".join(str(row[name]) for name in ("batch", "seq") if row[name])
    if row["phase"] == "decode" and row["batch"]:
        shape = f"batch {row['batch']}"
    lora = row.get("lora_rank") and f"LoRA rank {row['lora_rank']}"
    return ", ".join(filter(None, [row["model"], row["phase"], shape, row.get("quantize"), lora, row.get("experts")]))


def spread_percent(times: dict[str, float]) -> float:
    """Half the range, as a share of the median."""
    return 50 * (times["max"] - times["min"]) / times["median"]


def milliseconds(median: float, spread: float) -> str:
    decimals = 1 if median >= 100 else 2 if median >= 10 else 3
    return f"{median:.{decimals}f} ±{spread:.1f}%"


def faults(row: Row) -> list[str]:
    return [
        f"WRONG RESULT from {name}: {found['fault']}" for name, found in row["contenders"].items() if found["fault"]
    ]


def text(row: Row) -> str:
    settings = [title(row), row["dtype"], row["layers"] and f"{row['layers']} layers", row["dynamic"] and "dynamic"]
    settings.append(row["autocast"] and "autocast")
    settings.append(row.get("mask") and f"mask {row['mask']}")
    settings.append(row.get("attention") and f"{row['attention']} attention")
    settings.append(row.get("tokens") and f"{row['tokens']} new tokens")
    settings.append(row.get("capacity") and f"capacity {row['capacity']}")
    sites = f"{row['sites']['lowered']} of {row['sites']['found']} sites lowered"
    parts = [", ".join(filter(None, [*settings, f"mode {row['mode']}", sites]))]
    parts += [_times(row, how) for how in TIMINGS]
    parts += [_costs(row), _profile(row), "\n".join([*row["notes"], *faults(row)])]
    return "\n\n".join(filter(None, parts))


def _table(rows: list[list[str]], headers: list[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True) if rows else ""


def _times(row: Row, how: str) -> str:
    times = {name: found["time_ms"][how] for name, found in row["contenders"].items() if how in found["time_ms"]}
    bases = [name for name in ("eager", "inductor") if name in times]
    heading = TIMINGS[how] if row["mode"] == "default" or how != "plain" else "as compiled"
    headers = [heading, "ms", *(f"vs {base}" for base in bases)]
    rows = [
        [name, milliseconds(own["median"], spread_percent(own)), *(f"{speedup(times[b], own):.2f}x" for b in bases)]
        for name, own in times.items()
    ]
    if row["phase"] in ("decode", "generate") and row["batch"]:
        headers.append("tokens/s")
        tokens = row["batch"] * (row.get("tokens") or 1)
        for cells, own in zip(rows, times.values()):
            cells.append(f"{1e3 * tokens / own['median']:.0f}")
    return _table(rows, headers)


def _costs(row: Row) -> str:
    rows = [
        [
            name,
            size(found["peak_bytes"]) if found["peak_bytes"] else "-",
            f"{found['compile_s']:.1f} s" if "compile_s" in found else "-",
            "not finite" if found["error"] is None else f"{found['error']:.1e}",
        ]
        for name, found in row["contenders"].items()
    ]
    return _table(rows, ["", "peak memory", "cold compile", f"error against {row['reference']}"])


def _profile(row: Row) -> str:
    profiles = {name: found["profile"] for name, found in row["contenders"].items() if "profile" in found}

    def line(label: str, kinds: tuple[str, ...]) -> list[str]:
        ms, launches = (
            {name: sum(own[kind][key] for kind in kinds if kind in own) for name, own in profiles.items()}
            for key in ("ms", "launches")
        )
        cells = (f"{ms[name]:.3f} ({launches[name]:.0f})" for name in profiles)
        return [label, *cells, f"{ms['inductor'] - ms['vendorfuse']:+.3f}"]

    rows = [line(kind, (kind,)) for kind in KINDS if any(kind in own for own in profiles.values())]
    return _table([*rows, line("all", KINDS)] if rows else [], ["ms (launches)", *profiles, "we save"])
