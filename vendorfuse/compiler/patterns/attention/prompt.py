"""Attention of many queries, without its repeated heads and at the least cost that its mask allows.

before:  y = scaled_dot_product_attention(q, repeat(k), repeat(v), mask)
after:   y = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)    if the mask is causal
         y = vendorfuse.flash_attention(q, k, v, mask)                                 if it depends on data
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.view import SDPA, AtenView
from vendorfuse.compiler.patterns.attention import sdpa, written
from vendorfuse.compiler.patterns.attention.axes import Operand
from vendorfuse.compiler.patterns.attention.masks import Masks
from vendorfuse.compiler.patterns.attention.match import NAME, AttentionMatch, Phase, UnsupportedError, has_tokens_outer
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.ops.attention.config import MAX_TOKENS
from vendorfuse.lowering.ops.attention.sdpa import SdpaArgs, SdpaConfig
from vendorfuse.lowering.ops.flash_attention.config import FlashArgs, FlashConfig
from vendorfuse.torch_compat.sizes import Size, hint, is_static


def find(view: AtenView, others: Sequence[Match]) -> Iterator[Match | Miss]:
    masks = Masks(view)
    results = {result for match in others if not isinstance(match, AttentionMatch) for result in match.results}

    def is_end(value: Value) -> bool:
        """Another op may leave it in memory."""
        return value in results or (value.is_narrowing_cast and bool(value.fx_nodes))

    for anchor in (value for value in view.values if value.op in (SDPA, "_softmax")):
        try:
            if anchor.op == SDPA:
                read = sdpa.read(anchor, Phase(lambda tokens, slots: min(hint(tokens), hint(slots)) > 0, is_end))
            else:
                read = written.read(anchor, Phase(functools.partial(_has_many_tokens, anchor), is_end))
            if match := read and _cheapest(read, masks):
                yield match
        except UnsupportedError as error:
            if anchor.op != SDPA or _is_masked_prompt(anchor):
                yield Miss(NAME, str(error), anchor)


def _has_many_tokens(anchor: Value, tokens: Size, slots: Size) -> bool:
    """Or a few that `decode` never takes."""
    is_decoding = not anchor.requires_grad and is_static(tokens) and hint(tokens) <= MAX_TOKENS
    return min(hint(tokens), hint(slots)) > 1 and not is_decoding


def _is_masked_prompt(call: Value) -> bool:
    """Any other call of SDPA can only become a cheaper one, which also serves where `decode` declines."""
    return call.args["attn_mask"] is not None and _has_many_tokens(call, call.shape[-2], call.args["key"].shape[-2])


def _cheapest(match: AttentionMatch, masks: Masks) -> Match | None:
    is_written_out, is_rounded = match.anchor.op != SDPA, sdpa.rounds_its_mask(match)
    match = masks.taken_apart(_with_final_copy(match) if is_written_out else match, is_rounded)
    kind, config = masks.kind(match), match.config
    if not is_written_out and match.anchor.args["is_causal"]:
        if match.args.mask:
            return None
        kind = "causal"
    # Under `is_causal`, torch's kernels scale the scores after they have set the hidden ones to -inf.
    is_plain = kind is not None and config.cap is None and match.args.sinks is None and config.scale > 0
    if is_written_out:
        # Their gradient of a query with few keys is less exact than that of a softmax, and causal rows begin with one.
        is_plain = is_plain and config.dtype != "float32" and not (match.trains and kind == "causal")
    if is_plain:
        return _as_sdpa(match, is_causal=kind == "causal") if is_written_out or _gains(match) else None
    return _as_flash(match, masks, is_rounded) if is_written_out or _is_masked_prompt(match.anchor) else None


def _gains(match: AttentionMatch) -> bool:
    """Whether a call of SDPA has a mask, or repeats that need not be made."""
    axes = match.config.axes
    is_repeated = axes.group > 1 and not same_shape(match.anchor.args["key"].shape[-3:-2], [axes.heads])
    is_summed_wide = match.trains and any(cache.dtype != match.result.dtype for cache in match.args.caches)
    return bool(match.args.mask) or (is_repeated and not is_summed_wide)


def _with_final_copy(match: AttentionMatch) -> AttentionMatch:
    """Models put the tokens before the heads again. The op can write them so."""
    step: Operand | None = match.operands["result"]
    while step and len(step.value.users) == 1 and not step.value.users[0].is_cast:
        step = match.sizes.after(step, step.value.users[0])
        if step and step.value.op == "clone" and step.value.fx_nodes and step.value.requires_grad == match.trains:
            match = dataclasses.replace(match, result=step.value)
            return match.with_operands({"result": step}, tokens_outer=has_tokens_outer(step))
    return match


def _as_sdpa(match: AttentionMatch, is_causal: bool) -> Match:
    layouts = tuple(pair for pair in match.config.axes.layouts if pair[0] != "mask")
    axes = dataclasses.replace(match.config.axes, layouts=layouts)
    config = SdpaConfig(match.config.dtype, axes, match.config.scale, is_causal, match.anchor.op != SDPA)
    return _replaced(match, config, SdpaArgs(*match.args[:3], match.args.mask))


def _as_flash(match: AttentionMatch, masks: Masks, is_rounded: bool) -> Match:
    mask, runs = match.operands.get("mask"), masks.runs(match)
    if mask and mask.value.dtype != torch.bool and not match.args.bias and (mask.has("h") or mask.has("g")):
        match = match.with_operands({"mask": None, "bias": mask})  # it will be needed in every tile
    own, tokens, slots = match.config, hint(match.sizes.of["t"]), hint(match.sizes.of["s"])
    config = FlashConfig(
        own.dtype, own.axes, own.scale, own.cap, own.masking, is_written_out=match.anchor.op != SDPA,
        tokens_outer=own.tokens_outer, rounds_terms=is_rounded, mask_is_runs=runs is not None,
        mask_is_triangular=runs is not None and runs.diagonal is not None and tokens + 2 * hint(runs.diagonal) <= slots,
        replaces_strided_mask=_is_strided(match.anchor.args.get("attn_mask")),
    )  # fmt: skip
    return _replaced(match, config, FlashArgs(*match.args[:3], match.args.mask, match.args.bias, match.args.sinks))


def _is_strided(mask: Value | None) -> bool:
    return mask is not None and bool(mask.shape) and min(hint(mask.shape[-1]), hint(mask.tensor.stride(-1))) > 1


def _replaced(match: AttentionMatch, config: OpConfig, args: Any) -> Match:
    return Match(
        (NAME,), config, args, match.anchor, match.result, restated=match.restated, loses_to_user_fusion=False,
        rounds_like_eager=match.rounds_like_eager, assumed_sizes=tuple(match.sizes.assumed.values()),
    )  # fmt: skip
