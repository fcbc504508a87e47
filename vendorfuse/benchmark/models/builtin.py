"""Classes of transformers and diffusers, with the sizes of the published checkpoints."""

from dataclasses import dataclass
from typing import Any

from vendorfuse.names import spelled_as


@dataclass(frozen=True)
class BuiltIn:
    architecture: str
    config: dict[str, Any]
    batch: int = 8


def _sizes(width: int, mlp: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | more


def _llama3(rope_factor: float) -> dict[str, Any]:
    rope = {
        "rope_type": "llama3", "rope_theta": 5e5, "factor": rope_factor, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    }  # fmt: skip
    return {
        "vocab_size": 128256, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072,
        "rope_parameters": rope,
    }  # fmt: skip


_QWEN3 = {
    "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960,
    "tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}  # fmt: skip
_QWEN3_MOE = _QWEN3 | {
    "num_key_value_heads": 4, "tie_word_embeddings": False, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": True,
}  # fmt: skip
_GEMMA3 = {
    "vocab_size": 262144, "num_key_value_heads": 1, "head_dim": 256, "max_position_embeddings": 32768,
    "sliding_window": 512,
}  # fmt: skip
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
_CLIP = "CLIPVisionModelWithProjection"

BUILT_IN = {
    "llama-3.2-1b": BuiltIn("LlamaForCausalLM", _sizes(2048, 8192, 16, 32, tie_word_embeddings=True, **_llama3(32.0))),
    "llama-3.1-8b": BuiltIn("LlamaForCausalLM", _sizes(4096, 14336, 32, 32, **_llama3(8.0))),
    "qwen3-0.6b": BuiltIn("Qwen3ForCausalLM", _sizes(1024, 3072, 28, 16, **_QWEN3)),
    "qwen3-30b-a3b": BuiltIn("Qwen3MoeForCausalLM", _sizes(2048, 6144, 48, 32, **_QWEN3_MOE)),
    "gemma3-1b": BuiltIn("Gemma3ForCausalLM", _sizes(1152, 6912, 26, 4, **_GEMMA3)),
    "t5-base": BuiltIn("T5ForConditionalGeneration", _T5),
    "clip-vit-b-32": BuiltIn(_CLIP, _sizes(768, 3072, 12, 12, patch_size=32, projection_dim=512), batch=256),
    "clip-vit-l-14": BuiltIn(_CLIP, _sizes(1024, 4096, 24, 16, patch_size=14, projection_dim=768), batch=64),
}

# As in their config.json.
DIFFUSION = {
    "flux.1-dev": {
        "_class_name": "FluxTransformer2DModel", "num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24,
        "attention_head_dim": 128, "in_channels": 64, "patch_size": 1, "joint_attention_dim": 4096,
        "pooled_projection_dim": 768, "guidance_embeds": True,
    },
    "sd3.5-medium": {
        "_class_name": "SD3Transformer2DModel", "num_layers": 24, "num_attention_heads": 24, "attention_head_dim": 64,
        "in_channels": 16, "out_channels": 16, "patch_size": 2, "sample_size": 128, "joint_attention_dim": 4096,
        "caption_projection_dim": 1536, "pooled_projection_dim": 2048, "pos_embed_max_size": 384,
        "qk_norm": "rms_norm", "dual_attention_layers": tuple(range(13)),
    },
}  # fmt: skip
NAMES = (*BUILT_IN, *DIFFUSION)


def find(name: str) -> BuiltIn | None:
    """Whatever the case and the punctuation: "CLIP-ViT-B/32" is "clip-vit-b-32"."""
    return BUILT_IN.get(spelled_as(BUILT_IN, name))
