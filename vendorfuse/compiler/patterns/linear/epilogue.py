"""A linear with what follows it elementwise: an activation, which may gate a second linear, or a residual add."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vendorfuse.compiler.patterns import add, quick_gelu
from vendorfuse.compiler.patterns.linear import activation
from vendorfuse.compiler.patterns.linear.activation import Activation
from vendorfuse.compiler.patterns.linear.product import Product, Products, is_sum
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.values import Value, between, chain, narrowed, onward, same_shape
from vendorfuse.torch_compat import known

NAME = "linear"


@dataclass(frozen=True)
class Layer:
    first: Product
    result: Value
    activation: str | None = None
    up: Product | None = None
    gate_half: int | None = None  # if `up` is the other half of the first product
    residual: Value | None = None

    @property
    def patterns(self) -> tuple[str, ...]:
        return (NAME, *[quick_gelu.NAME] * (self.activation == quick_gelu.NAME), *[add.NAME] * bool(self.residual))

    @property
    def products(self) -> list[Product]:
        return [product for product in (self.first, self.up) if product]

    @property
    def rounds_like_eager(self) -> bool:
        """The kernels round each product, with its bias, and then only the result."""
        results = [product.result for product in self.products]
        after = between([*results, self.residual], self.result) - {self.result}
        has_own_add = any(product.bias and product.anchor.op != "addmm" for product in self.products)
        return not (has_own_add and self.first.dtype.itemsize == 2) and not any(map(_rounds, after))


def _rounds(value: Value) -> bool:
    return value.dtype.itemsize == 2 and not (value.is_view or value.is_reshape)


def find(values: Sequence[Value], products: Products, others: Sequence[Match | Miss]) -> Iterator[Layer]:
    quick = {m.anchor: m for m in others if isinstance(m, Match) and m.patterns == (quick_gelu.NAME,)}
    for value in values:
        if is_sum(value):
            yield from _with_residual(value, products)
        elif value.op in activation.ANCHORS:
            if value in quick:
                found: Activation | None = Activation(quick_gelu.NAME, quick[value].args[0], quick[value].result)
            else:
                found = activation.match(value, lambda x: bool(products.behind(x) or _half(x, products)))
            if found:
                layers = _with_activation(found, products)
                yield from (layer for layer in layers if layer.result.dtype == layer.first.dtype and layer.result.names)


def _with_residual(total: Value, products: Products) -> Iterator[Layer]:
    """The later of two products takes the add, as the other is there by then."""
    for residual, term in (terms := sorted(total.operands, key=lambda v: v.index)), terms[::-1]:
        product = products.behind(term)
        fits = same_shape(term.shape, residual.shape) and residual.tensor.device == term.tensor.device
        if product and product.dtype == total.dtype and fits and products.behind(residual) is not product:
            yield Layer(product, total, residual=residual)
            return


def _with_activation(found: Activation, products: Products) -> Iterator[Layer]:
    product, half = products.behind(found.x), _half(found.x, products)
    if product:
        yield Layer(product, narrowed(found.result), found.name)
    gate = onward(found.result, lambda v: v.is_cast)[-1]
    if len(gate.readers) != 1 or (gated := gate.readers[0]).op != "mul" or len(set(gated.operands)) != 2:
        return
    other = next(operand for operand in gated.operands if operand is not gate)
    if not same_shape(other.shape, gate.shape):
        return
    up = products.behind(other)
    if product and up and up is not product and up.is_beside(product) and known(up.width == product.width):
        yield Layer(product, narrowed(gated), found.name, up)
    elif half and _half(other, products) == (half[0], 1 - half[1]):
        yield Layer(half[0], narrowed(gated), found.name, gate_half=half[1])


def _half(value: Value, products: Products) -> tuple[Product, int] | None:
    """A product, and which half of its columns the value is."""
    part = chain(value, lambda v: v.is_exact_cast or v.op == "clone")[-1]
    if part.op not in ("slice", "split", "split_with_sizes") or not (product := products.behind(part.operands[0])):
        return None
    whole, width = part.operands[0].tensor, part.shape[-1]
    is_half = same_shape(whole.shape, (*part.shape[:-1], 2 * width)) and known(product.width == 2 * width)
    if not is_half or not known(part.tensor.stride(-1) == whole.stride(-1)):
        return None
    start = part.tensor.storage_offset() - whole.storage_offset()
    return next(((product, half) for half in (0, 1) if known(start == half * width * whole.stride(-1))), None)
