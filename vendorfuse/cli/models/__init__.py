"""From a model's name on the command line to something that can be called."""

import argparse
import dataclasses
import importlib.util
import os

import torch

from vendorfuse.cli import arguments
from vendorfuse.cli.errors import UsageError
from vendorfuse.cli.models import function
from vendorfuse.cli.models.builtin import BUILT_IN
from vendorfuse.cli.models.workload import PHASES, Request, Workload

__all__ = ["Request", "Workload", "add_arguments", "load", "names_a_function", "positive", "requested"]

positive = arguments.count_up_to(2**31 - 1)
MOST_LAYERS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = f"file.py:function, module:function, a Hugging Face id or folder, or one of {', '.join(BUILT_IN)}"
    parser.add_argument("model", metavar="MODEL", type=os.path.expanduser, help=kinds)
    group = parser.add_argument_group("the model and its inputs")
    group.add_argument("--batch", type=positive, help="sequences or images (default: 8; 1 in decode)")
    group.add_argument("--seq", type=positive, help="tokens in each (default: 1024; in decode, 128 in the cache)")
    group.add_argument(
        "--dtype", type=arguments.dtype, choices=arguments.DTYPES, help="default: bfloat16, or what a function returns"
    )
    group.add_argument("--autocast", action="store_true", help="keep the weights in float32, and autocast to --dtype")
    group.add_argument("--layers", type=arguments.count_up_to(MOST_LAYERS), help="cut the model to this depth")
    phases = group.add_mutually_exclusive_group()
    phases.add_argument(
        "--phase", **arguments.one_of(PHASES), help="default: prefill, a forward pass with no gradients"
    )
    phases.add_argument("--train", dest="phase", action="store_const", const="train", help="--phase train")
    group.add_argument("--dynamic", action="store_true", help="compile for any sizes")
    group.add_argument(
        "--weights", **arguments.one_of(["random", "pretrained"]), help="only `pretrained` downloads any"
    )


def requested(args: argparse.Namespace) -> Request:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Request)}
    return Request(**{name: value for name, value in given.items() if value is not None})


def names_a_function(name: str) -> bool:
    return (":" in name or name.endswith(".py")) and not os.path.isdir(name)


def load(request: Request, device: torch.device) -> Workload:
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
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(
            f"{request.model} needs transformers, which is not installed; install the `transformers` extra"
        )
    from vendorfuse.cli.models import hugging_face

    return hugging_face.load(request, device)
