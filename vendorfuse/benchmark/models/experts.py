"""The experts of a transformers model."""

from typing import Any

from torch import nn


def among(model: nn.Module) -> list[nn.Module]:
    """The modules whose implementation transformers can switch. Its decorator gives them these attributes."""
    return [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "is_transposed")]


def switch_for_decode(model: Any, asked: str | None) -> None:
    """After the prompt, as `generate` does on a GPU.

    In transformers 5.17 it turns `grouped_mm` into `batched_mm`. In 5.27 it leaves the choice to the experts' forward.
    """
    if asked:
        model.set_experts_implementation(asked)
    elif among(model) and hasattr(model, "_optimize_model_for_decode"):
        chosen = model.get_experts_implementation().items()
        model.set_experts_implementation({part: "batched_mm" if how == "grouped_mm" else how for part, how in chosen})
