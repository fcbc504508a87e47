"""A small pretrained model, with no change to its code, scores and learns as it does in eager."""

import copy
import math

import pytest
import torch

import vendorfuse
from tests.support.compare import DEVICE, needs_gpu
from tests.support.observe import launches, lowered

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.exhaustive  # the interpreter takes minutes

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rises in the hills to the north and reaches the sea after two hundred miles. Barges carried coal on it "
    "until the railway came, and today it is used mostly by anglers.",
    "Bread needs only flour, water, salt and yeast. Knead the dough, leave it in a warm place, and then bake it.",
]


@pytest.fixture
def model():
    return hf.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16).to(DEVICE)


@pytest.fixture
def batch():
    tokens = hf.AutoTokenizer.from_pretrained(CHECKPOINT)(TEXTS, return_tensors="pt", padding=True).to(DEVICE)
    return {**tokens, "labels": tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100), "use_cache": False}


def test_the_perplexity_is_eagers(model, batch, record_property):
    with torch.no_grad(), vendorfuse.record() as report, launches() as ran:
        runs = copy.deepcopy(model).float(), model, torch.compile(model, backend="vendorfuse")
        exact, eager, ours = (math.exp(run(**batch).loss) for run in runs)
    record_property("perplexity in float32, in eager and compiled", (exact, eager, ours))
    assert {"attention", "linear"} <= set(lowered(report)) and ran["attention_forward"] == 30
    assert exact < 50 and abs(ours - exact) <= 2 * abs(eager - exact) + 0.01 * exact


def losses(model, batch, compiles, steps=5):
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 1e-3)
    if compiles:  # the layers share one graph
        for layer in tuned.get_base_model().model.layers:
            layer.compile(backend="vendorfuse")
    for _ in range(steps):
        loss = tuned(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@needs_gpu  # the interpreter takes over 40 minutes
def test_a_fine_tunes_loss_follows_eagers(model, batch, record_property):
    eager = list(losses(copy.deepcopy(model), batch, compiles=False))
    with launches() as ran:
        ours = list(losses(model, batch, compiles=True))
    record_property("losses in eager and compiled", (eager, ours))
    assert ran["low_rank_product"] and ran["attention_backward"] and ran["rms_norm_backward"]
    assert eager[-1] < 0.9 * eager[0]
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0)
