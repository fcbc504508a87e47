"""A tensor value at one moment, and what kind of op made it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from vendorfuse.compiler.ir.trees import leaves
from vendorfuse.lowering.layout import same_shape as same_shape
from vendorfuse.torch_compat.sizes import Size, hint, statically_known_true
from vendorfuse.torch_compat.tensors import is_plain, local_part

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "alias", "clone")


@dataclass(eq=False, repr=False)
class Value:
    """Never changes: an in-place op makes a new Value, so no pattern can match across a mutation."""

    node: Node  # the Dynamo node that computes it
    index: int  # its place in the order of computation
    tensor: Any  # fake; None for a node with no tensor result
    subclass: Any = None  # Dynamo's tensor, if it is a subclass; `tensor` is then a plain one of its whole shape
    attributes: tuple[str, ...] = ()  # if it is a tensor inside a subclass: the way to it from its Dynamo nodes
    op: str | None = None  # ATen's name for the out-of-place op; None for inputs and opaque calls
    args: dict[str, Any] = field(default_factory=dict)  # by ATen's names, defaults included
    output: int = 0  # which of the op's results it is
    is_view: bool = False
    is_pointwise: bool = False
    overwrites_visible: bool = False  # written in place, where the caller or another view sees it
    is_boundary: bool = False  # a cast that no pattern may read through: see `shared_casts`
    fx_nodes: list[Node] = field(default_factory=list)  # the Dynamo nodes that stand for it
    users: list["Value"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.operands: list[Value] = [leaf for leaf in leaves(self.args) if isinstance(leaf, Value)]
        for operand in dict.fromkeys(self.operands):
            operand.users.append(self)

    def __hash__(self) -> int:
        return self.index  # not the address, so that a set of values has the same order in every run and on every rank

    def __repr__(self) -> str:
        return f"<{self.op or 'opaque'} in {self.node.name}>"

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def as_traced(self) -> Any:
        return self.tensor if self.subclass is None else self.subclass

    @property
    def local(self) -> torch.Tensor:
        """What this rank holds of it."""
        return local_part(self.as_traced)

    @property
    def available_after(self) -> Node:
        """After this node, `fx_nodes[0]` holds the value."""
        return max(self.node, self.fx_nodes[0])

    @property
    def requires_grad(self) -> bool:
        return any(name.meta["example_value"].requires_grad for name in self.fx_nodes)

    @property
    def is_cast(self) -> bool:
        if self.op not in ("_to_copy", "convert_element_type") or self.is_boundary:
            return False
        source = self.operands[0]
        return self.dtype in FLOATS and source.dtype in FLOATS and self.tensor.device == source.tensor.device

    @property
    def is_exact_cast(self) -> bool:
        return self.is_cast and torch.promote_types(self.dtype, self.operands[0].dtype) == self.dtype

    @property
    def is_narrowing_cast(self) -> bool:
        return self.is_cast and self.dtype.itemsize == 2 and self.operands[0].dtype == torch.float32

    @property
    def is_idle_copy(self) -> bool:
        """It keeps the strides, as an inactive dropout does, and Inductor drops it."""
        if self.op != "clone":
            return False
        return list(map(hint, self.tensor.stride())) == list(map(hint, self.operands[0].tensor.stride()))

    @property
    def permutation(self) -> tuple[int, ...] | None:
        """The operand's dims in their new order, if this is a transpose."""
        if self.op not in ("transpose", "permute") or not (rank := len(self.shape)):
            return None
        if self.op == "permute":
            return tuple(dim % rank for dim in self.args["dims"])
        a, b = self.args["dim0"] % rank, self.args["dim1"] % rank
        return tuple({a: b, b: a}.get(dim, dim) for dim in range(rank))

    @property
    def is_reshape(self) -> bool:
        """The same elements in the same order."""
        if self.op in ("slice", "expand"):
            return statically_known_true(self.tensor.numel() == self.operands[0].tensor.numel())
        return self.op in _RESHAPES and self.dtype == self.operands[0].dtype


def signature(args: Iterable[Any]) -> str | None:
    """All that an op sees of these fake tensors and numbers, unless one is a subclass. Layers repeat theirs."""
    described = []
    for arg in args:
        if not isinstance(arg, torch.Tensor):
            described.append(arg)
        elif is_plain(arg):
            described.append((arg.dtype, arg.shape, arg.stride(), arg.storage_offset(), arg.device))
        else:
            return None
    return repr(described)


def sizes(value: Value) -> tuple[int, ...]:
    """Its shape at present. A size that is fixed may still be a symbol."""
    return tuple(map(hint, value.shape))


def count(value: Value) -> int:
    """Of its elements, at present."""
    return math.prod(sizes(value))


def same_size(a: Value, b: Value) -> bool:
    return statically_known_true(a.tensor.numel() == b.tensor.numel())


def spans_columns(columns: Value, whole: Value) -> bool:
    """Whether broadcasting repeats `columns` as one stretch along `whole`."""
    first = next(
        (dim for dim, size in enumerate(columns.shape) if not statically_known_true(size == 1)), len(columns.shape)
    )
    shape = columns.shape[first:]
    return same_shape(shape, whole.shape[len(whole.shape) - len(shape) :])


def feeds_matmul(user: Value) -> bool:
    """Whether this is a matmul, or a cast or a view on the way to one inside the same call."""
    if user.op in MATMULS:
        return True
    passes_on = (user.is_cast or user.is_view) and bool(user.users)
    return passes_on and all(later.node is user.node and feeds_matmul(later) for later in user.users)


def reduced_dims(reduction: Value) -> tuple[int, ...]:
    rank, dims = len(reduction.operands[0].shape), reduction.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % rank for dim in dims)) if rank else ()


def constant(number: Any) -> float | None:
    """A finite fp32 number. A symbolic float stands at its present value; the rewrite guards on it."""
    value = hint(number) if isinstance(number, torch.SymFloat) else number
    return float(value) if isinstance(value, (int, float)) and abs(value) <= torch.finfo(torch.float32).max else None


def is_normal(number: float) -> bool:
    """Whether it is zero, or fp32 holds it and its reciprocal."""
    tiny = torch.finfo(torch.float32).tiny
    return number == 0 or tiny <= abs(number) <= 1 / tiny


def is_sum(value: Value) -> bool:
    """Of two tensors, in the dtype of both."""
    return (
        value.op == "add"
        and len(value.operands) == 2
        and constant(value.args.get("alpha", 1)) == 1
        and all(term.dtype == value.dtype for term in value.operands)
    )


def scaling(value: Value) -> float | None:
    """The constant by which it multiplies its one operand, in that operand's dtype."""
    if value.op not in ("mul", "div") or value.operands != [value.args["self"]] or value.args.get("rounding_mode"):
        return None
    number = constant(value.args["other"]) if value.dtype == value.operands[0].dtype else None
    return number and (number if value.op == "mul" else 1 / number)
