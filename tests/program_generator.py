"""Chain blocks into a random program. To add a pattern, write a block and list it in BLOCKS."""

import math
from collections import Counter

import torch

from compare import DEVICE
from linear_blocks import gated_mlp, linear_add, mlp, nearly_a_layer, norm_linears
from program_blocks import (
    ACTIVATIONS,
    EXTENSIONS,
    WIDTHS,
    add_norm,
    gated_norm,
    grouped_norm,
    layer_norm,
    nearly_a_norm,
    nearly_quick_gelu,
    norm_of_a_sum_written_twice,
    norm_quant,
    norm_rope,
    quick_gelu,
    rms_norm,
    vector_norm,
    viewed,
)
from programs import Program

# Each of these may be found no more often than it was written.
COUNTED = [("rms_norm", "layer_norm"), ("quick_gelu",), *((name,) for name in (*ACTIVATIONS[:-1], "linear+gate"))]


def other_work(p, x):
    n = x.shape[-1]
    if p.one_in(3):
        return p.let(f"F.linear({x}, {p.input(n, n, dtype=x.dtype, plain=True, trained=False)}) / {math.sqrt(n)}")
    return p.let(f"{x}.sin()", f"{x}.mT.contiguous().mT", f"{x}[-1:]", f"{x}[..., :{max(n // 2, 16)}]")


BLOCKS = [
    rms_norm, rms_norm, layer_norm, grouped_norm, nearly_a_norm, nearly_a_norm, add_norm, add_norm, add_norm,
    norm_of_a_sum_written_twice, gated_norm, norm_rope, norm_quant, quick_gelu, nearly_quick_gelu, vector_norm,
    vector_norm, mlp, mlp, gated_mlp, gated_mlp, linear_add, norm_linears, norm_linears, nearly_a_layer,
]  # fmt: skip


def generate(random, autocast=False):
    p = Program(random, autocast)
    with torch.autocast(DEVICE, p.autocast or None, enabled=autocast):
        _write_blocks(p)
    return p


def _write_blocks(p):
    x = p.input(*p.pick((6,), (2, 3), (3, 1), (1, 5), (2, 3, 2), (32,), (3, 11)), p.pick(*WIDTHS), dtype=p.dtype)
    count, are_apart, goes_on = p.pick(1, 1, 1, 2, 2, 3), p.one_in(2), p.one_in(4)
    for index in range(count):
        p.is_last_block = index == count - 1 and not goes_on
        x = p.let(f"{x}.flip(0)") if index and are_apart else x
        x = p.pick(viewed, other_work)(p, x) if p.one_in(4) else x
        x = p.pick(*BLOCKS)(p, x)
    p.output(p.pick(viewed, other_work)(p, x) if goes_on else x)
    p.least -= Counter(pattern for pattern, inside in p.insides if inside & p.disturbed)  # by a later block
    for pattern in EXTENSIONS if count > 1 and not are_apart else ():
        del p.least[pattern]
    if p.changes_grad_mode:
        p.least.clear()
