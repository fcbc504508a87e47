"""A transformers model from a built-in name, a Hub id or a folder, with inputs to suit it. Needs transformers."""

import copy
import inspect
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from vendorfuse.benchmark.errors import UsageError, as_usage_error, one_line
from vendorfuse.benchmark.models import builtin, decoding, experts, generation, linears, masks
from vendorfuse.benchmark.models.workload import Request, Workload

_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_AUDIO_SAMPLES = 16000


def load(request: Request, device: torch.device) -> Workload:
    known = builtin.find(request.model)
    if known and request.weights == "pretrained":
        raise UsageError(f"the built-in {request.model} has only random weights; name its Hugging Face id instead")
    architecture, config = class_and_config(request.model, request.layers)
    dtype = getattr(torch, request.dtype or "bfloat16")
    settings = {"dtype": dtype} | ({"attn_implementation": request.attention} if request.attention else {})
    batch = request.batch or (1 if request.has_cache else known.batch if known else 8)
    seq = request.cache_sizes()[0] if request.has_cache else request.seq
    with as_usage_error(f"cannot build {request.model}"):
        if architecture.main_input_name == "input_ids":  # if one layer's input cannot fit, spare the model's build
            width = getattr(config.get_text_config(), "hidden_size", 1)
            torch.empty(batch, _length(config, seq), width, dtype=dtype, device=device)
        if request.weights == "pretrained":
            unused = transformers.GenerationConfig()  # without one, it may read config.json again
            model = architecture.from_pretrained(request.model, config=config, generation_config=unused, **settings)
            model.to(device)
        else:
            with device:
                model = architecture._from_config(config, **settings)
    model.train(request.phase == "train")
    if not experts.among(model):
        request.refuse(["experts"], "has none that transformers can switch")
    elif request.experts and request.phase != "decode":
        model.set_experts_implementation(request.experts)
    linears.convert(model, request)

    if request.has_cache:
        with device, as_usage_error(f"cannot fill a static cache for {request.model}"):
            return _with_cache(model, request, batch)
    with device, as_usage_error(f"cannot make inputs for {request.model}"):
        kwargs, takes = _inputs(model, batch, seq, dtype), inspect.signature(model.forward).parameters
        mask = request.mask or ("full" if "input_ids" in kwargs and "attention_mask" in takes else None)
        kwargs = masks.added(kwargs, mask or "none", takes)
    seq = kwargs["input_ids"].shape[1] if "input_ids" in kwargs else seq
    return Workload(model, (), kwargs, train=model.training, batch=batch, seq=seq, mask=mask)


def _with_cache(model: Any, request: Request, batch: int) -> Workload:
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise UsageError(f"{request.model} has no {request.phase} phase: {type(model).__name__} does not continue text")
    seq, new, capacity = request.cache_sizes()
    if request.phase == "decode":
        workload = decoding.workload(model, _tokens(model.config, batch, seq), capacity)
        experts.switch_for_decode(model, request.experts)
        return workload
    text = _tokens(model.config, batch, seq + new, flags="--seq plus --tokens")
    return generation.workload(model, text, tokens=new, capacity=capacity)


def class_and_config(name: str, layers: int | None) -> tuple[Any, Any]:
    """The model's class and its config."""
    if known := builtin.find(name):
        architecture = getattr(transformers, known.architecture)
        config = architecture.config_class(**copy.deepcopy(known.config))
    else:
        config = _fetched(name)
        architecture = _architecture(config)
    if layers:
        for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
            for depth in (depth for depth in _DEPTHS if getattr(part, depth, None)):
                setattr(part, depth, min(layers, getattr(part, depth)))
            if vars(part).get("layer_types"):
                part.layer_types = part.layer_types[:layers]
    return architecture, config


def _fetched(name: str) -> Any:
    if (name.startswith((".", "~")) or os.path.isabs(name)) and not os.path.exists(name):
        raise UsageError(f"there is no folder {name}")
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise UsageError(f"the folder {name} has no config.json")
    try:
        return _saved(name) if os.path.exists(name) else _config_of(name)
    except UsageError:
        raise
    except Exception as error:
        others = "" if os.path.exists(name) else f" The built-in models are {', '.join(builtin.NAMES)}."
        raise UsageError(f"cannot load the model {name}: {one_line(error)}{others}") from error


def _saved(name: str) -> Any:
    """Through a copy, as transformers reads only UTF-8 without a byte order mark."""
    file = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    try:
        settings = json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(settings, dict) or "model_type" not in settings:
        raise UsageError(f"{file} names no model_type")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = _config_of(folder)
    config.name_or_path = name
    return config


def _config_of(name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _architecture(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    heads = "SEQ_TO_SEQ_CAUSAL_LM" if getattr(config, "is_encoder_decoder", False) else "CAUSAL_LM"
    for mapping in (getattr(transformers, f"MODEL_FOR_{heads}_MAPPING"), transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise UsageError(f"transformers has no model class for a {type(config).__name__}")


def _tokens(config: Any, batch: int, seq: int | None, flags: str = "--seq") -> torch.Tensor:
    return torch.randint(config.get_text_config().vocab_size, (batch, _length(config, seq, flags)))


def _length(config: Any, seq: int | None, flags: str = "--seq") -> int:
    text = config.get_text_config()
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 0
    if seq and 0 < limit < seq and not getattr(text, "rope_parameters", None):
        raise UsageError(f"{flags} {seq} is more than the model's {limit} positions")
    # A power of two, as some models keep a few positions for themselves.
    longest = 1 << limit.bit_length() - 1 if 0 < limit < 1024 else 1024
    return seq or longest


def _inputs(model: Any, batch: int, seq: int | None, dtype: torch.dtype) -> dict[str, Any]:
    config, main = model.config, model.main_input_name
    takes = inspect.signature(model.forward).parameters
    generates = model.can_generate()
    has_two_towers = "input_ids" in takes and "pixel_values" in takes and hasattr(model, "text_model")
    kwargs: dict[str, Any] = {}
    if main == "input_ids" or has_two_towers:
        kwargs["input_ids"] = _tokens(config, batch, seq)
    if main == "pixel_values" or has_two_towers:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        kwargs["pixel_values"] = torch.randn(batch, getattr(vision, "num_channels", 3), *sides, dtype=dtype)
    if main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        kwargs[main] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)
    if main == "input_values":
        kwargs[main] = torch.randn(batch, seq or _AUDIO_SAMPLES, dtype=dtype)
    if not kwargs:
        raise UsageError(f"cannot make up the {main} of a {type(model).__name__}; name a function that does")
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
        kwargs["decoder_input_ids"] = _tokens(config, batch, seq)
    if seq and list(kwargs) == ["pixel_values"]:
        raise UsageError(f"--seq does not apply to a {type(model).__name__}, which takes images")

    if "use_cache" in takes:
        kwargs["use_cache"] = False
    if generates and model.training:
        kwargs["labels"] = kwargs["decoder_input_ids" if "decoder_input_ids" in kwargs else "input_ids"].clone()
    elif generates and "logits_to_keep" in takes:
        kwargs["logits_to_keep"] = 1  # as `generate` asks
    return kwargs
