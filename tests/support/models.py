"""transformers' own classes, tiny and with random weights."""

from collections import Counter

import torch
import transformers as hf

DECODER = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "initializer_range": 0.1, "use_cache": False,
}  # fmt: skip
TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def decoder(config):
    return lambda: hf.AutoModelForCausalLM.from_config(config(**DECODER))


def t5():
    """Enough heads that the gradient of its position bias is a fair sample of eager's error."""
    sizes = {"d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 8}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=96, dropout_rate=0.0, use_cache=False, **sizes))


def clip():
    text = TOWER | {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=TOWER | {"image_size": 16, "patch_size": 8}))


MODELS = {
    "llama": decoder(hf.LlamaConfig),
    "gemma2": decoder(hf.Gemma2Config),
    "gemma3": decoder(hf.Gemma3TextConfig),
    "qwen3": decoder(hf.Qwen3Config),
    "olmo2": decoder(hf.Olmo2Config),
    "t5": t5,
    "clip": clip,
}
# Found, but not trained in the tests: without their own kernels, their scans are slow to compile.
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
OTHER_MODELS = {
    "qwen3_next": decoder(lambda **sizes: hf.Qwen3NextConfig(**sizes, **HYBRID)),
    "mamba2": decoder(lambda **sizes: hf.Mamba2Config(**sizes, num_heads=4, n_groups=2, state_size=8, chunk_size=8)),
    "granite": decoder(lambda **sizes: hf.GraniteConfig(**sizes, residual_multiplier=0.22)),
    "cohere": decoder(lambda **sizes: hf.CohereConfig(**sizes, use_qk_norm=True)),
}


def inputs(name, device, dtype):
    """Enough tokens that a row of a weight's gradient is a fair sample of eager's error."""
    ids = torch.randint(3, 96, (32, 16)).to(device)
    if name == "clip":
        return {"input_ids": ids, "pixel_values": torch.randn(32, 3, 16, 16).to(device, dtype)}
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :7].clone()} if name == "t5" else {})


KINDS = {"RMSNorm": "rms_norm", "RMSNormGated": "rms_norm", "T5LayerNorm": "rms_norm", "LayerNorm": "layer_norm",
         "QuickGELUActivation": "quick_gelu"}  # fmt: skip


def count_calls(model, kwargs):
    """How often a norm or QuickGELU module of each kind runs: an oracle that owes nothing to the matcher."""
    calls, hooks = Counter(), []
    for module in model.modules():
        if kind := next((KINDS[end] for end in KINDS if type(module).__name__.endswith(end)), None):
            hooks.append(module.register_forward_hook(lambda *_, kind=kind: calls.update([kind])))
    model(**kwargs)
    for hook in hooks:
        hook.remove()
    return calls
