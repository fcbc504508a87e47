"""One step of generation with transformers' static cache, made to repeat. Needs transformers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from vendorfuse.benchmark.models.workload import Workload
from vendorfuse.torch_compat.tensors import copy_all, tree_leaves

SPARE_POSITIONS = 128  # positions in the cache after the prompt


@torch.no_grad()
def workload(model: Any, prompt: torch.Tensor) -> Workload:
    """The step that follows the prompt."""
    batch, seq = prompt.shape
    cache = transformers.StaticCache(config=model.config, max_cache_len=seq + SPARE_POSITIONS)
    layers = list(cache.layers)
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    kwargs: dict[str, Any] = {"use_cache": True, cache_name: cache}
    tokens = "input_ids"
    if getattr(model.config, "is_encoder_decoder", False):  # the prompt serves both halves
        cross = transformers.StaticCache(config=model.config, max_cache_len=seq)
        layers += cross.layers
        kwargs[cache_name] = transformers.EncoderDecoderCache(cache, cross)
        kwargs["encoder_outputs"] = model.get_encoder()(input_ids=prompt)
        tokens = "decoder_input_ids"
    model(**{tokens: prompt}, **kwargs)
    kwargs[tokens] = prompt[:, :1].clone(memory_format=torch.contiguous_format)
    held = [leaf for layer in layers for leaf in tree_leaves(vars(layer)) if torch.is_tensor(leaf)]
    return Workload(model, (), kwargs, train=False, batch=batch, seq=seq, cache=held, rewind=_rewinder(cache.layers))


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
