"""A linear with what follows it elementwise: an activation, which may gate a second linear, or a residual add."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vendorfuse.compiler.ir.value import Value, is_sum, same_shape
from vendorfuse.compiler.ir.walk import narrowed, subgraph, walk_back, walk_forward
from vendorfuse.compiler.patterns import activation, quick_gelu
from vendorfuse.compiler.patterns.activation import Activation
from vendorfuse.compiler.patterns.linear.matmul import Matmul, Matmuls
from vendorfuse.compiler.patterns.match import Match, Priority
from vendorfuse.compiler.patterns.norm.residual import NAME as ADD
from vendorfuse.torch_compat.sizes import statically_known_true

NAME = "linear"


@dataclass(frozen=True)
class LinearWithEpilogue:
    first: Matmul
    result: Value
    activation: str | None = None
    up: Matmul | None = None
    gate_half: int | None = None  # if `up` is the other half of the first product
    residual: Value | None = None

    @property
    def patterns(self) -> tuple[str, ...]:
        if self.residual:
            return NAME, ADD
        return (NAME, quick_gelu.NAME) if self.activation == quick_gelu.NAME else (NAME,)

    @property
    def selection(self) -> dict[str, Any]:
        """A match's fields, if it ends here. One that takes an add from a norm comes before that norm's own linears."""
        adds = self.residual is not None
        priority = Priority.WITH_ADD if adds else Priority.JOINED
        return {"priority": priority, "adds_residual": adds, "loses_to_user_fusion": bool(self.activation)}

    @property
    def matmuls(self) -> list[Matmul]:
        return [matmul for matmul in (self.first, self.up) if matmul]

    @property
    def rounds_like_eager(self) -> bool:
        """The kernels round each product, with its bias, and then only the result."""
        results = [matmul.result for matmul in self.matmuls]
        after = subgraph([*results, self.residual], self.result) - {self.result}
        has_own_add = any(matmul.bias and matmul.anchor.op != "addmm" for matmul in self.matmuls)
        return not (has_own_add and self.first.dtype.itemsize == 2) and not any(map(_rounds, after))


def _rounds(value: Value) -> bool:
    return value.dtype.itemsize == 2 and not (value.is_view or value.is_reshape)


def find(values: Sequence[Value], matmuls: Matmuls, others: Sequence[Match]) -> Iterator[LinearWithEpilogue]:
    quick = {m.anchor: m for m in others if m.patterns == (quick_gelu.NAME,)}
    for value in values:
        if is_sum(value):
            yield from _with_residual(value, matmuls)
        elif value.op in activation.ANCHORS:
            if value in quick:
                found: Activation | None = Activation(quick_gelu.NAME, quick[value].args.x, quick[value].result)
            else:
                found = activation.match(value, lambda x: bool(matmuls.behind(x) or _half(x, matmuls)))
            if found:
                layers = _with_activation(found, matmuls)
                yield from (
                    layer for layer in layers if layer.result.dtype == layer.first.dtype and layer.result.fx_nodes
                )


def _with_residual(total: Value, matmuls: Matmuls) -> Iterator[LinearWithEpilogue]:
    """The later of two products takes the add, as the other is there by then."""
    for residual, term in (terms := sorted(total.operands, key=lambda v: v.index)), terms[::-1]:
        matmul = matmuls.behind(term)
        fits = same_shape(term.shape, residual.shape) and residual.tensor.device == term.tensor.device
        if matmul and matmul.dtype == total.dtype and fits and matmuls.behind(residual) is not matmul:
            yield LinearWithEpilogue(matmul, total, residual=residual)
            return


def _with_activation(found: Activation, matmuls: Matmuls) -> Iterator[LinearWithEpilogue]:
    matmul, half = matmuls.behind(found.x), _half(found.x, matmuls)
    if matmul:
        yield LinearWithEpilogue(matmul, narrowed(found.result), found.name)
    gate = walk_forward(found.result, lambda v: v.is_cast)[-1]
    if len(gate.users) != 1 or (gated := gate.users[0]).op != "mul" or len(set(gated.operands)) != 2:
        return
    other = next(operand for operand in gated.operands if operand is not gate)
    if not same_shape(other.shape, gate.shape):
        return
    up = matmuls.behind(other)
    if matmul and up and up is not matmul and up.is_beside(matmul) and statically_known_true(up.width == matmul.width):
        yield LinearWithEpilogue(matmul, narrowed(gated), found.name, up)
    elif half and not half[0].adapter and _half(other, matmuls) == (half[0], 1 - half[1]):
        yield LinearWithEpilogue(half[0], narrowed(gated), found.name, gate_half=half[1])


def _half(value: Value, matmuls: Matmuls) -> tuple[Matmul, int] | None:
    """A product, and which half of its columns the value is."""
    part = walk_back(value, lambda v: v.is_exact_cast or v.op == "clone")[-1]
    if part.op not in ("slice", "split", "split_with_sizes") or not (matmul := matmuls.behind(part.operands[0])):
        return None
    whole, width = part.operands[0].tensor, part.shape[-1]
    is_half = same_shape(whole.shape, (*part.shape[:-1], 2 * width)) and statically_known_true(
        matmul.width == 2 * width
    )
    if not is_half or not statically_known_true(part.tensor.stride(-1) == whole.stride(-1)):
        return None
    start = part.tensor.storage_offset() - whole.storage_offset()
    return next(
        ((matmul, half) for half in (0, 1) if statically_known_true(start == half * width * whole.stride(-1))), None
    )
