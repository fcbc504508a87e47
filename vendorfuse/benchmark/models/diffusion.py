"""One denoising step of a diffusers transformer, from a built-in name, a Hub id or a folder."""

import contextlib
import inspect
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vendorfuse.benchmark.errors import UsageError, as_usage_error
from vendorfuse.benchmark.models import builtin, linears
from vendorfuse.benchmark.models.packages import imported, require
from vendorfuse.benchmark.models.workload import Request, Workload
from vendorfuse.names import spelled_as
from vendorfuse.torch_compat.tensors import real_tensors

IMAGE_TOKENS = 4096  # 1024 by 1024 pixels
TEXT_TOKENS = 512  # as FLUX's pipeline pads a prompt
SD3_TEXT_TOKENS = 77 + 256  # CLIP's and T5's
_DEPTHS = ("num_layers", "num_single_layers", "num_mmdit_layers", "num_single_dit_layers")
_TEXT_WIDTHS = ("joint_attention_dim", "caption_channels", "cross_attention_dim")


class Found(NamedTuple):
    config: dict[str, Any]
    subfolder: str | None = None  # None for a built-in model


def find(name: str) -> Found | None:
    """A model's own config, or that of a pipeline's transformer. Any other name, and its errors, is transformers'."""
    if config := builtin.DIFFUSION.get(spelled_as(builtin.DIFFUSION, name)):
        return Found(config)
    if builtin.find(name):
        return None
    with contextlib.suppress(Exception):
        for subfolder in ("", "transformer"):
            if file := _config_file(name, subfolder):
                config = json.loads(file.read_bytes())
                return Found(config, subfolder) if "_class_name" in config and "model_type" not in config else None
    return None


def _config_file(name: str, subfolder: str) -> Path | None:
    if os.path.exists(name):
        file = Path(name, subfolder, "config.json") if os.path.isdir(name) else Path(name)
        return file if file.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", subfolder=subfolder))
    except errors.EntryNotFoundError:
        return None


def load(request: Request, found: Found, device: torch.device) -> Workload:
    request.refuse(["mask", "attention", "experts"], "is a diffusion model")
    if request.has_cache:
        raise UsageError(f"{request.model} is a diffusion model, which has no decode or generate phase")
    if request.weights == "pretrained" and found.subfolder is None:
        raise UsageError(f"the built-in {request.model} has only random weights; name its Hugging Face id instead")
    require("diffusers", request.model)
    dtype = getattr(torch, request.dtype or "bfloat16")
    with as_usage_error(f"cannot build {request.model}"):
        model = _build(request, found, dtype, device).train(request.phase == "train")
    batch, seq = request.batch or 1, request.seq or IMAGE_TOKENS
    with device, as_usage_error(f"cannot make inputs for {request.model}"):
        kwargs = _inputs(model, batch, seq, dtype)
    linears.convert(model, request)
    return Workload(model, (), kwargs, train=model.training, batch=batch, seq=seq)


def _build(request: Request, found: Found, dtype: torch.dtype, device: torch.device) -> Any:
    name = found.config["_class_name"]
    with real_tensors():  # diffusers imports a class's module only now
        architecture = getattr(imported("diffusers"), name, None)
    if architecture is None or "Transformer" not in name:
        raise UsageError(f"{request.model} is a {name}, which is not one of diffusers' transformers")
    if request.weights == "pretrained":
        model = architecture.from_pretrained(request.model, subfolder=found.subfolder, torch_dtype=dtype)
        for stack in model.children():  # after loading, as a last block may have other weights than the rest
            if request.layers and isinstance(stack, torch.nn.ModuleList):
                del stack[request.layers :]
        return model.to(device)
    depths = {key: min(found.config[key], request.layers) for key in _DEPTHS if request.layers and key in found.config}
    with device, _default_dtype(dtype):
        return architecture.from_config(found.config | depths)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """In fp32 first, FLUX would take 48 GB."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _inputs(model: Any, batch: int, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
    """For the squarest image of so many tokens."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text_width = next(filter(None, map(config.get, _TEXT_WIDTHS)), None)
    if not (text_width and isinstance(config.get("patch_size"), int) and "2D" in type(model).__name__):
        raise UsageError(f"cannot make up the inputs of a {type(model).__name__}; name a function that does")
    height = next(side for side in range(math.isqrt(tokens), 0, -1) if tokens % side == 0)
    width = tokens // height
    text_tokens = SD3_TEXT_TOKENS if type(model).__name__.startswith("SD3") else TEXT_TOKENS
    kwargs: dict[str, Any] = {"encoder_hidden_states": torch.randn(batch, text_tokens, text_width, dtype=dtype)}
    if "img_ids" in takes:  # the pipeline cuts the image into patches, and numbers their rows and columns
        axes = len(config.axes_dims_rope)
        places = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        kwargs["hidden_states"] = torch.randn(batch, tokens, config.in_channels, dtype=dtype)
        kwargs["img_ids"] = torch.nn.functional.pad(places, (1, axes - 3)).to(dtype)
        kwargs["txt_ids"] = torch.zeros(text_tokens, axes, dtype=dtype)
        kwargs["timestep"] = torch.full([batch], 0.5, dtype=dtype)
    else:
        sides = height * config.patch_size, width * config.patch_size
        kwargs["hidden_states"] = torch.randn(batch, config.in_channels, *sides, dtype=dtype)
        kwargs["timestep"] = torch.full([batch], 500.0)
    if "pooled_projections" in takes:
        kwargs["pooled_projections"] = torch.randn(batch, config.pooled_projection_dim, dtype=dtype)
    if config.get("guidance_embeds"):  # the model multiplies it by 1000, which bf16 does exactly for this value
        kwargs["guidance"] = torch.full([batch], 4.0)
    return kwargs | {"return_dict": False}
