"""Layers of a few rows, in inference, as matches of the decode kernel: alone, or with the norm that they read."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from vendorfuse.compiler.patterns.linear.layer import NAME, Layer
from vendorfuse.compiler.patterns.linear.product import Product, Products
from vendorfuse.compiler.patterns.match import Match, Norm
from vendorfuse.compiler.values import Value, between, chain, same_shape
from vendorfuse.lowering.decode import MOST_LINEARS, MOST_ROWS, Arguments, Decode
from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.torch_compat import allows_tf32, hint, known


def takes(product: Product) -> bool:
    """A dynamic row count is judged by its example. The op itself turns to the BLAS if there are more."""
    is_along_rows = not product.transposed and hint(product.weight.tensor.stride(1)) == 1
    return product.rows <= MOST_ROWS and is_along_rows and not product.result.requires_grad


def takes_layer(layer: Layer) -> bool:
    return all(map(takes, layer.products)) and not layer.result.requires_grad


def matches(layers: Sequence[Layer], products: Products, norms: Sequence[Norm]) -> Iterator[Match]:
    yield from (_match([layer]) for layer in layers)

    readers: dict[Value, list[Product]] = defaultdict(list)
    for product in filter(takes, products.by_result.values()):
        for step in chain(product.x, lambda v: v.is_reshape):
            readers[step].append(product)
    activated: dict[Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        activated[layer.first.anchor] += [layer] * bool(layer.activation)
    branches = {}
    for norm in filter(_fits_prologue, norms):
        own = [
            p
            for p in readers[norm.result]
            if known(p.x.shape[-1] == norm.span) and p.is_beside(readers[norm.result][0])
        ]
        for lead in (*(layer for product in own for layer in activated[product.anchor]), None):
            plain = [Layer(p, p.result) for p in own if not lead or p not in lead.products]
            if group := [lead, *plain] if lead else plain:
                yield _match([layer for layer in group if _is_ready(layer, group[0])][:MOST_LINEARS], norm)
        if norm.args.residual and (branch := products.behind(norm.args.x)) and takes(branch):
            branches[branch.anchor] = branch
    # Where a norm or a scale stands before the add, the linear is bare. Ours keeps the chain of dependent launches.
    yield from (_match([Layer(branch, branch.result)]) for branch in branches.values())


def _is_ready(layer: Layer, lead: Layer) -> bool:
    """Whether its weight and bias are there by the time that the first result is needed."""
    return all(value.ready <= lead.result.ready for value in (layer.first.weight, layer.first.bias) if value)


def _fits_prologue(norm: Norm) -> bool:
    variant, args = norm.variant, norm.args
    return (
        (variant.dims, variant.groups, variant.divisor) == (1, 1, "rms")
        and not (variant.axes or variant.gate or variant.quant or variant.scale_dtype)
        and all(view.is_reshape for view in norm.views)
        and (not args.residual or same_shape(args.x.shape, args.residual.shape))
        and not any(value.requires_grad for value in norm.results)
    )


def _match(layers: Sequence[Layer], norm: Norm | None = None) -> Match:
    lead, first = layers[0], layers[0].first
    products = [product for layer in layers for product in layer.products]
    args = Arguments(
        first.x, up=lead.up and lead.up.weight, up_bias=lead.up and lead.up.bias, addend=lead.residual,
        **{f"weight{i}": layer.first.weight for i, layer in enumerate(layers)},
        **{f"bias{i}": layer.first.bias for i, layer in enumerate(layers)},
    )  # fmt: skip
    variant = Decode(
        dtype_name(first.dtype), activation=lead.activation, gate_half=lead.gate_half,
        tf32=first.dtype == torch.float32 and allows_tf32(),
    )  # fmt: skip
    match = Match(
        lead.patterns, variant, args, first.anchor, lead.result,
        side_results=tuple(layer.result for layer in layers[1:]),
        absorbed=tuple(product.anchor for product in products[1:]), twins=tuple(product.x for product in products[1:]),
        rounds_like_eager=all(layer.rounds_like_eager for layer in layers),
    )  # fmt: skip
    return _behind(norm, match, products) if norm else match


def _behind(norm: Norm, match: Match, products: Sequence[Product]) -> Match:
    """The match with the norm as its prologue. The norm's result is stored only if something else reads it."""
    assert isinstance(match.variant, Decode) and isinstance(match.args, Arguments)
    inside = match.interior.union(*(between([norm.result], product.x) for product in products))
    keeps_normed = not inside.issuperset(norm.result.readers)
    own = norm.args
    return dataclasses.replace(
        match, patterns=(*norm.patterns, NAME, *match.patterns[1:]), anchor=norm.anchor,
        variant=dataclasses.replace(match.variant, norm=norm.varied(order=None), keeps_normed=keeps_normed),
        args=match.args._replace(
            x=own.x, residual=own.residual, norm_weight=own.weight, norm_bias=own.bias, branch_weight=own.branch_weight,
            eps=own.eps,
        ),
        side_results=(*match.side_results, *[norm.result] * keeps_normed, *norm.side_results),
        absorbed=(*norm.absorbed, match.anchor, *match.absorbed), twins=norm.twins,
        rounds_like_eager=match.rounds_like_eager and norm.rounds_like_eager, assumed_sizes=norm.assumed_sizes,
    )  # fmt: skip
