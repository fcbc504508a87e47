"""The coverage script tells a found module from a missed one and from a wrong rewrite."""

import json

import pytest

from bench.coverage import run
from vendorfuse.compiler.patterns.norm import rms as rms_norm

pytestmark = pytest.mark.slow


def test_outcomes_and_resuming(tmp_path, monkeypatch):
    def llama(*flags):
        status = run.main([str(path), "llama", *flags])
        return status, json.loads(path.read_text())["architectures"]["LlamaModel"]

    path = tmp_path / "coverage.json"
    with monkeypatch.context() as patch:
        patch.setattr(rms_norm, "ANCHORS", ())
        assert llama()[1]["outcome"] == "missed"
    assert llama()[1]["left"] == ["LlamaRMSNorm"]  # the earlier result
    with monkeypatch.context() as patch:
        patch.setattr(definition, "_weighted", lambda h, scale, weight, variant: h * scale)
        status, row = llama("--again")
        assert status and row["outcome"] == "wrong"
    status, row = llama("--again")
    assert not status and row["outcome"] == "found" and row["calls"] == row["found"] == {"rms_norm": 3}
