"""The arguments that commands share. Their types take values as people type them."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vendorfuse.benchmark import contenders
from vendorfuse.benchmark.errors import UsageError
from vendorfuse.benchmark.models import builtin
from vendorfuse.benchmark.models.workload import (
    ATTENTIONS,
    EXPERTS,
    MASKS,
    NEW_TOKENS,
    PHASES,
    QUANTIZATIONS,
    SPARE_POSITIONS,
    Request,
)
from vendorfuse.benchmark.trial import Method
from vendorfuse.names import spelled_as

MAX_LAYERS = 10_000
MAX_RANK = 4096
MAX_ROUNDS = 1000
MAX_SECONDS = 3600
DTYPES = ("bfloat16", "float16", "float32")
_OTHER_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}


def count_up_to(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
        if int(text) > limit:
            raise argparse.ArgumentTypeError(f"{text} is more than the limit of {limit}")
        return int(text)

    return count


positive = count_up_to(2**31 - 1)


def one_of(names: Collection[str]) -> dict[str, Any]:
    """The keywords of `add_argument` for a choice."""
    return {"type": functools.partial(spelled_as, names), "choices": names}


def dtype(text: str) -> str:
    name = spelled_as([*DTYPES, *_OTHER_NAMES], text.strip().removeprefix("torch."))
    return _OTHER_NAMES.get(name, name)


def quantization(text: str) -> str:
    name = spelled_as([*QUANTIZATIONS, "float8"], text)
    return "fp8" if name == "float8" else name


def path(text: str) -> Path:
    """A shell leaves the `~` of `--out=~/dump`, and any in quotes."""
    return Path(os.path.expanduser(text))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = f"file.py:function, module:function, a Hugging Face id or folder, or one of {', '.join(builtin.NAMES)}"
    parser.add_argument("model", metavar="MODEL", type=os.path.expanduser, help=kinds)
    group = parser.add_argument_group("the model and its inputs")
    group.add_argument("--batch", type=positive, help="sequences or images (default: 8; 1 to decode or denoise)")
    group.add_argument("--seq", type=positive, help="tokens in each (default: 1024; 128 to decode; 4096 to denoise)")
    group.add_argument("--capacity", type=positive, help=f"the cache's slots (default: --seq + {SPARE_POSITIONS})")
    group.add_argument("--tokens", type=positive, help=f"new tokens in generate (default: {NEW_TOKENS})")
    group.add_argument("--mask", **one_of(MASKS), help="in prefill and train (default: full, as a tokenizer gives it)")
    group.add_argument("--attention", **one_of(ATTENTIONS), help="transformers' implementation; eager is written out")
    group.add_argument("--experts", **one_of(EXPERTS), help="transformers' implementation (default: as in generate)")
    group.add_argument(
        "--quantize", type=quantization, choices=QUANTIZATIONS,
        help="the weights of every nn.Linear: int8, fp8 and int4 through torchao, the others in plain PyTorch",
    )  # fmt: skip
    group.add_argument("--lora-rank", type=count_up_to(MAX_RANK), help="freeze the model, and add peft's adapters")
    group.add_argument("--dtype", type=dtype, choices=DTYPES, help="default: bfloat16, or what a function returns")
    group.add_argument("--autocast", action="store_true", help="keep the weights in float32, and autocast to --dtype")
    group.add_argument("--layers", type=count_up_to(MAX_LAYERS), help="cut the model to this depth")
    phases = group.add_mutually_exclusive_group()
    phases.add_argument("--phase", **one_of(PHASES), help="default: prefill, a forward pass with no gradients")
    phases.add_argument("--train", dest="phase", action="store_const", const="train", help="--phase train")
    group.add_argument("--dynamic", action="store_true", help="compile for any sizes")
    group.add_argument("--weights", **one_of(["random", "pretrained"]), help="only `pretrained` downloads any")


def request(args: argparse.Namespace) -> Request:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Request)}
    return Request(**{name: value for name, value in given.items() if value is not None})


def add_method_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the measurement")
    group.add_argument("--mode", **one_of(contenders.MODES), default=Method.mode, help="for every compiler")
    group.add_argument("--also", **one_of(contenders.EXTRAS), action="append", default=[], help="may be repeated")
    group.add_argument(
        "--seconds", type=float, default=Method.seconds, help="for each contender in a round (default: %(default)s)"
    )
    group.add_argument("--rounds", type=count_up_to(MAX_ROUNDS), default=Method.rounds, help="default: %(default)s")
    group.add_argument("--profile", action="store_true", help="give the time by kind of kernel too")


def method(args: argparse.Namespace) -> Method:
    if not 0 < args.seconds <= MAX_SECONDS:
        raise UsageError(f"--seconds must be more than 0 and at most {MAX_SECONDS}, not {args.seconds}")
    also = tuple(dict.fromkeys(args.also))
    contenders.check_installed(also)
    return Method(mode=args.mode, also=also, seconds=args.seconds, rounds=args.rounds, profile=args.profile)
