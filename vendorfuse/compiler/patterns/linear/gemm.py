"""Layers of many rows, or in training, as matches of the GEMM kernels."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from vendorfuse.compiler.ir.value import Value, count, same_shape
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.compiler.patterns.linear.epilogue import LinearWithEpilogue
from vendorfuse.compiler.patterns.linear.matmul import Matmul, Matmuls
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.linear.accumulate import AccumulateConfig
from vendorfuse.lowering.ops.linear.config import LinearArgs, LinearConfig
from vendorfuse.torch_compat.inductor import allows_tf32
from vendorfuse.torch_compat.sizes import hint, is_static, statically_known_true


def matches(layers: Sequence[LinearWithEpilogue], matmuls: Matmuls) -> Iterator[Match]:
    adds = {layer.first.anchor: layer for layer in layers if layer.residual}
    users = {matmul.source: matmul for matmul in matmuls.by_result.values() if not matmul.quantized}
    for layer in layers:
        if not same_shape(_input(layer).shape[-1:], layer.first.x.shape[-1:]):
            continue
        match = _match(layer)
        yield match
        if layer.residual and not layer.first.bias and not layer.result.requires_grad and _dies(layer.residual, layer):
            yield dataclasses.replace(match, config=AccumulateConfig(**vars(match.config)))
        if concatenated := _concatenated(layer, match):
            yield concatenated
        down = users.get(layer.result)
        if layer.activation and layer.result.requires_grad and down and _follows(down, layer):
            for last in filter(None, (LinearWithEpilogue(down, down.result), adds.get(down.anchor))):
                yield _match(layer, last)


def _concatenated(layer: LinearWithEpilogue, match: Match) -> Match | None:
    """With a `cat` that puts another tensor's columns before the activation's, as FLUX's single-stream blocks do."""
    if not layer.activation or len(layer.result.users) != 1 or (cat := layer.result.users[0]).op != "cat":
        return None
    before, *others = cat.operands
    is_last = others == [layer.result] and before is not layer.result and (cat.args["dim"] + 1) % len(cat.shape) == 0
    if not is_last or cat.requires_grad or {before.dtype, cat.dtype} != {layer.result.dtype}:
        return None
    has_same_rows = same_shape(before.shape[:-1], cat.shape[:-1]) and same_shape(
        cat.shape[:-1], match.args.x.shape[:-1]
    )
    if not has_same_rows or not is_static(before.shape[-1]) or hint(before.shape[-1]) % 8 or not count(before):
        return None  # TMA needs 16 bytes
    return dataclasses.replace(match, args=match.args._replace(before=before), result=cat)


def _input(layer: LinearWithEpilogue) -> Value:
    """If a gate's two linears read different views, these belong to the match: one may have no gradient."""
    return layer.first.source if layer.up and layer.up.x is not layer.first.x else layer.first.x


def _follows(down: Matmul, layer: LinearWithEpilogue) -> bool:
    width = layer.first.width // (1 if layer.gate_half is None else 2)
    return down.dtype == layer.first.dtype and statically_known_true(down.x.shape[-1] == width)


def _dies(residual: Value, layer: LinearWithEpilogue) -> bool:
    """Whether its memory is free once the add has read it. If not, the op would start with a copy."""
    copies = walk_back(residual, lambda v: v.op == "clone")  # which Inductor drops
    source = copies[-1]
    is_borrowed = source.is_view and (
        source.fx_nodes == [source.node] or source.node not in source.fx_nodes
    )  # or a chunk
    is_own = source.node.op.startswith("call") and not is_borrowed
    users = [user for copy in copies for user in copy.users if user not in (*copies, layer.result)]
    return is_own and all(r.index < layer.first.anchor.index and not r.is_view and r.op != "clone" for r in users)


def _match(layer: LinearWithEpilogue, last: LinearWithEpilogue | None = None) -> Match:
    """`last` is the down projection."""
    first, end = layer.first, last or layer
    named = {"weight": first, "up": layer.up, "down": last and last.first}
    matmuls = {name: matmul for name, matmul in named.items() if matmul}
    tensors = {name: matmul.weight for name, matmul in matmuls.items()}
    biases = {"bias" if name == "weight" else f"{name}_bias": matmul.bias for name, matmul in matmuls.items()}
    config = LinearConfig(
        dtype_name(first.dtype), activation=layer.activation, gate_half=layer.gate_half,
        transposed=tuple(name for name, matmul in matmuls.items() if matmul.transposed),
        tf32=first.dtype == torch.float32 and allows_tf32(),
    )  # fmt: skip
    x = _input(layer)
    # Autocast casts x for each linear, so their gradients meet in x's own dtype.
    up_x = x if layer.up and layer.result.requires_grad and x.dtype != first.dtype else None
    return Match(
        layer.patterns + (last.patterns if last else ()), config,
        LinearArgs(x, **tensors, **biases, residual=end.residual, up_x=up_x), first.anchor, end.result,
        merged_anchors=tuple(matmul.anchor for matmul in matmuls.values() if matmul is not first),
        rounds_like_eager=layer.rounds_like_eager and end.rounds_like_eager, **end.selection,
    )  # fmt: skip
