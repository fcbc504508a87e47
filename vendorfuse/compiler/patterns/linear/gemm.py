"""Layers of many rows, or in training, as matches of the GEMM kernels."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from vendorfuse.compiler.patterns.linear.layer import Layer
from vendorfuse.compiler.patterns.linear.product import Product, Products
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.values import Value, chain, same_shape
from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.lowering.linear import Accumulation, Arguments, Linear
from vendorfuse.torch_compat import allows_tf32, known


def matches(layers: Sequence[Layer], products: Products) -> Iterator[Match]:
    adds = {layer.first.anchor: layer for layer in layers if layer.residual}
    readers = {product.source: product for product in products.by_result.values()}
    for layer in (layer for layer in layers if same_shape(_input(layer).shape[-1:], layer.first.x.shape[-1:])):
        match = _match(layer)
        yield match
        if layer.residual and not layer.first.bias and not layer.result.requires_grad and _dies(layer.residual, layer):
            yield dataclasses.replace(match, variant=Accumulation(**vars(match.variant)))
        down = readers.get(layer.result)
        if layer.activation and layer.result.requires_grad and down and _follows(down, layer):
            for last in filter(None, (Layer(down, down.result), adds.get(down.anchor))):
                yield _match(layer, last)


def _input(layer: Layer) -> Value:
    """If a gate's two linears read different views, these belong to the match: one may have no gradient."""
    return layer.first.source if layer.up and layer.up.x is not layer.first.x else layer.first.x


def _follows(down: Product, layer: Layer) -> bool:
    width = layer.first.width // (1 if layer.gate_half is None else 2)
    return down.dtype == layer.first.dtype and known(down.x.shape[-1] == width)


def _dies(residual: Value, layer: Layer) -> bool:
    """Whether its memory is free once the add has read it. If not, the op would start with a copy."""
    copies = chain(residual, lambda v: v.op == "clone")  # which Inductor drops
    source = copies[-1]
    is_borrowed = source.is_view and (source.names == [source.node] or source.node not in source.names)  # or a chunk
    is_own = source.node.op.startswith("call") and not is_borrowed
    readers = [reader for copy in copies for reader in copy.readers if reader not in (*copies, layer.result)]
    return is_own and all(r.index < layer.first.anchor.index and not r.is_view and r.op != "clone" for r in readers)


def _match(layer: Layer, last: Layer | None = None) -> Match:
    """`last` is the down projection."""
    first, end = layer.first, last or layer
    named = {"weight": first, "up": layer.up, "down": last and last.first}
    products = {name: product for name, product in named.items() if product}
    tensors = {name: product.weight for name, product in products.items()}
    biases = {"bias" if name == "weight" else f"{name}_bias": product.bias for name, product in products.items()}
    variant = Linear(
        dtype_name(first.dtype), activation=layer.activation, gate_half=layer.gate_half,
        transposed=tuple(name for name, product in products.items() if product.transposed),
        tf32=first.dtype == torch.float32 and allows_tf32(),
    )  # fmt: skip
    x = _input(layer)
    # Autocast casts x for each linear, so their gradients meet in x's own dtype.
    up_x = x if layer.up and layer.result.requires_grad and x.dtype != first.dtype else None
    return Match(
        layer.patterns + (last.patterns if last else ()), variant,
        Arguments(x, **tensors, **biases, residual=end.residual, up_x=up_x), first.anchor, end.result,
        absorbed=tuple(product.anchor for product in products.values() if product is not first),
        rounds_like_eager=layer.rounds_like_eager and end.rounds_like_eager,
    )  # fmt: skip
