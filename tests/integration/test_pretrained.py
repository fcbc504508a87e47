"""A small pretrained model, with no change to its code, scores and learns as it does in eager."""

import copy
import math

import pytest
import torch

import vendorfuse
from tests.support.compare import DEVICE, F16, F32
from tests.support.observe import launches, lowered

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

PYTHIA, SMOLLM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rises in the hills to the north and reaches the sea after two hundred miles. Barges carried coal on it "
    "until the railway came, and today it is used mostly by anglers.",
    "Bread needs only flour, water, salt and yeast. Knead the dough, leave it in a warm place, and then bake it.",
]


def model_and_batch(checkpoint):
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="auto").to(DEVICE)  # 16 bits
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, pad_token="<|endoftext|>")
    tokens = tokenizer(TEXTS, return_tensors="pt", padding=True).to(DEVICE)
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    return model, {**tokens, "labels": labels, "use_cache": False}


def is_as_close(ours, eager, exact):
    return abs(ours - exact) <= 2 * abs(eager - exact) + 0.01 * exact


@pytest.mark.exhaustive  # the interpreter takes minutes
@pytest.mark.parametrize(("checkpoint", "layers", "worst"), [(PYTHIA, 6, 300), (SMOLLM, 30, 50)])
def test_the_perplexity_is_eagers(checkpoint, layers, worst, record_property):
    model, batch = model_and_batch(checkpoint)
    with torch.no_grad(), vendorfuse.record() as report, launches() as ran:
        runs = copy.deepcopy(model).float(), model, torch.compile(model, backend="vendorfuse")
        exact, eager, ours = (math.exp(run(**batch).loss) for run in runs)
    record_property("perplexity in float32, in eager and compiled", (exact, eager, ours))
    assert {"attention", "linear"} <= set(lowered(report))
    assert ran["attention_forward"] == layers
    assert exact < worst and is_as_close(ours, eager, exact)


def losses(model, batch, compiles, steps=5):
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 1e-3)
    if compiles:  # the layers share one graph
        for layer in tuned.get_base_model().base_model.layers:
            layer.compile(backend="vendorfuse")
    for _ in range(steps):
        with torch.autocast(DEVICE, F16, enabled=model.dtype == F16):
            loss = tuned(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.exhaustive
def test_a_fine_tunes_loss_follows_eagers(record_property):
    model, batch = model_and_batch(PYTHIA)
    exact, eager = (list(losses(copy.deepcopy(model).to(dtype), batch, compiles=False)) for dtype in (F32, F16))
    with launches() as ran:
        ours = list(losses(model, batch, compiles=True))
    record_property("losses in float32, in eager and compiled", (exact, eager, ours))
    assert ran["low_rank_product"] and ran["attention_backward"] and ran["rms_norm_backward"], ran
    assert eager[-1] < 0.9 * eager[0]
    assert all(is_as_close(*step) for step in zip(ours, eager, exact))
