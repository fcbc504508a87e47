"""Attention of many queries alone: `python -m bench.micro.flash_attention [--json FILE]`.

Each contender has its mask ready: ours as a summary, SDPA as a dense tensor of floats, and FlexAttention as a block
mask. SDPA is given repeated keys and values, as transformers gives them. `is_causal` is right only for the first mask.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench import timing
from vendorfuse.lowering.op import call
from vendorfuse.lowering.ops.attention.config import Axes
from vendorfuse.lowering.ops.flash_attention import summary
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig
from vendorfuse.lowering.runtime.self_check import unguarded

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
WINDOW, DOCUMENT = 512, 400


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    width: int


SHAPES = [Shape(8, 32, 8, 1024, 64), Shape(2, 28, 4, 3000, 128), Shape(4, 32, 32, 2048, 96), Shape(8, 8, 4, 1024, 256)]


def masks(shape: Shape) -> dict[str, Tensor]:
    at = torch.arange(shape.tokens, device="cuda")
    causal = (at <= at[:, None]).expand(shape.batch, 1, -1, -1)
    lengths = torch.linspace(shape.tokens, shape.tokens / 3, shape.batch, device="cuda")
    document = (torch.rand(shape.batch, shape.tokens, device="cuda") < 1 / DOCUMENT).cumsum(1)
    return {
        "causal": causal,
        "padded": causal & (at < lengths[:, None])[:, None, None],
        "packed": causal & (document[:, :, None] == document[:, None, :])[:, None],
        "window": causal & (at[:, None] - at < WINDOW),
        "all true": torch.ones_like(causal),
    }


def contenders(shape: Shape, mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Attend]:
    axes = Axes(shape.kv_heads, shape.heads // shape.kv_heads, shape.tokens, shape.width, shape.width, layouts=())
    config = FlashConfig("bfloat16", axes, shape.width**-0.5, tokens_outer=True, mask_is_runs=True)
    ready = summary.summarised(FlashArgs(q, k, v, mask), config)
    first, last = (
        ready.runs[:, 0, 0].expand(shape.batch, -1).contiguous(),
        ready.runs[:, 0, 1].expand(shape.batch, -1).contiguous(),
    )
    blocks = create_block_mask(
        lambda b, h, i, j: (j >= first[b, i]) & (j < last[b, i]), shape.batch, None, *mask.shape[2:]
    )
    dense = F.pad(torch.where(mask, 0.0, -torch.inf).to(q.dtype), (0, -shape.tokens % 16))[..., : shape.tokens]
    return {
        "ours": lambda q, k, v: call(ready._replace(q=q, keys=k, values=v), config, unguarded(""))[0],
        "Flex": functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks, enable_gqa=True),
        "SDPA": functools.partial(F.scaled_dot_product_attention, attn_mask=dense),
    }


def with_backward(attend: Attend, *inputs: Tensor) -> Any:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = attend(*leaves)
    return torch.autograd.grad(result, leaves, result)


def cases(shape: Shape) -> dict[tuple[str, str], dict[str, Callable[[], Any]]]:
    """By the mask and the pass, each contender's call. All have run once, and agree."""
    torch.manual_seed(0)
    sizes = [(shape.batch, shape.tokens, heads, shape.width) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    q, k, v = (torch.randn(size, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for size in sizes)
    repeated = q, *(tensor.repeat_interleave(shape.heads // shape.kv_heads, 1) for tensor in (k, v))
    found = {}
    for name, mask in masks(shape).items():
        ways = contenders(shape, mask, q, k, v)
        if name == "causal":
            ways["is_causal"] = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        inputs = {way: repeated if way == "SDPA" else (q, k, v) for way in ways}
        found[name, "forward"] = {way: functools.partial(ways[way], *inputs[way]) for way in ways}
        found[name, "both"] = {way: functools.partial(with_backward, ways[way], *inputs[way]) for way in ways}
        for way in ways:
            torch.testing.assert_close(
                found[name, "forward"][way](), found[name, "forward"]["SDPA"](), atol=0.03, rtol=0.03
            )
            found[name, "both"][way]()
    return found


def measure(shape: Shape, ready: dict[tuple[str, str], dict[str, Callable[[], Any]]]) -> list[dict[str, Any]]:
    times = {case: timing.time_us(calls, [()]) for case, calls in ready.items()}
    return [
        {"batch, heads, kv heads, tokens, width": ", ".join(map(str, shape)), "mask": mask}
        | {f"{way}, us": f"{times[mask, 'forward'][way]:.0f} / {us:.0f}" for way, us in times[mask, "both"].items()}
        for mask, phase in times
        if phase == "both"
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.micro.flash_attention", description=__doc__)
    parser.add_argument("--json", type=Path, help="also save the table there")
    path = parser.parse_args().json
    if not torch.cuda.is_available():
        sys.exit("bench.micro.flash_attention needs a GPU, and torch sees none")
    rows = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in SHAPES:
            torch.compiler.reset()
            rows += measure(shape, cases(shape))
    conditions = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16. Forward / with the backward."
    print(conditions, tabulate(rows, "keys", tablefmt="github"), sep="\n\n")
    if path:
        path.write_text(
            json.dumps({"title": "Many queries: the kernels alone", "conditions": conditions, "rows": rows}, indent=1)
        )


if __name__ == "__main__":
    main()
