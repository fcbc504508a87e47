"""The benchmark's arithmetic, which needs no GPU."""

import torch

from bench.contenders import Case
from bench.tables import render


def test_bytes_moved():
    tensor = 1000 * 64 * 2
    cases = [
        Case(name, train, 1000, 64, torch.bfloat16) for name in ("rms_norm", "add_rms_norm") for train in (False, True)
    ]
    assert [case.bytes_moved // tensor for case in cases] == [2, 5, 4, 8]


def test_the_summary_is_a_geometric_mean_over_large_shapes():
    def row(size, **times):
        fields = {"operator": "rms_norm", "pass": "forward", "shape": [1, 2], "peak_bytes": {}, "notes": {}}
        return fields | {"bytes": size, "time_us": {"ceiling": 1.0, **times}}

    rows = [row(1e3, vendorfuse=9, eager=9), row(6e7, vendorfuse=1, eager=2), row(6e7, vendorfuse=4, eager=2, liger=1)]
    text = render({"card": "a card", "dtype": "bfloat16", "versions": {}, "rows": rows})
    summary = next(line for line in text.splitlines() if line.startswith("| rms_norm, forward"))
    assert [cell.strip() for cell in summary.split("|")[2:-1]] == ["50.0% (25)", "50.0% (50)", "100.0% (100)*"]
    assert "0.25x" in text
