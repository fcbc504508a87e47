"""Quantised weights, experts, LoRA and diffusion transformers in `dump` and `bench`. The graphs run eagerly."""

import json
import sys
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

from bench.models import weight_traffic
from tests.benchmark.test_trial import CPU, QUICKLY, SMALL, compiles  # noqa: F401
from tests.support.models import DECODER
from vendorfuse.benchmark.accuracy import AccuracyCheck
from vendorfuse.benchmark.models import Request, diffusion, experts, load, quantization
from vendorfuse.benchmark.models.builtin import DIFFUSION
from vendorfuse.benchmark.step import Step
from vendorfuse.cli.main import main
from vendorfuse.torch_compat.tensors import without_data

BITS = {"int8": 8, "fp8": 8, "int8-cast": 8, "int4-packed": 4}
SIZES = DECODER | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 24, "pooled_projection_dim": 8}
TINY = {
    "flux.1-dev": HEADS | {"axes_dims_rope": [4, 6, 6], "num_layers": 2, "num_single_layers": 2},
    "sd3.5-medium": HEADS | {"caption_projection_dim": 32, "pos_embed_max_size": 8, "num_layers": 2},
}


@pytest.fixture
def llama(tmp_path):
    hf.LlamaConfig(**SIZES).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.fixture
def mixture(tmp_path):
    hf.Qwen3MoeConfig(**SIZES, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32).save_pretrained(tmp_path)
    return str(tmp_path)


def pipeline(name, folder):
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text(json.dumps(DIFFUSION[name] | TINY[name]), encoding="utf-8-sig")
    return str(folder)


def dumped(capsys, *argv):
    assert main(["dump", *argv, "--json", "--layers", "1", "--target", "cpu"]) == 0  # which lowers nothing
    return json.loads(capsys.readouterr().out)


# Quantised weights


@pytest.mark.parametrize("kind", BITS)
def test_quantised_weights_are_near_the_floats_and_the_reference_has_their_values(kind, llama):
    floats, workload = (load(Request(llama, "decode", seq=4, quantize=each), CPU) for each in (None, kind))
    exact, stored = (
        quantization.dequantized(each.model.lm_head.weight.detach()).float() for each in (floats, workload)
    )
    rounding = {"int8": 0.01, "int8-cast": 0.01, "fp8": 0.04, "int4-packed": 0.15}[kind]
    assert rounding / 5 < (stored - exact).norm() / exact.norm() < rounding
    assert 1 < weight_traffic.read_bytes(workload) / weight_traffic.read_bytes(floats) * 16 / BITS[kind] < 1.1

    check, step = AccuracyCheck(workload), Step(workload)
    assert (check.reference, check.notes) == ("float32", []) and 1e-4 < check(step).error < 0.02
    assert check(lambda: {name: 1.1 * result for name, result in step().items()}).fault


def test_a_packed_layout_is_read_through_its_kernel():
    model = nn.Sequential(nn.Linear(128, 8))
    quantization.quantize(model, list(model), "int8")
    with mock.patch.object(quantization, "_UNPACKED", ()):
        through_kernel = quantization.dequantized(model[0].weight)
    torch.testing.assert_close(through_kernel, model[0].weight.dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4-packed", "int4"])
def test_dump_quantises_a_model_of_real_size_without_data(kind, capsys):
    """torchao asks a GPU for its version before it packs int4."""
    gpu = mock.patch.multiple(torch.cuda, get_device_capability=lambda *_: (9, 0))
    with gpu, mock.patch("vendorfuse.benchmark.models.linears.check_available"):
        report = dumped(capsys, "llama-3.1-8b", "--phase", "generate", "--quantize", kind.upper().replace("-", "_"))
    matrices = 4096 * (128256 + 3 * 14336 + 2 * 4096 + 2 * 1024)
    assert 1 < sum(left["bytes"] for left in report["leftovers"]) / (matrices * int(kind[3]) / 8) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["decode", pytest.param("generate", marks=pytest.mark.exhaustive)])
