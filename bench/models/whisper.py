"""The encoder of Whisper large-v3, with random weights: `vendorfuse bench bench/models/whisper.py:encoder`."""

import torch
from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder


def encoder(batch: int = 8, layers: int = 32) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """On 30 seconds of audio."""
    config = WhisperConfig(
        d_model=1280, encoder_layers=layers, encoder_attention_heads=20, encoder_ffn_dim=5120, num_mel_bins=128
    )
    return WhisperEncoder(config).bfloat16(), (torch.randn(batch, config.num_mel_bins, 3000, dtype=torch.bfloat16),)
