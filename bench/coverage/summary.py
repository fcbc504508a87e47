"""A run's rows as they are published: counts, and the architectures that were missed or wrong."""

from collections import Counter, defaultdict
from typing import Any

_NOT_MEASURED = {
    "has none": "not counted: no norm or attention of its own",
    "does not run": "not counted: no tiny copy runs in eager",
    "does not trace": "not counted: Dynamo fails on it",
    "out of time": "not counted: out of time",
}


def summary(rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
    outcomes = Counter(row["outcome"] for row in rows.values())
    measured = [row for row in rows.values() if row["outcome"] not in _NOT_MEASURED]

    def with_calls(kind: str) -> list[dict[str, Any]]:
        return [row for row in measured if row["calls"].get(kind)]

    def complete(kind: str) -> list[dict[str, Any]]:
        right = (row for row in with_calls(kind) if row["outcome"] != "wrong")
        return [row for row in right if not any(miss.startswith(kind) for miss in row["misses"])]

    with_plain = sum(row["outcome"] == "found" and row["plain_sdpa"] > 0 for row in measured)
    counts = {
        "measured": len(measured),
        "all lowered": outcomes["found"] - with_plain,
        "all lowered but SDPA without a mask, which needs no rewrite": with_plain,
        "missed": outcomes["missed"],
        "wrong": outcomes["wrong"],
        "with norms": len(with_calls("norm")),
        "with norms: all lowered": len(complete("norm")),
        "with attention": len(with_calls("attention")),
        "with attention: all lowered": sum(not row["plain_sdpa"] for row in complete("attention")),
        "with attention: all lowered but SDPA without a mask": sum(r["plain_sdpa"] > 0 for r in complete("attention")),
        **{label: outcomes[outcome] for outcome, label in _NOT_MEASURED.items()},
    }
    listed = {
        name: {"outcome": row["outcome"], "notes": row["notes"]}
        for name, row in sorted(rows.items())
        if row["outcome"] in ("missed", "wrong")
    }
    reasons = defaultdict(list)
    for name, row in listed.items():
        for note in row["notes"]:
            reasons[note].append(name)
    commonest_first = sorted(reasons.items(), key=lambda pair: (-len(pair[1]), pair[0]))
    return {"counts": counts, "reasons": dict(commonest_first), "architectures": listed}