def test_bench_records_the_choices_and_tunes_only_the_peer(phase, llama, compiles, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setenv("VENDORFUSE_DISABLE", "linear,attention,rope")  # the interpreter is slow
    sizes = ["--phase", phase, "--seq", "4", *(["--tokens", "2"] if phase == "generate" else [])]
    flags = ["--quantize", "float8", "--lora-rank", "4", "--also", "coordinate_descent"]
    assert main(["bench", llama, "--json", *sizes, *flags, *QUICKLY]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["quantize"], results["lora_rank"], results["reference"]) == ("fp8", 4, "float32")
    assert [bool(options.get("coordinate_descent_tuning")) for _, options in compiles[1:]] == [False, False, True]
    assert not torch._inductor.config.coordinate_descent_tuning


# Experts


def test_decode_runs_the_experts_as_generate_does(mixture):
    def implementation(**flags):
        return load(Request(mixture, "decode", seq=4, **flags), CPU).model.config._experts_implementation

    given = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(mixture))
    switches = hasattr(given, "_optimize_model_for_decode")
    assert implementation() == ("batched_mm" if switches else given.config._experts_implementation)
    assert [implementation(experts=name) for name in ("batched_mm", "grouped_mm")] == ["batched_mm", "grouped_mm"]

    given.set_experts_implementation("grouped_mm")
    given._optimize_model_for_decode = mock.Mock()  # as in transformers 5.17
    experts.switch_for_decode(given, None)
    assert given.config._experts_implementation == "batched_mm"


