"""Tiny copies of transformers' architectures, with inputs, made from their default configs alone."""

import contextlib
import functools
import importlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import QuickGELUActivation

from vendorfuse.benchmark.errors import one_line

MAX_PARAMETERS = 6e7
TOKENS = 4
DTYPE = torch.bfloat16

_MODELS = Path(transformers.__file__).parent / "models"
_MENTION = re.compile(r"RMSNorm|quick_gelu|QuickGELU|pow\(2\)\.mean")
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(\w+_)?depth|(en|de)coder_layers")
_LIMITS = {
    r"\w*vocab_size\w*": 128,
    r"\w*(intermediate|ffn|mlp|ff)_(hidden_)?(size|dim)\w*|d_ff|dim_ff": 64,
    r"(num|n|moe_num)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|moe_top_k|top_k_experts": 2,
    r"n_group|topk_group|n_shared_experts": 1,
    r"(mamba_)?chunk_size": 4,
}
_WIDTH = r"\w*hidden_(size|dim)|d_model|\w*embed_dim|n_embd|\w*_lora_rank|lru_width|mamba_d_ssm|num_filters"
_WIDTH += "|embedding_dim|projection_dim"
_HEADS = r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads|(mamba_)?n_groups"


class UnusableError(Exception):
    """No tiny copy could be built and run."""


def families() -> list[str]:
    """The folders whose source might hold such a module."""
    sources = [*_MODELS.glob("*/modeling_*.py"), *_MODELS.glob("*/configuration_*.py")]
    return sorted({path.parent.name for path in sources if _MENTION.search(path.read_text("utf-8"))})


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


@functools.cache
def pattern_of(cls: type) -> str | None:
    """By name and by source, not by the matcher's means. T5 calls its RMSNorm a LayerNorm."""
    if issubclass(cls, QuickGELUActivation):
        return "quick_gelu"
    if "RMSNorm" in cls.__name__ or issubclass(cls, nn.RMSNorm):
        return "rms_norm"
    source = inspect.getsource(cls) if cls.__name__.endswith("Norm") else ""
    is_rms = "rsqrt" in source and re.search(r"pow\(2\)\.mean", source) and not re.search(r"- ?mean", source)
    return "rms_norm" if is_rms else None


def tiny_copy(architecture: type) -> tuple[nn.Module, dict[str, Any], Counter[type]] | None:
    """The model, its inputs, and the calls of each class of such modules. None if it has no such module of its own."""
    errors = []
    for depth, narrowing in ((1, 16), (2, 8), (4, 4), (2, 1), (None, 16)):
        try:
            config = architecture.config_class()
            _shrink(config, depth, narrowing)
            with torch.device("meta"):
                outline = architecture._from_config(config, dtype=DTYPE)
            if not any(pattern_of(type(module)) for module in _own_modules(outline, type(config))):
                return None
            if sum(weight.numel() for weight in outline.parameters()) > MAX_PARAMETERS:
                raise UnusableError("it stays too large")
            model = _built(architecture, config)
            for inputs in _guessed_inputs(model):
                try:
                    return model, inputs, _calls(model, inputs)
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
    """Widths and counts of heads fall by one factor, so a head keeps its width."""
    fields = dict(vars(config))
    layers, heads = (fields.get(config.attribute_map.get(n, n)) for n in ("num_hidden_layers", "num_attention_heads"))
    by_layer = {name: v for name, v in fields.items() if isinstance(v, (list, tuple)) and len(v) == layers}
    kept = list(range(depth or 0))
    if depth and by_layer:  # a layer of each kind
        kinds = list(zip(*(map(str, v) for v in by_layer.values() if isinstance(v[0], str))))
        kept = sorted({*kept[:layers], *map(kinds.index, kinds)})
    factor = max(n for n in range(1, narrowing + 1) if heads % n == 0) if isinstance(heads, int) else narrowing

    for name, value in fields.items():
        limit = next((limit for names, limit in _LIMITS.items() if re.fullmatch(names, name)), None)
        if value is None and re.search("moe_|expert|_group$", name):  # which some defaults leave open
            value = limit
        elif value is None and name == "vocabulary_map":
            value = {"<image>": 1}
        elif value is None and name == "head_dim" and isinstance(heads, int) and "hidden_size" in fields:
            value = fields["hidden_size"] // heads
        elif isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, depth, narrowing)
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
    for module in model.modules():
        for weight in module.parameters(recurse=False) if pattern_of(type(module)) else ():
            nn.init.uniform_(weight, 0.5, 1.5)  # a gain of one would hide a weight that was dropped
    return model


def _guessed_inputs(model: Any) -> Iterator[dict[str, Any]]:
    takes, config = inspect.signature(model.forward).parameters, model.config

    def setting(*names: str, default: Any = None) -> Any:
        value = next((value for name in names if (value := getattr(config, name, None))), default)
        return value[-1] if isinstance(value, (list, tuple)) else value

    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPE)

    tokens, first = torch.arange(3, 3 + TOKENS)[None], next(iter(takes))
    extras = {"decoder_input_ids": tokens, "use_cache": False, "bbox": torch.zeros(1, TOKENS, 4)}
    extras = {name: value for name, value in extras.items() if name in takes}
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
        guesses = [floats(1, 4000), floats(1, 1, 4000)]
    elif first == "input_features":
        features = floats(1, 32, setting("num_mel_bins", "input_feat_size", "feature_size", default=80))
        guesses = [features, features.mT]
    elif first == "past_values":
        guesses = [floats(1, 4 * setting("patch_length", default=32))]
    yield from (extras | {first: guess} for guess in guesses)
    if width := setting("hidden_size", "d_model"):
        yield extras | {"inputs_embeds" if "inputs_embeds" in takes else first: floats(1, TOKENS, width)}
    raise UnusableError(f"cannot make up its {first}")


def _calls(model: nn.Module, inputs: dict[str, Any]) -> Counter[type]:
    calls: Counter[type] = Counter()

    def count(module: nn.Module, args: Any, result: Any) -> None:
        calls[type(module)] += not torch.is_tensor(result) or result.numel() > 0  # a branch may get no token

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            is_wrapper = any(pattern_of(type(child)) for child in module.children())
            if pattern_of(type(module)) and not is_wrapper:
                calls[type(module)] = 0
                hooks.enter_context(module.register_forward_hook(count))
        model(**inputs)
    if not calls.total():
        raise UnusableError("these inputs reach none of its modules")
    return calls
