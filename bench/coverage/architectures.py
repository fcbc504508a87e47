"""Tiny copies of transformers' architectures, with inputs, made from their default configs alone."""

import importlib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from bench.coverage.census import Census, kind_of_module
from vendorfuse.benchmark.errors import one_line

MAX_PARAMETERS = 6e7
TOKENS = 24  # more than a step of decoding has
PADDING = 7
DTYPE = torch.bfloat16

_MODELS = Path(transformers.__file__).parent / "models"
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(\w+_)?depth|(en|de)coder_layers")
_LIMITS = {
    r"\w*vocab_size\w*": 128,
    r"\w*(intermediate|ffn|mlp|ff)_(hidden_)?(size|dim)\w*|d_ff|dim_ff": 64,
    r"(num|n|moe_num)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|moe_top_k|top_k_experts": 2,
    r"n_group|topk_group|n_shared_experts": 1,
    r"(mamba_)?chunk_size": 12,
}
_UNSET = {"vocabulary_map": {"<image>": 1}, "vocab_size": 128}  # by some defaults
_WIDTH = r"\w*hidden_(size|dim)|d_model|\w*embed_dim|n_embd|\w*_lora_rank|lru_width|mamba_d_ssm|num_filters"
_WIDTH += "|embedding_dim|projection_dim|emb_dim|dim"
_HEADS = r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads|(mamba_)?n_groups"


class UnusableError(Exception):
    """No tiny copy could be built and run."""


def families() -> list[str]:
    return sorted({path.parent.name for path in _MODELS.glob("*/modeling_*.py")})


def of_family(family: str) -> list[type]:
    """A model class for each config class, so that a vision tower is an architecture of its own."""
    chosen: dict[type, type] = {}
    for path in sorted((_MODELS / family).glob("modeling_*.py")):
        module = importlib.import_module(f"transformers.models.{family}.{path.stem}")
        own = [cls for cls in vars(module).values() if inspect.isclass(cls) and cls.__module__ == module.__name__]
        models = [cls for cls in own if issubclass(cls, transformers.PreTrainedModel) and "forward" in vars(cls)]
        for cls in sorted(models, key=lambda cls: (not cls.__name__.endswith("Model"), len(cls.__name__))):
            chosen.setdefault(cls.config_class, cls)
    return list(chosen.values())


def tiny_copy(architecture: type) -> tuple[nn.Module, dict[str, Any], Census] | None:
    """The model, its inputs and its calls. None if it has no norm or attention, or only in models that it wraps."""
    errors = []
    for depth, narrowing in ((1, 16), (2, 8), (4, 4), (2, 1), (None, 16)):
        try:
            config = architecture.config_class()
            _shrink(config, depth, narrowing)
            with torch.device("meta"):
                outline = architecture._from_config(config, dtype=DTYPE)
            if not any(kind_of_module(type(module)) for module in _own_modules(outline, type(config))):
                return None
            if sum(weight.numel() for weight in outline.parameters()) > MAX_PARAMETERS:
                raise UnusableError("it stays too large")
            model = _built(architecture, config)
            for inputs in _guessed_inputs(model):
                try:
                    return model, inputs, _census(model, inputs)
                except Exception as error:
                    errors.append(one_line(error)[:200])
        except Exception as error:
            errors.append(one_line(error)[:200])
    raise UnusableError("; ".join(dict.fromkeys(errors)))


def _own_modules(module: nn.Module, config_class: type) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not isinstance(child, transformers.PreTrainedModel) or child.config_class is config_class:
            yield from _own_modules(child, config_class)