def test_a_step_reads_the_router_and_the_chosen_experts(mixture):
    workload = load(Request(mixture, "decode", seq=4), CPU)
    sizes = {name: weight.nbytes for name, weight in workload.model.named_parameters() if weight.dim() > 1}
    del sizes["model.embed_tokens.weight"]
    assert weight_traffic.read_bytes(workload) == sum(n // 4 if "experts" in name else n for name, n in sizes.items())


@pytest.mark.slow
def test_dump_shows_an_untouched_block_of_experts(capsys):
    report = dumped(capsys, "qwen3-30b-a3b", "--phase", "decode", "--experts", "batched-mm")
    (left,) = (left for left in report["leftovers"] if left["module"].endswith("experts"))
    assert left["ops"] == ["bmm"] and 1 < left["bytes"] / (8 * 3 * 2048 * 768 * 2) < 1.01


# LoRA


@pytest.mark.parametrize("quantize", [None, "int8", "int4-packed"])
def test_lora_trains_only_adapters_and_each_has_a_gradient(quantize, llama):
    workload = load(Request(llama, "train", 2, 8, lora_rank=4, quantize=quantize), CPU)
    gradients = {name: found for name, found in Step(workload)().items() if "gradient" in name}
    assert len(gradients) == 2 * 7 and all("lora_" in name and 4 in found.shape for name, found in gradients.items())
    assert all(found.dtype == torch.float32 and found.any() for found in gradients.values())
    check = AccuracyCheck(workload)
    assert check.reference == "float32" and check(Step(workload)).error < 0.05


def test_a_functions_model_gets_adapters_and_quantised_weights():
    workload = load(Request(SMALL, lora_rank=2, quantize="int8-cast"), CPU)
    adapted = [module for module in workload.model.modules() if hasattr(module, "lora_A")]
    assert adapted and all(module.base_layer.qweight.dtype == torch.int8 for module in adapted)
    assert not any(module.training for module in workload.model.modules()) and Step(workload)()


@pytest.mark.slow
def test_dump_adds_lora_to_a_model_without_data(capsys):
    report = dumped(capsys, "llama-3.2-1b", "--train", "--lora-rank", "16")
    assert [left["count"] for left in report["leftovers"] if left["source"].count("peft")] == [14, 7]


# Diffusion


@pytest.mark.parametrize(
    ("name", "parameters", "image"),
    [("FLUX.1 dev", 11_901_408_320, (1, 4096, 64)), ("SD3.5-Medium", 2_243_171_520, (1, 16, 128, 128))],
)
@pytest.mark.slow
def test_a_built_in_diffusion_model_has_its_real_size(name, parameters, image):
    with without_data():
        workload = load(Request(name), CPU)
    assert workload.model.num_parameters() == parameters and workload.kwargs["hidden_states"].shape == image
    assert workload.dtypes[0] == torch.bfloat16 and torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(("name", "flags"), [("flux.1-dev", {}), ("sd3.5-medium", {"phase": "train", "lora_rank": 2})])
def test_a_denoising_step_is_checked_against_float32(name, flags, tmp_path):
    workload = load(Request(pipeline(name, tmp_path), batch=2, seq=12, layers=1, **flags), CPU)
    assert {len(stack) for stack in workload.model.children() if isinstance(stack, nn.ModuleList)} == {1}
    check = AccuracyCheck(workload)
    assert (check.reference, check.notes) == ("float32", []) and 1e-4 < check(Step(workload)).error < 0.03


@pytest.mark.slow
def test_dump_traces_a_denoising_step(capsys):
    report = dumped(capsys, "flux.1-dev")
    assert not report["graph_breaks"] and [1, 4096, 3072] in [site["shape"] for site in report["sites"]]


def test_pretrained_diffusion_weights_are_loaded_and_then_cut(tmp_path):
    saved = load(Request(pipeline("sd3.5-medium", tmp_path), dtype="float32", seq=4), CPU).model
    nn.init.ones_(saved.proj_out.weight)
    saved.save_pretrained(tmp_path / "saved")
    workload = load(Request(str(tmp_path / "saved"), weights="pretrained", layers=1, seq=4), CPU)
    assert len(workload.model.transformer_blocks) == 1 and workload.model.proj_out.weight.eq(1).all()
    assert Step(workload)()["output 0"].shape == (1, 16, 4, 4)


def test_a_pipeline_on_the_hub_is_known_by_its_transformers_config(tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(name, file, subfolder):
        if not (tmp_path / subfolder / file).exists():
            raise EntryNotFoundError(file)
        return tmp_path / subfolder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    pipeline("flux.1-dev", tmp_path)
    assert diffusion.find("someone/flux").subfolder == "transformer"
    hf.LlamaConfig().save_pretrained(tmp_path)
    assert diffusion.find("someone/llama") is None


# Bad requests


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([SMALL, "--quantize", "int3"], "invalid choice"),
        ([SMALL, "--quantize", "int8", "--train"], "needs --lora-rank"),
        ([SMALL, "--quantize", "int8", "--autocast"], "cannot go with --quantize"),
        ([SMALL, "--quantize", "int4"], "needs a CUDA GPU"),
        ([SMALL, "--quantize", "int4", "--train", "--lora-rank", "4"], "has no backward"),
        ([SMALL, "--quantize", "int4-packed"], "whose width is a multiple of 128"),
        ([SMALL, "--lora-rank", "0"], "not a positive whole number"),
        ([SMALL, "--experts", "batched_mm"], "--experts does not apply"),
        (["t5-base", "--layers", "1", "--experts", "batched_mm"], "--experts does not apply"),
        (["flux.1-dev", "--phase", "generate"], "has no decode or generate phase"),
        (["flux.1-dev", "--mask", "full"], "--mask does not apply"),
        (["sd3.5-medium", "--weights", "pretrained"], "has only random weights"),
    ],
)
def test_a_flag_that_does_not_apply_is_one_line(argv, cause, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["dump", *argv]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_diffusers_model_of_another_kind_is_named(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKL"}')
    assert main(["dump", str(tmp_path)]) == 2
    assert "AutoencoderKL, which is not one of diffusers' transformers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "argv"),
    [("torchao", [SMALL, "--quantize", "fp8"]), ("peft", [SMALL, "--lora-rank", "4"]), ("diffusers", ["flux.1-dev"])],
)
def test_a_missing_package_is_named(package, argv, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["bench", *argv]) == 2
    assert f"install the `{package}` extra" in capsys.readouterr().err
