"""A tensor value at one moment, and what kind of op made it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from vendorfuse.compiler.trees import leaves
from vendorfuse.lowering.layout import same_shape as same_shape
from vendorfuse.torch_compat import Size, is_plain, known, local_part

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
    op: str | None = None  # ATen's name for the out-of-place op; None for inputs and opaque calls
    args: dict[str, Any] = field(default_factory=dict)  # by ATen's names, defaults included
    output: int = 0  # which of the op's results it is
    is_view: bool = False
    is_pointwise: bool = False
    overwrites_visible: bool = False  # written in place, where the caller or another view sees it
    is_boundary: bool = False  # a cast that no pattern may read through: see `shared_casts`
    names: list[Node] = field(default_factory=list)  # the Dynamo nodes that stand for it
    readers: list["Value"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.operands: list[Value] = [leaf for leaf in leaves(self.args) if isinstance(leaf, Value)]
        for operand in dict.fromkeys(self.operands):
            operand.readers.append(self)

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
    def ready(self) -> Node:
        """After this node, `names[0]` holds the value."""
        return max(self.node, self.names[0])

    @property
    def requires_grad(self) -> bool:
        return any(name.meta["example_value"].requires_grad for name in self.names)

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
            return known(self.tensor.numel() == self.operands[0].tensor.numel())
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


def same_size(a: Value, b: Value) -> bool:
    return known(a.tensor.numel() == b.tensor.numel())


def spans_columns(columns: Value, whole: Value) -> bool:
    """Whether broadcasting repeats `columns` as one stretch along `whole`."""
    first = next((dim for dim, size in enumerate(columns.shape) if not known(size == 1)), len(columns.shape))
    shape = columns.shape[first:]
    return same_shape(shape, whole.shape[len(whole.shape) - len(shape) :])


def reduced_dims(reduction: Value) -> tuple[int, ...]:
    rank, dims = len(reduction.operands[0].shape), reduction.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % rank for dim in dims)) if rank else ()


def chain(value: Value, passes: Callable[[Value], bool]) -> list[Value]:
    """value, its operand, and so on back, up to and including the first value that does not pass."""
    values = [value]
    while passes(values[-1]):
        values.append(values[-1].operands[0])
    return values


def onward(value: Value, passes: Callable[[Value], bool]) -> list[Value]:
    """value, its only reader, and so on, for as long as there is just one and it passes."""
    values = [value]
    while len(values[-1].readers) == 1 and passes(values[-1].readers[0]):
        values += values[-1].readers
    return values


def narrowed(value: Value) -> Value:
    """An fp32 value in fewer bits, if a cast that a Dynamo node stands for is all that reads it."""
    return onward(value, lambda cast: cast.is_narrowing_cast and bool(cast.names))[-1]


def uncast(value: Value) -> Value:
    return origin(value, lambda v: v.is_exact_cast)


def origin(value: Value, passes: Callable[[Value], bool]) -> Value:
    """The end of the chain, or the nearest value to it that a Dynamo node stands for."""
    return next((earlier for earlier in reversed(chain(value, passes)) if earlier.names), value)


def between(inputs: Iterable[Value | None], result: Value, since: int = 0) -> set[Value]:
    """The values that compute `result` from `inputs`, with the result, from index `since` on."""
    stop, inside, waiting = set(inputs), set(), [result]
    while waiting:
        value = waiting.pop()
        if value not in stop and value not in inside and value.index >= since:
            inside.add(value)
            waiting += value.operands
    return inside


def downstream(start: Value, among: set[Value]) -> set[Value]:
    """`start`, and those of `among` that are computed from it."""
    found = {start}
    for value in sorted(among, key=lambda value: value.index):
        if found.intersection(value.operands):
            found.add(value)
    return found
