"""One step of generation with transformers' static cache, made to repeat. Needs transformers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from vendorfuse.benchmark.models.workload import Workload
from vendorfuse.torch_compat.tensors import copy_all, tree_leaves


def static_cache(model: Any, seq: int, capacity: int) -> Any:
    cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
    if getattr(model.config, "is_encoder_decoder", False):
        return transformers.EncoderDecoderCache(cache, transformers.StaticCache(config=model.config, max_cache_len=seq))
    return cache


def cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@torch.no_grad()
def workload(model: Any, prompt: torch.Tensor, capacity: int) -> Workload:
    """The step that follows the prompt."""
    batch, seq = prompt.shape
    cache = static_cache(model, seq, capacity)
    kwargs: dict[str, Any] = {"use_cache": True, cache_argument(model): cache}
    tokens, caches = "input_ids", [cache]
    if getattr(model.config, "is_encoder_decoder", False):  # the prompt serves both halves
        kwargs["encoder_outputs"] = model.get_encoder()(input_ids=prompt)
        tokens, caches = "decoder_input_ids", [cache.self_attention_cache, cache.cross_attention_cache]
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    model(**{tokens: prompt}, **kwargs, **last_only)
    kwargs[tokens] = prompt[:, :1].clone(memory_format=torch.contiguous_format)
    layers = [layer for part in caches for layer in part.layers]
    held = [leaf for layer in layers for leaf in tree_leaves(vars(layer)) if torch.is_tensor(leaf)]
    rewind = _rewinder(caches[0].layers)
    return Workload(model, (), kwargs, train=False, batch=batch, seq=seq, capacity=capacity, cache=held, rewind=rewind)


def _rewinder(layers: Sequence[Any]) -> Callable[[], None]:
    """Each layer counts its tokens on the device, even in a CUDA graph, and asserts when it is full.

    Some count in Python too, where another number would make Dynamo recompile.
    """
    counts = [(layer, name, n) for layer in layers for name, n in vars(layer).items() if "cumulative_length" in name]
    on_host = [count for count in counts if not torch.is_tensor(count[2])]
    on_device = [count for _, _, count in counts if torch.is_tensor(count)]
    starts = [count.clone() for count in on_device]

    def rewind() -> None:
        if on_device:
            copy_all(on_device, starts)
        for layer, name, start in on_host:
            setattr(layer, name, start)

    return rewind
