"""Naming a model on the command line."""

import json
import sys

import pytest
import torch
import transformers as hf

from tests.support.models import DECODER
from tests.support.observe import ROOT
from vendorfuse.benchmark.models import Request, hugging_face, load
from vendorfuse.cli.main import main
from vendorfuse.torch_compat.tensors import without_data

FILE = str(ROOT / "tests/support/named_models.py")
CPU = torch.device("cpu")

# Of the published checkpoints; for CLIP, of the image tower with its projection.
PARAMETERS = {
    "Llama-3.2-1B": 1_235_814_400, "llama-3.1-8b": 8_030_261_248, "qwen3-0.6b": 596_049_920, "gemma3-1b": 999_885_952,
    "t5-base": 222_903_552, "CLIP-ViT-B/32": 87_849_216, "clip-vit-l-14": 303_966_208,
    "Qwen3-30B-A3B": 30_532_122_624,
}  # fmt: skip


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_built_in_model_has_its_real_size(name):
    architecture, config = hugging_face.class_and_config(name, None)
    with torch.device("meta"):
        assert architecture(config).num_parameters() == PARAMETERS[name]


@pytest.mark.parametrize(
    ("name", "stacks"), [("gemma3-1b", ["model.layers"]), ("t5-base", ["encoder.block", "decoder.block"])]
)
def test_layers_cuts_every_stack(name, stacks):
    with without_data():
        workload = load(Request(name, "train", batch=2, seq=5, dtype="float16", layers=2), CPU)
    assert [len(workload.model.get_submodule(stack)) for stack in stacks] == [2] * len(stacks)
    assert workload.kwargs["labels"].shape == (2, 5) and workload.model.training
    assert {weight.dtype for weight in workload.model.parameters()} == {torch.float16}


def test_a_folder_needs_only_its_config_unless_its_weights_are_asked_for(tmp_path):
    saved = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    saved.save_pretrained(tmp_path)
    loaded = load(Request(str(tmp_path), dtype="float32", weights="pretrained"), CPU)
    assert torch.equal(loaded.model.lm_head.weight, saved.lm_head.weight)
    (tmp_path / "model.safetensors").unlink()
    assert load(Request(str(tmp_path)), CPU).model.lm_head.weight.shape == saved.lm_head.weight.shape


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("weights", ["random", "pretrained"])
def test_a_config_is_read_as_editors_save_it(encoding, weights, tmp_path):
    saved = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, note="größer"))
    saved.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()  # so that transformers turns to config.json for that too
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), ensure_ascii=False), encoding=encoding)
    model = load(Request(str(tmp_path), dtype="float32", weights=weights), CPU).model
    assert model.config.note == "größer" and model.num_parameters() == saved.num_parameters()
    assert torch.equal(model.lm_head.weight, saved.lm_head.weight) or weights == "random"


@pytest.mark.parametrize(("text", "cause"), [("{,}", "is not valid JSON"), ("[]", "names no model_type")])
def test_a_bad_config_is_named(text, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text(text)
    assert main(["dump", str(tmp_path)]) == 2
    assert f"config.json {cause}" in capsys.readouterr().err


@pytest.mark.parametrize("place", [FILE, "named_models"])
def test_a_function_gets_the_sizes_and_its_model_the_dtype(place):
    workload = load(Request(f"{place}:stack", batch=5, layers=2, dtype="bfloat16"), CPU)
    (x,) = workload.args
    assert (x.shape, x.dtype, len(workload.model.layers)) == ((5, 64), torch.bfloat16, 2)
    assert workload.model(x).dtype == torch.bfloat16 and not workload.model.training


@pytest.mark.parametrize("command", ["dump", "bench"])
@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["absent.py:build"], "no file absent.py"),
        ([FILE], "names no function"),
        ([f"{FILE}:absent"], "has no function absent"),
        (["absent_package:build"], "No module named 'absent_package'"),
        ([f"{FILE}:raises"], "RuntimeError: no such checkpoint"),
        ([f"{FILE}:no_args"], "must return (model, args), not Identity"),
        ([f"{FILE}:bare_tensor"], "must be a tuple or a dict, not Tensor"),
        ([f"{FILE}:small", "--seq", "4"], "to take an argument `seq`"),
        ([f"{FILE}:small", "--phase", "decode"], "to take an argument `phase`"),
        ([f"{FILE}:small", "--batch", "0"], "not a positive whole number"),
        ([f"{FILE}:small", "--batch", "9" * 20], "more than the limit"),
        (["t5-base", "--seq", "9" * 20], "more than the limit"),
        (["llama-3.2-1b", "--batch", "2000000000", "--seq", "2000000000"], "lower --batch"),
        (["t5-base", "--weights", "random", "--batch", "2000000000"], "lower --batch"),
        ([f"{FILE}:small", "--dtype", "int8"], "invalid choice"),
        (["./absent"], "no folder ./absent"),
        ([str(ROOT / "docs")], "has no config.json"),
        (["not a name"], "The built-in models are llama-3.2-1b"),
        (["t5-base", "--weights", "pretrained"], "has only random weights"),
        (["clip-vit-b-32", "--layers", "1", "--phase", "decode"], "has no decode phase"),
        (["t5-base", "--capacity", "2048"], "--capacity applies to --phase decode or generate, not prefill"),
        (["t5-base", "--phase", "decode", "--capacity", "128"], "128 tokens and 1 more; it needs 129"),
        (["t5-base", "--phase", "generate", "--seq", "8", "--capacity", "71"], "8 tokens and 64 more; it needs 72"),
        (["t5-base", "--phase", "decode", "--tokens", "8"], "--tokens applies to --phase generate, not decode"),
        (["t5-base", "--phase", "generate", "--tokens", "1"], "--tokens must be at least 2"),
        ([f"{FILE}:small", "--phase", "generate"], "needs a transformers model"),
    ],
)
def test_a_bad_model_is_one_line(command, argv, cause, capsys):
    assert main([command, *argv]) == 2
    out, err = capsys.readouterr()
    (line,) = (line for line in err.splitlines() if not line.startswith("["))  # not the benchmark's progress
    assert not out and cause in line


@pytest.mark.parametrize("command", ["dump", "bench"])
def test_a_model_that_cannot_run_is_the_last_line(command, capsys):
    assert main([command, f"{FILE}:wrong_shape"]) == 2
    assert "wrong_shape" in capsys.readouterr().err.splitlines()[-1]


def test_without_transformers_the_error_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["dump", "t5-base"]) == 2
    assert "install the `transformers` extra" in capsys.readouterr().err
