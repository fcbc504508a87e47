"""A whole call of transformers' `generate`, in which transformers compiles the decode step. Needs transformers."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from vendorfuse.benchmark.models import decoding
from vendorfuse.benchmark.models.workload import Workload


def workload(model: Any, text: Tensor, tokens: int, capacity: int) -> Workload:
    """The last `tokens` of the text are what the check of results follows, and the rest is the prompt."""
    prompt, forced = (part.contiguous() for part in (text[:, :-tokens], text[:, -tokens:]))
    start = getattr(model.config, "decoder_start_token_id", None)
    # In place of the model's own, which may sample or name a token to stop at.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=tokens, do_sample=False, use_cache=True, decoder_start_token_id=start
    )
    batch, seq = prompt.shape
    call = Generation(model, seq, capacity)
    return Workload(
        call, (prompt,), {"forced": forced}, train=False, batch=batch, seq=seq, capacity=capacity, tokens=tokens
    )


class Generation(torch.nn.Module):
    def __init__(self, model: Any, seq: int, capacity: int) -> None:
        super().__init__()
        self.model, self.seq, self.capacity = model, seq, capacity
        self.cache: Any = None
        self.settings: dict[str, Any] = {"disable_compile": True}

    def contender(self, compiling: dict[str, Any] | None) -> "Generation":
        """With the same weights. `compiling` has the arguments of `torch.compile`."""
        own = Generation(copy.copy(self.model), self.seq, self.capacity)  # a model keeps only one compiled call
        # A new cache may lie at other addresses, and a timed call would then record its CUDA graph again.
        own.cache = decoding.static_cache(self.model, self.seq, self.capacity)
        if compiling:
            config = transformers.CompileConfig(mode=None, **compiling)
            config._compile_all_devices = True  # or a CPU would time eager under a compiler's name
            own.settings = {"compile_config": config}
        return own

    def forward(self, prompt: Tensor, forced: Tensor | None = None) -> Any:
        """The greedy tokens or, with `forced`, each step's logits along those tokens.

        Only the logits can be compared: after a near tie, two right contenders continue different texts.
        """
        if forced is None:
            return self._generate(prompt)
        logits: list[Tensor] = []

        def force(_: Tensor, scores: Tensor) -> Tensor:
            token = forced[:, len(logits), None]
            logits.append(scores)
            return torch.zeros_like(scores).scatter_(1, token, 1)

        self._generate(prompt, logits_processor=transformers.LogitsProcessorList([force]))
        return logits

    def _generate(self, prompt: Tensor, **more: Any) -> Any:
        cache = decoding.static_cache(self.model, self.seq, self.capacity) if self.cache is None else self.cache
        cache.reset()
        more[decoding.cache_argument(self.model)] = cache
        return self.model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **self.settings, **more)
