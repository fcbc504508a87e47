"""The coverage script tells a found module from a missed one and from a wrong rewrite."""

import json

import pytest

from bench.coverage import run
from vendorfuse.compiler import patterns
from vendorfuse.compiler.patterns.norm import rms
from vendorfuse.lowering.ops.norm import reference

pytestmark = pytest.mark.slow


def test_outcomes_and_resuming(tmp_path, monkeypatch):
    def llama(*flags):
        status = run.main([str(path), "llama", *flags])
        return status, json.loads(path.read_text())["architectures"]["LlamaModel"]

    path = tmp_path / "coverage.json"
    with monkeypatch.context() as patch:
        patch.setattr(patterns, "PATTERNS", [pattern for pattern in patterns.PATTERNS if pattern is not rms.PATTERN])
        assert llama()[1]["outcome"] == "missed"
    assert llama()[1]["left"] == ["LlamaRMSNorm"]  # the earlier result
    with monkeypatch.context() as patch:
        patch.setattr(reference, "_weighted", lambda h, scale, weight, config: h * scale)
        status, row = llama("--again")
        assert status and row["outcome"] == "wrong"
    status, row = llama("--again")
    assert not status and row["outcome"] == "found" and row["calls"] == row["found"] == {"rms_norm": 3}
