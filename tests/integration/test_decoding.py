"""Steps of generation with transformers' own models and caches."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf

import vendorfuse
from tests.support.compare import DEVICE
from tests.support.models import DECODER, decoder
from tests.support.observe import launches, lowered, rest_in_eager
from vendorfuse.benchmark.models.decoding import cache_argument

SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
SMALL = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2)


def written_out(config, **options):
    return lambda: hf.AutoModelForCausalLM.from_config(config(**DECODER, **options), attn_implementation="eager")


def t5():
    return hf.T5ForConditionalGeneration(hf.T5Config(d_model=64, d_kv=32, d_ff=96, num_layers=2, num_heads=2, **SMALL))


def whisper():
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_start_token_id": 1}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER, **sizes, **SMALL))


ROTATED, NORMED = {"rope+attention": 2}, {"rms_norm+rope+attention": 2}
MODELS = {
    "llama": (decoder(hf.LlamaConfig), ROTATED),
    "qwen3": (decoder(hf.Qwen3Config), NORMED),
    "gemma3": (decoder(lambda **sizes: hf.Gemma3TextConfig(**sizes, **SLIDING)), NORMED),
    "gemma2": (written_out(hf.Gemma2Config, attn_logit_softcapping=2.0, **SLIDING), ROTATED),
    "gpt_oss": (written_out(hf.GptOssConfig, num_local_experts=2, num_experts_per_tok=1, **SLIDING), ROTATED),
    "phi": (decoder(hf.PhiConfig), ROTATED),
    "cohere": (decoder(hf.CohereConfig), ROTATED),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=64, n_layer=2, n_head=2, **SMALL)), {"attention": 2}),
    "t5": (t5, {"attention": 4}),
    "whisper": (whisper, {"attention": 4}),
}


def new_cache(model, kind):
    def one(slots):
        return hf.StaticCache(config=model.config, max_cache_len=slots) if kind == "static" else hf.DynamicCache()

    return hf.EncoderDecoderCache(one(24), one(10)) if model.config.is_encoder_decoder else one(24)


def tensors_in(cache):
    parts = [cache.self_attention_cache] if isinstance(cache, hf.EncoderDecoderCache) else [cache]
    return [tensor for part in parts for layer in part.layers for tensor in (layer.keys, layer.values)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "kind", "prompt", "tokens", "backend"),
    [
        ("llama", "static", 9, 1, rest_in_eager),
        ("qwen3", "static", 9, 4, rest_in_eager),
        slow("llama", "dynamic", 9, 1, rest_in_eager),
        slow("gemma3", "static", 9, 1, "vendorfuse"),
        slow("gemma3", "static", 14, 1, "vendorfuse"),  # its window is full
        slow("gemma2", "static", 9, 1, "vendorfuse"),
        *(slow(name, "static", 9, 1, rest_in_eager) for name in ("gpt_oss", "phi", "cohere", "gpt2", "t5", "whisper")),
    ],
)
@pytest.mark.usefixtures("norms_only")
@torch.no_grad()
def test_a_step_gives_eagers_logits_and_cache(name, kind, prompt, tokens, backend):
    make, sites = MODELS[name]
    model, ids = make().to(DEVICE).eval(), torch.randint(3, 96, (2, prompt + tokens)).to(DEVICE)
    cache, real = new_cache(model, kind), torch.ones_like(ids)
    real[1, :3] = 0  # left padding
    is_padded = backend is rest_in_eager  # without a mask, Inductor is given one that is partly constant
    prefix, given = "", {"use_cache": True}
    if model.config.is_encoder_decoder:
        prefix, given["encoder_outputs"] = "decoder_", (torch.randn(2, 10, 64).to(DEVICE),)

    def call(model, cache, start, end):
        inputs = {
            f"{prefix}input_ids": ids[:, start:end],
            f"{prefix}attention_mask": real[:, :end] if is_padded else None,
        }
        return model(**inputs, **given, **{cache_argument(model): cache}).logits

    call(model, cache, 0, prompt)
    ours = copy.deepcopy(cache)
    with vendorfuse.record() as report, launches() as ran:
        got = call(torch.compile(model, backend=backend), ours, prompt, None)
    torch.testing.assert_close(got, call(model, cache, prompt, None), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tensors_in(ours), tensors_in(cache), rtol=1e-4, atol=1e-4)
    assert Counter(site for site in lowered(report) if "attention" in site) == sites, report.near_misses
    assert ran["attention_decode"] == sum(sites.values())
    if kind == "static" and prompt < SLIDING["sliding_window"]:
        layouts = [dict(site.variant["axes"]["layouts"]) for site in report.sites if "attention" in site.patterns]
        assert sum("key_cache" in given for given in layouts) == 2
