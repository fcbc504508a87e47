"""From a model's name to something that can be called."""

import dataclasses
import os

import torch

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.benchmark.models import diffusion, function, linears
from vendorfuse.benchmark.models.packages import require
from vendorfuse.benchmark.models.workload import Request, Workload

__all__ = ["Request", "Workload", "load", "names_a_function"]


def names_a_function(name: str) -> bool:
    return (":" in name or name.endswith(".py")) and not os.path.isdir(name)


def load(request: Request, device: torch.device) -> Workload:
    linears.check_available(request)
    if request.autocast:
        if request.dtype == "float32":
            raise UsageError("--autocast needs a --dtype of 16 bits")
        autocast = device.type, getattr(torch, request.dtype or "bfloat16")
        with torch.autocast(*autocast):  # a cache is filled in the dtype that the step will write
            workload = load(dataclasses.replace(request, autocast=False, dtype="float32"), device)
        return dataclasses.replace(workload, autocast=autocast)
    torch.manual_seed(0)
    if names_a_function(request.model):
        return function.load(request, device)
    if found := diffusion.find(request.model):
        return diffusion.load(request, found, device)
    require("transformers", request.model)
    from vendorfuse.benchmark.models import hugging_face

    return hugging_face.load(request, device)
