"""Decode attention's kernels alone: `python -m bench.micro.attention [--json FILE]`.

Ours rotates one new token, writes it to the cache and goes by the mask. "Bare" leaves out the rotation and the write.
SDPA is given only the live keys. Its time is that of its fastest backend, with a group's heads as heads or as queries.
"""

import argparse
import contextlib
import functools
import itertools
import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import ceiling, timing
from vendorfuse.lowering.op import call
from vendorfuse.lowering.ops.attention import layouts, live_keys
from vendorfuse.lowering.ops.attention.config import AttentionArgs, AttentionConfig, Axes, HeadConfig
from vendorfuse.lowering.runtime.self_check import unguarded

BACKENDS = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
MAX_LAYERS = 32


class Shape(NamedTuple):
    batch: int
    heads: int
    cache_heads: int
    width: int
    live: int
    capacity: int

    @property
    def live_bytes(self) -> int:
        return 4 * self.batch * self.cache_heads * self.live * self.width


SHAPES = [
    *(Shape(1, 32, 8, 128, live, max(live + 128, 256)) for live in (128, 512, 2048, 8192, 32768)),
    *(Shape(1, 32, 8, 64, 1024, capacity) for capacity in (2048, 32768)),
    *(Shape(32, 32, 8, 64, 1024, capacity) for capacity in (2048, 32768)),
    Shape(8, 28, 4, 128, 4096, 8192),
    Shape(16, 32, 32, 96, 512, 1024),
    Shape(64, 32, 8, 128, 128, 256),
    Shape(64, 32, 8, 128, 1024, 2048),
    Shape(4, 8, 4, 256, 4096, 4096),
]


def config_for(shape: Shape) -> AttentionConfig:
    axes = Axes(shape.cache_heads, shape.heads // shape.cache_heads, 1, shape.width, shape.width, layouts=())
    result = layouts.without_units(layouts.STANDARD["result"], axes, has_batch=shape.batch > 1)
    head = HeadConfig(half=shape.width // 2)
    axes = replace(axes, layouts=(("result", result),))
    return AttentionConfig("bfloat16", axes, shape.width**-0.5, empty_is_zero=True, q=head, k=head)


def layers(shape: Shape) -> list[AttentionArgs]:
    """Enough that their caches overflow the L2 cache, unless they are tiny. Slots that are not live are not filled."""
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="cuda")

    def random(heads: int, tokens: int, live: int = 1) -> Tensor:
        tensor = empty(shape.batch, heads, tokens, shape.width)
        tensor[:, :, :live].normal_()
        return tensor

    mask = (torch.arange(shape.capacity, device="cuda") < shape.live).repeat(shape.batch, 1, 1, 1)
    first, last = live_keys.bounds(mask, None, config_for(shape).masking, dtype="bfloat16")
    shared = AttentionArgs(
        random(shape.heads, 1), k=random(shape.cache_heads, 1), v=random(shape.cache_heads, 1),
        position=torch.tensor([[shape.live - 1]], device="cuda"), mask=mask, first=first, last=last,
        cos=empty(1, 1, shape.width).fill_(0.6), sin=empty(1, 1, shape.width).fill_(0.8),
    )  # fmt: skip
    cache = functools.partial(random, shape.cache_heads, shape.capacity, shape.live)
    count = min(timing.input_set_count(shape.live_bytes), MAX_LAYERS)
    return [shared._replace(key_cache=cache(), value_cache=cache()) for _ in range(count)]


def bare(config: AttentionConfig, args: AttentionArgs) -> Tensor:
    given = AttentionArgs(args.q, *args.caches, mask=args.mask, first=args.first, last=args.last)
    return call(given, replace(config, q=HeadConfig(), k=HeadConfig()), unguarded(""))[0]


def sdpa(shape: Shape, backend: SDPBackend, as_queries: bool, args: AttentionArgs) -> Tensor:
    q = args.q.view(shape.batch, shape.cache_heads, -1, shape.width) if as_queries else args.q
    with sdpa_kernel(backend):
        keys, values = (cache[:, :, : shape.live] for cache in args.caches)
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=not as_queries).view_as(args.q)


def measure(shape: Shape, bytes_per_us: float) -> dict[str, Any]:
    sets, config = layers(shape), config_for(shape)
    calls: dict[str, Callable[..., Any]] = {"ours": lambda args: call(args, config, unguarded(""))[0]}
    calls["bare"] = functools.partial(bare, config)
    unrotated = bare(config, sets[0])
    for backend, as_queries in itertools.product(BACKENDS, (False, True)):
        peer = functools.partial(sdpa, shape, backend, as_queries)
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(record=True):  # it lacks this case
            torch.testing.assert_close(unrotated, peer(sets[0]), atol=0.01, rtol=0.02)
            calls[backend.name.partition("_")[0].lower() + " (as queries)" * as_queries] = peer
    times = timing.time_us(calls, [(args,) for args in sets])
    ours, without_write = times.pop("ours"), times.pop("bare")
    best = min(times, key=times.__getitem__)
    return shape._asdict() | {
        "live MB": round(shape.live_bytes / 1e6, 1),
        "ours, us": round(ours, 2),
        "% of ceiling": round(100 * shape.live_bytes / ours / bytes_per_us),
        "bare, us": round(without_write, 2),
        "SDPA, us": round(times[best], 2),
        "its backend": best,
    }


def ceiling_bytes_per_us() -> float:
    x = torch.randn(2**28, dtype=torch.bfloat16, device="cuda")
    moves = {str(s): functools.partial(ceiling.move, [x], [x.dtype], *s) for s in ceiling.SETTINGS}
    return 2 * x.nbytes / min(timing.time_us(moves, [()]).values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.micro.attention", description=__doc__)
    parser.add_argument("--json", type=Path, help="also save the table there")
    path = parser.parse_args().json
    if not torch.cuda.is_available():
        sys.exit("bench.micro.attention needs a GPU, and torch sees none")
    with torch.cuda.stream(torch.cuda.Stream()):
        bandwidth = ceiling_bytes_per_us()
        rows = [measure(shape, bandwidth) for shape in SHAPES]
    card = torch.cuda.get_device_name()
    conditions = f"{card}, torch {torch.__version__}, bfloat16. The ceiling is {bandwidth / 1e6:.2f} TB/s."
    print(conditions, tabulate(rows, "keys", tablefmt="github"), sep="\n\n")
    if path:
        path.write_text(
            json.dumps({"title": "Decode: the kernels alone", "conditions": conditions, "rows": rows}, indent=1)
        )


if __name__ == "__main__":
    main()
