"""What a match of Inductor's computes, read from the arguments that its pattern passes over."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from vendorfuse.lowering.layout import same_shape
from vendorfuse.torch_compat.sizes import Size, hint

aten, prims = torch.ops.aten, torch.ops.prims
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor)
_ARITHMETIC: dict[Any, Callable[..., float]] = {
    aten.sqrt.default: math.sqrt,
    aten.pow.Tensor_Scalar: math.pow,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
}


class Differs(Exception):
    """The nodes compute something other than the replacement."""


def require(condition: Any) -> None:
    if not condition:
        raise Differs


def shape(node: Node) -> torch.Size:
    return node.meta["val"].shape


@dataclass
class Fill:
    """Scores that are replaced by a constant."""

    mask: Node
    value: float
    hides: float | None  # keys at which the mask, of shape [batch, keys], has this value; None: where it is false


@dataclass
class WrittenAttention:
    """dropout(softmax(fill(query @ key * scale) + bias)) @ value, over `batch`."""

    inputs: dict[str, Any]
    batch: Sequence[Size]
    permutes: dict[str, list[Sequence[int]]] = field(default_factory=dict)  # of the query, the key and the value
    scale: float = 1.0
    scale_error: float = 2e-7  # relative; more where the program rounds its scale to a tensor's dtype
    fill: Fill | None = None
    bias: Node | None = None
    dropout: float = 0.0
    zeroes_masked_rows: bool = False
    symbols: list[Any] = field(default_factory=list)  # those that were read at their values in the example

    def read(self, result: Node) -> None:
        """Raises `Differs` if the nodes are not of that form."""
        second = self._skip(result)
        require(second.target is aten.bmm.default)
        first = self._scores(self._softmax(self._dropout(self._skip(second.args[0]))))
        for name, operand in zip(("query", "key", "value"), (*first.args, second.args[1])):
            self.permutes[name] = self.operand(operand, self.inputs[name])

    def operand(self, node: Any, source: Node) -> list[Sequence[int]]:
        """The permutes on the way from the source, in order."""
        permutes: list[Sequence[int]] = []
        while (node := self._skip(node)) is not source:
            if node.target is aten.permute.default:
                permutes.insert(0, self._dims(node, source))
            else:
                self._scale_by(node)
            node = node.args[0]
        return permutes

    def number(self, value: Any) -> float:
        """Under dynamic shapes, torch works out a scale such as `sqrt(width)` in tensors of one element."""
        if isinstance(value, torch.SymInt | torch.SymFloat):
            self.symbols.append(value)
            return float(hint(value))
        if not isinstance(value, Node):
            require(isinstance(value, int | float))
            return float(value)
        args: Any = value.args
        if value.target is aten.full.default:
            return self.number(args[1])
        if value.target in (aten.scalar_tensor.default, prims.convert_element_type.default):
            require(value.meta["val"].dtype in (torch.float32, torch.float64))
            return self.number(args[0])
        if value.target in _ARITHMETIC:
            return _ARITHMETIC[value.target](*map(self.number, args))
        return self.number(value.meta["val"])

    def _skip(self, node: Any) -> Any:
        """Go past copies, casts that lose nothing, and views that only merge, split or broadcast the batch."""
        dtype = self.inputs["query"].meta["val"].dtype
        while node not in self.inputs.values():
            if node.target is prims.convert_element_type.default:
                require(node.args[1] in (dtype, torch.promote_types(dtype, torch.float32), torch.float64))
            elif node.target in (aten.view.default, aten.expand.default):
                before, after = shape(node.args[0]), shape(node)
                require(same_shape(before[-2:], after[-2:]) and self._is_batch(after[:-2]))
                require(node.target is aten.expand.default or self._is_batch(before[:-2]))
            elif node.target is not aten.clone.default:
                break
            node = node.args[0]
        return node

    def _is_batch(self, sizes: Sequence[Size]) -> bool:
        return same_shape(sizes, self.batch) or same_shape(sizes, [math.prod(self.batch)])

    def _dims(self, permute: Any, source: Node) -> Sequence[int]:
        """In terms of the source's axes, which a view may have merged since."""
        rank = len(shape(source))
        dims = [dim % len(permute.args[1]) for dim in permute.args[1]]
        if permute.args[0].target is not aten.view.default or permute.args[0] is source:
            return dims
        require(dims == [0, 2, 1])
        return [*range(rank - 2), rank - 1, rank - 2]

    def _dropout(self, node: Any) -> Any:
        if node.target is not aten.mul.Tensor:
            return node
        kept, weights = node.args[0].args
        draws, self.dropout = kept.args
        require(same_shape(shape(draws), shape(weights)) and isinstance(self.dropout, float) and 0 <= self.dropout < 1)
        require(math.isclose(self.number(node.args[1]) * (1 - self.dropout), 1))
        return self._skip(weights)

    def _softmax(self, node: Any) -> Any:
        if node.target is aten.where.self:  # the softmax of torch's own attention
            is_empty, zero, node = node.args
            has_key = is_empty.args[0]
            require(self.number(zero) == 0 and _is_last([has_key.args[1]], has_key))
            require(has_key.args[0].args[0].args[1] == -math.inf)
            self.zeroes_masked_rows, node = True, self._skip(node)
        require(node.target is aten.div.Tensor)
        exp, total = node.args
        shifted = exp.args[0]
        require(_is_last(total.args[1], total) and _is_last(shifted.args[1].args[1], total))
        require(shifted.kwargs.get("alpha", 1) == 1 and total.meta["val"].dtype == exp.meta["val"].dtype)
        return shifted.args[0]

    def _scores(self, node: Any) -> Any:
        """Returns their product. In every pattern the scale comes first, then the fill, then the bias."""
        while (node := self._skip(node)).target is not aten.bmm.default:
            if node.target in _SCALINGS:
                scores = node.args[0]
                self._scale_by(node)
            else:
                scores = self._mask(node)
                require(same_shape(shape(node)[:-2], self.batch))
            require(same_shape(shape(node), shape(scores)))
            node = scores
        return node

    def _mask(self, node: Any) -> Any:
        if node.target is aten.add.Tensor:
            scores, self.bias = node.args
            require(node.kwargs.get("alpha", 1) == 1)
            return scores
        require(node.target is aten.where.self)
        if node.args[0] in self.inputs.values():
            mask, scores, value = node.args
            self.fill = Fill(mask, self.number(value), hides=None)
            return scores
        spread, value, scores = node.args
        viewed = spread.args[0]
        mask, hides = viewed.args[0].args
        require(same_shape(shape(viewed), [self.batch[0], 1, 1, shape(scores)[-1]]))
        self.fill = Fill(mask, self.number(value), self.number(hides))
        return scores

    def _scale_by(self, node: Any) -> None:
        require(node.target in _SCALINGS)
        factor = self.number(node.args[1])
        require(factor != 0)
        self.scale *= 1 / factor if node.target is aten.div.Tensor else factor
        if getattr(node.args[1], "target", None) is aten.full.default:
            self.scale_error += torch.finfo(torch.result_type(node.args[1].meta["val"], 1.0)).eps / 2


def _is_last(dims: Any, reduced: Node) -> bool:
    return list(dims or ()) in ([-1], [len(shape(reduced)) - 1])
