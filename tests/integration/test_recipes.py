"""The guide's own code blocks run our kernels, and give what they give in eager. On a GPU they run unforced."""

import contextlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers as hf
from torch.optim.optimizer import register_optimizer_step_pre_hook

import vendorfuse
from tests.support.compare import DEVICE
from tests.support.models import DECODER
from tests.support.observe import launches, lowered
from tests.support.pages import examples
from vendorfuse.lowering.runtime import availability

pytestmark = pytest.mark.slow

FIRST, GENERATE, OPTIONS, LOAD, COMPILE, TRAIN, LORA, CHECKPOINTING, DIFFUSERS, EXPLAIN = examples("docs/guide.md")
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = DECODER["num_hidden_layers"]
# Unforced, the decode kernel declines weights that are too narrow to keep a card busy.
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 64, "initializer_range": 0.02}


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VENDORFUSE_FORCE")


@pytest.fixture
def inductor_only_on_a_gpu(monkeypatch):
    """On a CPU, Inductor takes a minute over a model's C++, so there the rest of each graph runs eagerly."""
    if DEVICE == "cpu":
        monkeypatch.setattr(availability, "has_inductor", lambda target, device: False)


@pytest.fixture
def tiny_checkpoint(as_a_user):
    """`from_pretrained` takes a folder of that name in place of the download."""
    sizes = DECODER | {"use_cache": True, "eos_token_id": None} | (WIDE if DEVICE == "cuda" else {})
    hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).save_pretrained(CHECKPOINT)
    letters = {chr(32 + number): number for number in range(sizes["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, merges=[]))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(CHECKPOINT)


@pytest.fixture
def generate_compiles(monkeypatch):
    """transformers compiles only on a GPU, but for this switch that it has for tests."""
    if DEVICE == "cpu":
        monkeypatch.setattr(hf.CompileConfig, "_compile_all_devices", True)


def run(*blocks):
    """The variables that the blocks leave."""
    torch.manual_seed(0)
    scope = {}
    for block in blocks:
        exec(block, scope)
    return SimpleNamespace(**scope)


@contextlib.contextmanager
def in_eager():
    with torch.compiler.set_stance("force_eager"), launches() as ran:
        yield
    assert not ran


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_the_first_example_and_explaining_it(capsys):
    with launches() as ran:
        ours = run(FIRST, EXPLAIN)
    assert ran["rms_norm_forward"] and ran["rms_norm_backward"]
    assert capsys.readouterr().out.count("rms_norm_forward") == 2 and lowered(ours.report) == ["rms_norm"]
    with in_eager():
        eager = run(FIRST)
    torch.testing.assert_close(ours.y, eager.y, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(ours.model), gradients(eager.model), rtol=1e-4, atol=1e-3)


# generate


def check_generating(*blocks):
    """In bf16 a near tie may fall either way, so each token must be the best one to within eager's own error."""
    with vendorfuse.record() as report, launches() as ran:
        ours = run(*blocks)
    assert ran["linear_decode"] and "rms_norm+linear" in lowered(report) and not report.graph_breaks

    prompt = ours.inputs.input_ids.shape[1]
    chosen = ours.tokens[0, prompt:]
    with torch.no_grad():
        eager = ours.model(ours.tokens[:, :-1]).logits[0, prompt - 1 :]
        exact = ours.model.float()(ours.tokens[:, :-1]).logits[0, prompt - 1 :]
    shortfall = exact.amax(1) - exact.gather(1, chosen[:, None])[:, 0]
    assert len(chosen) == 8 and shortfall.max() <= 2 * (eager - exact).abs().max()

    if DEVICE == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert list(get_manager(torch.cuda.current_device()).get_roots()), "no CUDA graph was recorded"
    return ours


@pytest.mark.usefixtures("tiny_checkpoint", "generate_compiles", "inductor_only_on_a_gpu")
def test_generate():
    check_generating(GENERATE)


@pytest.mark.usefixtures("tiny_checkpoint", "generate_compiles", "inductor_only_on_a_gpu")
def test_generate_with_options():
    loading = GENERATE.partition("config = ")[0]
    ours = check_generating(loading, OPTIONS)
    assert torch._inductor.list_mode_options(hf.CompileConfig().mode).items() <= ours.options.items()
    assert any(site["kernel"] == "linear_decode" for site in json.loads(Path("dump/report.json").read_text())["sites"])


# Trainer


def train(second_step, stepping_with=None):
    """The blocks' variables, and the gradients that each step of the optimizer saw.

    Adam's first step is the gradient's sign, which rounding can flip. Stepping with another run's gradients keeps the
    weights of the two runs equal, so that their later gradients can be compared too.
    """
    seen = []

    def keep(optimizer, args, kwargs):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            seen.append(weight.grad.clone())
            if stepping_with:
                weight.grad.copy_(stepping_with[len(seen) - 1])

    with register_optimizer_step_pre_hook(keep):
        return run(LOAD, second_step, TRAIN), seen


def logged(trainer, name):
    return next(entry[name] for entry in trainer.state.log_history if name in entry)


LORA_WITH_CHECKPOINTING = LORA.replace(COMPILE, CHECKPOINTING)


@pytest.mark.usefixtures("tiny_checkpoint", "inductor_only_on_a_gpu")
@pytest.mark.parametrize(
    ("second_step", "forward", "backward"),
    [
        # The launches of a norm in one training step. With LoRA, nothing before the first norm needs a gradient.
        pytest.param(COMPILE, 2 * LAYERS + 1, 2 * LAYERS + 1, id="whole"),
        pytest.param(LORA, 2 * LAYERS + 1, 2 * LAYERS, id="LoRA"),
        pytest.param(CHECKPOINTING, 4 * LAYERS, 2 * LAYERS, id="checkpointing"),
        pytest.param(LORA_WITH_CHECKPOINTING, 4 * LAYERS, 2 * LAYERS - 1, id="LoRA with checkpointing"),
    ],
)
def test_trainer(second_step, forward, backward):
    with in_eager():
        eager, expected = train(second_step)
    Path("trained").rename("trained in eager")
    with vendorfuse.record() as report, launches() as ran:
        ours, got = train(second_step, stepping_with=expected)
    with launches() as evaluating:
        ours.trainer.evaluate()

    steps, training = ours.trainer.state.global_step, ran - evaluating
    assert steps == 2 and evaluating["rms_norm_forward"] and not report.graph_breaks
    # On a card, the last norm may be left to Inductor, which fuses it with the cast after it.
    left = (0, steps) if DEVICE == "cuda" else (0,)
    assert steps * forward - training["rms_norm_forward"] in left
    assert steps * backward - training["rms_norm_backward"] in left

    for name in ("train_loss", "eval_loss"):
        assert logged(eager.trainer, name) == pytest.approx(logged(ours.trainer, name), rel=2e-3)
    for mine, theirs in zip(got, expected, strict=True):  # both are computed in bf16
        assert (mine - theirs).norm() <= 0.05 * theirs.norm()

    saved = hf.AutoModelForCausalLM.from_pretrained("trained/checkpoint-2").to(DEVICE)
    for loaded, trained in zip(saved.parameters(), ours.model.parameters(), strict=True):
        assert torch.equal(loaded, trained)


@pytest.mark.usefixtures("tiny_checkpoint")
@pytest.mark.parametrize(("targets", "norms"), [(None, 2 * LAYERS), ("all-linear", 1)])
def test_how_many_norms_a_card_fuses_with_lora(targets, norms):
    """The interpreter lowers every site, so ask what a card would do."""
    adapting = LORA.replace(COMPILE, "")
    ours = run(LOAD, re.sub(r"\[.*]", repr(targets), adapting) if targets else adapting)
    ids = ours.ids[0, :128].view(8, 16)  # one batch
    with torch.autocast("cpu", torch.bfloat16):
        report = vendorfuse.explain(ours.model, "sm90")(input_ids=ids, labels=ids)
    assert sum(site.kernel == "rms_norm_forward" for site in report.sites) == norms, report


# diffusers


@pytest.mark.usefixtures("inductor_only_on_a_gpu")
def test_diffusers():
    with in_eager():
        eager = run(DIFFUSERS)
        eager.prediction.square().sum().backward()
    with vendorfuse.record() as report, launches() as ran:
        ours = run(DIFFUSERS)
        ours.prediction.square().sum().backward()
    assert ran["rms_norm_forward"] and ran["rms_norm_backward"] and not report.graph_breaks
    assert distance(ours.prediction.detach(), eager.prediction.detach()) < 1e-4
    torch.testing.assert_close(gradients(ours.transformer), gradients(eager.transformer), rtol=1e-3, atol=1e-3)

    # The interpreter lowers every site, so ask what a card would do.
    on_a_card = vendorfuse.explain(eager.transformer, "sm90")(eager.latents, eager.timestep, eager.text)
    assert "rms_norm" in lowered(on_a_card)
