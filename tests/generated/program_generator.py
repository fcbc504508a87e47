"""Chain blocks into a random program. To add a pattern, write a block and list it in BLOCKS.

A program of one of the KINDS is built around one way of going wrong, which the others seldom or never reach.
"""

import math
from collections import Counter

import torch

from tests.generated import (
    adapter_blocks,
    attention_blocks,
    expert_blocks,
    kind_blocks,
    modulation_blocks,
    quantized_blocks,
    rope_blocks,
)
from tests.generated.linear_blocks import gated_mlp, linear_add, mlp, nearly_a_layer, norm_linears
from tests.generated.program_blocks import (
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
from tests.generated.programs import Program
from tests.support.compare import BF16, DEVICE, F16, F32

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


def generate(random, autocast=False, kind=None, draw=0):
    p = Program(random, autocast, draw)
    if kind == "readers":
        p.dtype, p.autocast = F32, p.pick(BF16, F16, F16)
    with torch.autocast(DEVICE, p.autocast or None, enabled=bool(p.autocast)):
        (KINDS[kind] if kind else _write_blocks)(p)
    if p.changes_grad_mode:
        p.least.clear()
    if kind == "readers" and p.autocast == F16 and p.one_in(2):
        kind_blocks.scale_the_loss(p)
    return p


def _with_an_updated_output(p):
    p.training = True
    _write_blocks(p, [*BLOCKS, *[add_norm, kind_blocks.norm_that_returns_its_sum] * 8], counts=(1, 1, 1, 2))
    kind_blocks.update_an_output(p)


def _with_many_readers(p):
    p.training = p.is_last_block = True
    x = p.input(*_shape(p), dtype=F32)
    p.trained = [0]
    # Autocast casts a leaf once for all its readers, and eager too then sums in 16 bits.
    p.pick(kind_blocks.norm_and_readers, kind_blocks.gated_readers)(p, p.let(f"{x} * 1"))
    kind_blocks.combine_the_outputs(p)


def _at_an_extreme_scale(p):
    p.is_last_block = True
    p.output(p.pick(*kind_blocks.SCALED)(p, _shape(p)))
    p.least.clear()  # to leave it to Inductor is right too


def _in_mixed_grad_modes(p):
    p.training = True
    p.view = p.pick("{0}[None][0]", "{0}[...]", "{0}.view({0}.shape)", "{0}.expand({0}.shape)", "{0}.clone()")
    _write_blocks(p, [*BLOCKS, *[kind_blocks.rope_of_viewed_tables] * 24], counts=(1, 1, 1, 2))
    p.least.clear()  # a trained table is not taken


def _with_modulation(p):
    _write_blocks(p, [*BLOCKS, *[modulation_blocks.modulated_norm] * 80])


def _on_a_transposed_stream(p):
    p.output(modulation_blocks.transposed_stream(p, _shape(p)))


KINDS = {
    "updates": _with_an_updated_output,
    "readers": _with_many_readers,
    "scales": _at_an_extreme_scale,
    "grad_modes": _in_mixed_grad_modes,
    "modulation": _with_modulation,
    "transposed": _on_a_transposed_stream,
    "attention": attention_blocks.attention,
    "experts": expert_blocks.mixture,
    "quantized": quantized_blocks.decode_layer,
    "adapters": adapter_blocks.adapted_layer,
    "streams": rope_blocks.heads_of_streams,
}


def _shape(p):
    return *p.pick((6,), (2, 3), (3, 1), (1, 5), (2, 3, 2), (32,), (3, 11)), p.pick(*WIDTHS)


def _write_blocks(p, blocks=BLOCKS, counts=(1, 1, 1, 2, 2, 3)):
    x = p.input(*_shape(p), dtype=p.dtype)
    count, are_apart, goes_on = p.pick(*counts), p.one_in(2), p.one_in(4)
    for index in range(count):
        p.is_last_block = index == count - 1 and not goes_on
        x = p.let(f"{x}.flip(0)") if index and are_apart else x
        x = p.pick(viewed, other_work)(p, x) if p.one_in(4) else x
        x = p.pick(*blocks)(p, x)
    p.output(p.pick(viewed, other_work)(p, x) if goes_on else x)
    p.least -= Counter(pattern for pattern, inside in p.insides if inside & p.disturbed)  # by a later block
    for pattern in EXTENSIONS if count > 1 and not are_apart else ():
        del p.least[pattern]
