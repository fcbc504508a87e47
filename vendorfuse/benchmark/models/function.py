"""A model from the user's own function: `file.py:function` or `module:function`."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from vendorfuse.benchmark.errors import UsageError, as_usage_error
from vendorfuse.benchmark.models import linears
from vendorfuse.benchmark.models.workload import Request, Workload
from vendorfuse.torch_compat.dynamo import uncompiled
from vendorfuse.torch_compat.tensors import tree_map_only


def load(request: Request, device: torch.device) -> Workload:
    """On a device other than the CPU, a module and its inputs are moved there."""
    request.refuse(["weights", "mask", "attention", "experts"], "makes its own")
    if request.phase == "generate":
        raise UsageError(f"--phase generate needs a transformers model's name or folder, not {request.model}")
    function = _find(request.model)
    with as_usage_error(f"{request.model} failed"):
        made = function(**_settings(function, request))
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and callable(made[0])):
        raise UsageError(f"{request.model} must return (model, args), not {type(made).__name__}")
    model, given = uncompiled(made[0]), made[1]
    if not isinstance(given, (tuple, list, Mapping)):
        raise UsageError(f"the args from {request.model} must be a tuple or a dict, not {type(given).__name__}")

    train = request.phase == "train"
    dtype = getattr(torch, request.dtype) if request.dtype else None
    place = None if device.type == "cpu" else device

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().to(device=place, dtype=dtype if tensor.is_floating_point() else None)
        return moved.requires_grad_(tensor.requires_grad)

    with as_usage_error(f"{request.model} cannot be moved to {device}"):
        if isinstance(model, torch.nn.Module):
            model.to(device=place, dtype=dtype).train(train)
        args, kwargs = ((), dict(given)) if isinstance(given, Mapping) else (tuple(given), {})
        args, kwargs = tree_map_only(torch.Tensor, converted, (args, kwargs))
    if isinstance(model, torch.nn.Module):
        linears.convert(model, request)
    else:
        request.refuse(["quantize", "lora_rank"], "returns no nn.Module")
    return Workload(model, args, kwargs, train=train, batch=request.batch, seq=request.seq, capacity=request.capacity)


def _settings(function: Callable[..., Any], request: Request) -> dict[str, Any]:
    """Only the function knows what a batch, a token or a layer is, so it must take those that are given."""
    settings = {name: value for name in ("batch", "seq", "layers", "capacity") if (value := getattr(request, name))}
    parameters = inspect.signature(function).parameters
    if request.phase == "decode" or "phase" in parameters:
        settings["phase"] = request.phase
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        missing = [name for name in settings if name not in parameters]
        if missing:
            raise UsageError(f"--{missing[0]} needs {request.model} to take an argument `{missing[0]}`")
    return settings


def _find(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise UsageError(f"{name} names no function: write file.py:function or module:function")
    function = getattr(_import(place), attribute, None)
    if not callable(function):
        raise UsageError(f"{place} has no function {attribute}")
    return function


def _import(place: str) -> ModuleType:
    """With the search path that `python file.py` or `python -m module` would have."""
    with as_usage_error(f"cannot import {place}"):
        if not place.endswith(".py"):
            sys.path.insert(0, os.getcwd())
            return importlib.import_module(place)
        path = Path(place).expanduser().resolve()
        if not path.is_file():
            raise UsageError(f"there is no file {place}")
        sys.path.insert(0, str(path.parent))
        # Dynamo imports a function's module by name, and the file's own may be taken.
        spec = importlib.util.spec_from_file_location(f"vendorfuse_model_{len(sys.modules)}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
