"""The cache's capacity, and the generate phase. The graphs run eagerly."""

import json
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers as hf

from tests.benchmark.test_trial import CPU, QUICKLY, folder  # noqa: F401
from tests.support.compare import needs_gpu
from tests.support.observe import launches, run_python
from vendorfuse.benchmark import contenders, render
from vendorfuse.benchmark.accuracy import AccuracyCheck
from vendorfuse.benchmark.models import Request, load
from vendorfuse.benchmark.trial import Method, Trial
from vendorfuse.cli.main import main


@pytest.fixture
def saved(folder):  # noqa: F811
    return folder


@pytest.mark.parametrize(("capacity", "slots"), [(None, 7), (6, 6), (40, 40)])
def test_a_cache_has_the_capacity_and_is_filled_without_the_prompts_logits(capacity, slots, saved):
    outputs = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: outputs.append(output)):
        workload = load(Request(saved("llama"), "decode", batch=3, seq=5, capacity=capacity), CPU)
    assert outputs[-1].logits.shape == (3, 1, 96) and workload.capacity == slots
    assert {tensor.shape[2] for tensor in workload.cache if tensor.dim() == 4} == {slots}


@pytest.mark.parametrize("name", ["llama", "gemma3", "t5"])
def test_generate_is_greedy_and_the_check_follows_the_forced_tokens(name, saved):
    workload = load(Request(saved(name), "generate", batch=2, seq=5, dtype="float32", tokens=4), CPU)
    (prompt,), model = workload.args, workload.model.model

    def logits_along(tokens):
        if name == "t5":
            return model(prompt, decoder_input_ids=torch.nn.functional.pad(tokens[:, :-1], (1, 0))).logits
        return model(torch.cat([prompt, tokens[:, :-1]], 1)).logits[:, -4:]

    step = contenders.make("eager", workload, "default", False)
    for _ in range(2):
        tokens = step.generate()["tokens"][:, 1 if name == "t5" else 5 :]
        assert torch.equal(tokens, logits_along(tokens).argmax(-1))
        got = torch.stack(list(step().values()), 1)
        torch.testing.assert_close(got, logits_along(workload.kwargs["forced"]), atol=1e-4, rtol=1e-4)


def test_generate_does_not_stop_at_an_end_of_text(saved):
    path = saved("llama")
    hf.AutoConfig.from_pretrained(path, eos_token_id=list(range(96))).save_pretrained(path)
    workload = load(Request(path, "generate", seq=3, tokens=4), CPU)
    assert contenders.make("eager", workload, "default", False).generate()["tokens"].shape == (1, 7)


def test_a_step_that_forgets_its_new_keys_is_a_fault(saved):
    workload = load(Request(saved("llama"), "generate", seq=5, tokens=4), CPU)
    check, step = AccuracyCheck(workload), contenders.make("eager", workload, "default", False)
    assert check.reference == "float32" and not check(step).fault
    update = hf.StaticLayer.update

    def forgetful(layer, keys, values, *args, **kwargs):
        return update(layer, keys * (keys.shape[2] > 1), values, *args, **kwargs)

    with mock.patch.object(hf.StaticLayer, "update", forgetful):
        assert check(step).fault.startswith("output 1 is off")


@pytest.mark.slow
@pytest.mark.usefixtures("norms_only")
def test_each_contender_compiles_once_and_runs_its_own_step(saved, monkeypatch):
    options, ran = [], Counter()

    def compile_fx(gm, inputs, config_patches, **kwargs):
        options.append(config_patches)
        return lambda *args: ran.update(["vendorfuse" in gm.code]) or gm.forward(*args)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    request = Request(saved("llama"), "generate", batch=2, seq=4, layers=1, capacity=9, tokens=3)
    trial = Trial(request, Method(seconds=0.01, rounds=1), CPU, print)
    trial.compile()
    assert ran == {False: 1 + 2, True: 2}  # the first is the warm-up
    with launches() as ours:
        row = trial.measure()
    assert len(options) == 3 and all(own["triton.cudagraphs"] for own in options[1:]) and ours["rms_norm_forward"]
    assert row["correct"] and list(row["speedup"]) == ["plain"] and row["mode"] == "reduce-overhead"
    caches = [call.model.cache.layers[0].keys for call in trial._calls.values()]
    assert len({keys.data_ptr() for keys in caches}) == 3 and {keys.shape[2] for keys in caches} == {9}

    row["contenders"]["eager"]["time_ms"]["plain"]["median"] = 4.0
    text = render.text(row)
    eager = next(line for line in text.splitlines() if line.startswith("eager"))
    assert "3 new tokens, capacity 9" in text and "tokens/s" in text and eager.split()[-1] == "1500"


def test_dump_shows_the_decode_step_of_generate(saved, capsys):
    assert main(["dump", saved("llama"), "--phase", "generate", "--layers", "1", "--batch", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sites"][0]["shape"][:2] == [3, 1]


def test_a_stored_row_without_the_sizes_of_its_cache_renders():
    found = {"time_ms": {"plain": {"median": 4, "min": 4, "max": 4}}, "peak_bytes": None, "error": 0, "fault": None}
    row = {
        "model": "m", "phase": "decode", "batch": 2, "seq": 128, "dtype": "bfloat16", "layers": None, "dynamic": False,
        "autocast": False, "mode": "default", "reference": "float32", "sites": {"found": 1, "lowered": 1},
        "contenders": {"eager": found}, "notes": [],
    }  # fmt: skip
    text = render.text(row)
    assert "tokens/s" in text and " 500\n" in text and "capacity" not in text


@needs_gpu
@pytest.mark.slow
def test_on_a_gpu():
    argv = "bench", "llama-3.2-1b", "--layers", 1, "--phase", "generate", "--tokens", 8, "--json", *QUICKLY
    results = json.loads(run_python("-m", "vendorfuse", *argv)[0])
    assert results["correct"] and results["sites"]["lowered"] and list(results["speedup"]) == ["plain"]
