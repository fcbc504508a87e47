"""The coverage script tells a lowered call from a missed one and from a wrong rewrite."""

import json

import pytest
import torch
import transformers

from bench.coverage import architectures, backend, run
from vendorfuse.compiler import patterns
from vendorfuse.compiler.patterns import attention
from vendorfuse.compiler.patterns.norm import layer, rms
from vendorfuse.lowering.ops.flash_attention import reference as flash
from vendorfuse.lowering.ops.norm import reference as norm

pytestmark = pytest.mark.slow


def measure(name, seconds=120):
    return run.measure(getattr(transformers, name), seconds)


def remove(patch, pattern):
    patch.setattr(patterns, "PATTERNS", [other for other in patterns.PATTERNS if other is not pattern])


def test_resuming_and_publishing(tmp_path, monkeypatch):
    def llama(*flags):
        status = run.main([str(path), "--publish", str(published), *flags])
        return status, json.loads(published.read_text())

    path, published = tmp_path / "rows.json", tmp_path / "coverage.json"
    monkeypatch.setattr(architectures, "families", lambda: ["llama"])
    with monkeypatch.context() as patch:
        remove(patch, rms.PATTERN)
        assert llama()[1]["counts"]["missed"] == 1
    status, earlier = llama()
    assert not status and earlier["reasons"] == {"norm: no pattern recognises it": ["LlamaModel"]}
    assert (earlier["counts"]["with norms: all lowered"], earlier["counts"]["with attention: all lowered"]) == (0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(norm, "_weighted", lambda h, scale, weight, config: h * scale)
        status, results = llama("--again")
        assert status and results["architectures"]["LlamaModel"]["outcome"] == "wrong"
    status, results = llama("--again")
    assert not status and results["counts"]["all lowered"] == 1 and not results["architectures"]


def test_a_part_is_not_published(tmp_path):
    with pytest.raises(SystemExit):
        run.main([str(tmp_path / "rows.json"), "llama", "--publish", str(tmp_path / "coverage.json")])


def test_sdpa_without_a_mask_is_counted_apart():
    row = measure("CLIPVisionModel")
    assert row["outcome"] == "found" and row["calls"] == {"norm": 4, "attention": 1, "quick_gelu": 1}
    assert "attention" not in row["lowered"] and row["plain_sdpa"] == 1


@pytest.mark.parametrize("name", ["BertModel", "MPNetModel"], ids=["sdpa", "written out"])
@pytest.mark.parametrize(("kind", "pattern"), [("norm", layer.PATTERN), ("attention", attention.PATTERN)])
def test_a_miss_names_its_kind(monkeypatch, name, kind, pattern):
    remove(monkeypatch, pattern)
    row = measure(name)
    assert row["outcome"] == "missed" and row["notes"] == [f"{kind}: no pattern recognises it"]


@pytest.mark.parametrize("name", ["BertModel", "LlamaModel"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda scores, args, config: scores(args, config) * 0.8,
        lambda scores, args, config: scores(args._replace(mask=torch.ones_like(args.mask)), config),
    ],
    ids=["scale", "mask"],
)
def test_wrong_attention_shows(monkeypatch, name, spoil):
    scores = flash._scores
    monkeypatch.setattr(flash, "_scores", lambda args, config: spoil(scores, args, config))
    assert measure(name)["outcome"] == "wrong"


def test_a_wrong_output_shows(monkeypatch):
    """No node that both graphs share reads it."""
    monkeypatch.setattr(norm, "_weighted", lambda h, scale, weight, config: h * scale)
    counting = backend.CountingBackend(run.TOLERANCE)
    with torch.no_grad(), run.dispatch.kernels_switched_off():
        compiled = torch.compile(lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w), backend=counting)
        compiled(torch.randn(4, 64), torch.randn(64))
    assert counting.moved[0].startswith("`output 0` moved")


@pytest.mark.parametrize(("error", "is_wrong"), [(1e-6, False), (0.5, True)])
def test_a_tie_may_fall_either_way(monkeypatch, error, is_wrong):
    def fn(x, w):
        scores, chosen = torch.nn.functional.rms_norm(x, w.shape, w).topk(2)
        return scores, chosen.float()

    monkeypatch.setattr(norm, "_weighted", lambda h, scale, weight, config: h * scale + error * torch.arange(64))
    counting = backend.CountingBackend(run.FLOAT32_TOLERANCE)
    with torch.no_grad(), run.dispatch.kernels_switched_off():
        torch.compile(fn, backend=counting)(torch.ones(4, 64), torch.ones(64))
    assert counting.lowered and not counting.faults and bool(counting.moved) == is_wrong


def test_an_error_of_the_pass_is_wrong(monkeypatch):
    monkeypatch.setattr(backend, "fuse", lambda gm, options: 1 / 0)
    row = measure("LlamaModel")
    assert row["outcome"] == "wrong" and "ZeroDivisionError" in row["notes"][0]


def test_time_is_limited():
    assert measure("LlamaModel", seconds=0.01) == {"outcome": "out of time"}