def _shrink(config: Any, depth: int | None, narrowing: int) -> None:
    """Widths and counts of heads fall by one factor, so a head keeps its width. Two heads stay, to be mixed up."""
    fields = dict(vars(config))
    layers, heads = (fields.get(config.attribute_map.get(n, n)) for n in ("num_hidden_layers", "num_attention_heads"))
    by_layer = {name: v for name, v in fields.items() if isinstance(v, (list, tuple)) and len(v) == layers}
    kept = list(range(depth or 0))
    if depth and by_layer:  # a layer of each kind
        kinds = list(zip(*(map(str, v) for v in by_layer.values() if isinstance(v[0], str))))
        kept = sorted({*kept[:layers], *map(kinds.index, kinds)})
    factor = narrowing
    if isinstance(heads, int):
        factor = max(n for n in range(1, narrowing + 1) if n == 1 or (heads % n == 0 and heads > n))
    elif isinstance(heads, (list, tuple)):
        factor = 1

    for name, value in fields.items():
        limit = next((limit for names, limit in _LIMITS.items() if re.fullmatch(names, name)), None)
        if value is None and re.search("moe_|expert|_group$", name):  # which some defaults leave open
            value = limit
        elif value is None and name in _UNSET:
            value = _UNSET[name]
        elif value is None and name == "head_dim" and isinstance(heads, int) and "hidden_size" in fields:
            value = fields["hidden_size"] // heads
        elif isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, depth, narrowing)
        elif depth and name == "depths" and isinstance(value, (list, tuple)):  # a second block may shift its windows
            value = [min(n, 2) for i, n in enumerate(value) if i in kept or name not in by_layer]
        elif depth and name in by_layer:
            value = [value[i] for i in kept]
        elif type(value) is not int or value <= 0:
            continue
        elif "shared_layers" in name:
            value = 0
        elif _DEPTH.fullmatch(name):
            value = min(value, len(kept) or value)
        elif limit:
            value = min(value, limit)
        elif re.fullmatch(f"{_WIDTH}|{_HEADS}", name):
            value = max(value // factor, 1)
        elif re.fullmatch(r"\w+_token_(id|index)", name):
            value = min(value, 127)
        vars(config)[name] = value


def _built(architecture: type, config: Any) -> nn.Module:
    torch.manual_seed(0)
    model = architecture._from_config(config, dtype=DTYPE).eval()
    # As they are initialised, a gain of one would hide a dropped weight, and scores near zero a wrong scale.
    for module in model.modules():
        for weight in (weight.data for weight in module.parameters(recurse=False) if weight.is_floating_point()):
            if isinstance(module, (nn.Linear, Conv1D)) and weight.ndim == 2:
                bound = (3 / max(weight.shape[isinstance(module, nn.Linear)], 1)) ** 0.5
                weight.uniform_(-bound, bound)
            elif weight.numel() and not weight.min() < weight.max():  # all alike, or never initialised
                weight.nan_to_num_()
                weight += (torch.rand_like(weight) - 0.5) * weight.where(weight != 0, 1)
    return model


def _guessed_inputs(model: Any) -> Iterator[dict[str, Any]]:
    takes, config = inspect.signature(model.forward).parameters, model.config

    def setting(*names: str, default: Any = None) -> Any:
        value = next((value for name in names if (value := getattr(config, name, None))), default)
        return value[-1] if isinstance(value, (list, tuple)) else value

    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPE)

    def taken(**inputs: Any) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in takes}

    # Two prompts, the shorter padded on the left.
    tokens, first = torch.arange(3, 3 + 2 * TOKENS).view(2, TOKENS), next(iter(takes))
    mask = (torch.arange(TOKENS) >= torch.tensor([[0], [PADDING]])).long()
    text = taken(attention_mask=mask, decoder_input_ids=tokens, use_cache=False, bbox=mask.new_zeros(2, TOKENS, 4))
    extras = text if first == "input_ids" else taken(decoder_input_ids=tokens[:1], use_cache=False)
    channels, frames = setting("num_channels", "in_channels", default=3), setting("num_frames", default=1)
    guesses = []
    if grid := next((name for name in takes if name.endswith("grid_thw") and first != "input_ids"), None):
        side = 2 * setting("spatial_merge_size", default=2)
        extras[grid] = torch.tensor([[1, side, side]])
        guesses = [
            floats(side * side, channels * setting("temporal_patch_size", default=1) * setting("patch_size") ** 2)
        ]
    elif first == "input_ids":
        guesses = [tokens, tokens[..., None].expand(-1, -1, setting("num_codebooks", "num_channels", default=1))]
    elif first in ("pixel_values", "pixel_values_videos", "image"):
        image = channels, *[setting("image_size", default=224)] * 2
        guesses = [floats(frames, *image), floats(1, frames, *image)]
    elif first == "flattened_patches":  # each starts with its row and column
        guesses = [floats(1, TOKENS, 2 + setting("patch_embed_hidden_size")).abs()]
    elif first == "input_values":
        spectrogram = floats(1, setting("max_length", default=1), setting("num_mel_bins", default=1))
        guesses = [floats(1, 8000), floats(1, 1, 8000), spectrogram]
    elif first == "input_features":
        bins = setting("num_mel_bins", "input_feat_size", "feature_size", "feature_projection_input_dim", default=80)
        features = floats(1, 128, bins)
        guesses = [features, features.mT, floats(1, bins, 2 * setting("max_source_positions", default=64))]
    elif first == "past_values":
        series = floats(1, setting("context_length", default=512), setting("num_input_channels", default=1))
        guesses = [floats(1, TOKENS * setting("patch_length", default=32)), series]
    yield from (extras | {first: guess} for guess in guesses)
    if "bbox" in extras:  # some take their boxes as floats
        yield extras | {first: tokens, "bbox": extras["bbox"].to(DTYPE)}
    if first == "input_features":  # some need a mask of its frames
        for guess, name in itertools.product(guesses, (name for name in takes if name.endswith("_mask"))):
            yield from (extras | {first: guess, name: mask.new_ones(1, count)} for count in guess.shape[1:])
    if width := setting("hidden_size", "d_model"):
        if "inputs_embeds" in takes:
            yield text | {"inputs_embeds": floats(2, TOKENS, width)}
        else:
            yield extras | {first: floats(1, TOKENS, width)}
    raise UnusableError(f"cannot make up its {first}")


def _census(model: nn.Module, inputs: dict[str, Any]) -> Census:
    census = Census()
    output = census.of(model, inputs)
    if any(torch.is_tensor(leaf) and leaf.isnan().any() for leaf in tree_leaves(output)[:1]):
        raise UnusableError("its output has NaNs, which would hide a wrong rewrite")
    return census
