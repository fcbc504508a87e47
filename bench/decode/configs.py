"""The sizes of published models. The launch settings were chosen on `TUNED` and the suite's models.

A few of `HELD_OUT`'s linears, such as StarCoder2-3B's, have a shape that was also in a sweep.
"""

from typing import Any

Config = dict[str, Any]


def _config(kind: str, width: int, mlp: int, heads: int, cache_heads: int, words: int, **more: Any) -> Config:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads, "vocab_size": words}
    return {"model_type": kind, "num_key_value_heads": cache_heads, **sizes, **more}


def _gpt2(width: int, heads: int) -> Config:
    return {"model_type": "gpt2", "n_embd": width, "n_head": heads}


TUNED = {
    "gpt2": _gpt2(768, 12),
    "smollm2-360m": _config("llama", 960, 2560, 15, 5, 49152),
    "qwen2.5-1.5b": _config("qwen2", 1536, 8960, 12, 2, 151936),
    "gpt2-xl": _gpt2(1600, 25),
    "gemma2-2b": _config("gemma2", 2304, 9216, 8, 4, 256000, head_dim=256),
    "phi3-mini": _config("phi3", 3072, 8192, 32, 32, 32064),
    "qwen2.5-7b": _config("qwen2", 3584, 18944, 28, 4, 152064),
    "llama2-13b": _config("llama", 5120, 13824, 40, 40, 32000),
}
HELD_OUT = {
    "qwen2.5-0.5b": _config("qwen2", 896, 4864, 14, 2, 151936),
    "gpt2-large": _gpt2(1280, 20),
    "tinyllama-1.1b": _config("llama", 2048, 5632, 32, 4, 32000),
    "qwen3-4b": _config("qwen3", 2560, 9728, 32, 8, 151936, head_dim=128),
    "starcoder2-3b": _config("starcoder2", 3072, 12288, 24, 2, 49152),
    "gemma2-9b": _config("gemma2", 3584, 14336, 16, 8, 256000, head_dim=256),
    "starcoder2-7b": _config("starcoder2", 4608, 18432, 36, 4, 49152),
    "phi4": _config("phi3", 5120, 17920, 40, 10, 100352),
}
