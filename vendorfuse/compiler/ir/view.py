"""See a Dynamo graph as ATen ops on immutable values, without changing it.

Each node is run on fake tensors while its ATen calls are recorded, so `x.float()`, `x.to(...)` and an
autocast all become one op. Patterns are found here; the edits are made in the Dynamo graph.
A subclass, such as a DTensor, is seen as a plain tensor of its whole shape. But a call that takes a quantized weight of
a subclass and gives a plain result is seen as the subclass runs it, on the tensors inside.
"""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from vendorfuse.compiler.ir.trees import leaves, mapped
from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.lowering.args import QUANTIZED
from vendorfuse.lowering.layout import is_dense
from vendorfuse.torch_compat.dynamo import (
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    converts_dtensor,
    is_dynamo_signal,
    is_module_state,
)
from vendorfuse.torch_compat.tensors import (
    OpOverload,
    TorchDispatchMode,
    decomposition,
    fake_mode_of,
    inner_tensors,
    is_dtensor,
    is_functional_op,
    is_plain,
    is_traced,
    is_wrapper,
    named_inner_tensors,
    schema,
    storage_id,
    wrapper_settings,
)

_TENSOR_API = {
    "_operator", "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._ops.aten",
    "torch._ops.prims", "torch._C._nn", "torch._C._linalg", "torch._C._special",
}  # fmt: skip
_SHAPE_QUERIES = {"size", "stride", "numel", "dim", "storage_offset", "sym_size", "sym_stride", "getattr"}
_AUTOGRAD_EDITS = {"requires_grad_", "detach_", "retain_grad", "register_hook"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

CONVERSION = "convert_dtensor"  # the op of a value that `from_local`, `to_local` or `redistribute` gives

SDPA = "scaled_dot_product_attention"  # stays whole, since its decomposition depends on the device

Autocasts = tuple[tuple[Any, ...], ...]  # the arguments of each open `torch.autocast`


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def viewed_parameter(value: Value) -> Node | None:
    """The graph's input, if the value is a module's parameter or buffer, or a view of one."""
    node = walk_back(value, lambda v: v.is_view)[-1].node
    return node if node.op == "placeholder" and is_module_state(node) else None


def storages(node: Node) -> list[int]:
    return _storages(example(node))


def _storages(tensors: Any) -> list[int]:
    """A subclass's are those of the tensors inside it, which plain tensors may share."""
    found = filter(torch.is_tensor, leaves(tensors))
    return [storage_id(inner) for leaf in found for inner in inner_tensors(leaf) if _is_plain(inner)]


def is_shape_query(node: Node) -> bool:
    return _gives_numbers(node) and _name(node) in _SHAPE_QUERIES


def swaps_storage(node: Node) -> bool:
    """After `set_`, Dynamo's example no longer tells which tensors shared its memory before."""
    return node.op.startswith("call") and _name(node) == "set_"


def is_tensor_api(node: Node) -> bool:
    is_function = node.target is getattr or getattr(node.target, "__module__", "") in _TENSOR_API
    return node.op == "call_method" or (node.op == "call_function" and is_function)


def _gives_numbers(node: Node) -> bool:
    found = leaves(example(node))
    return bool(found) and all(isinstance(leaf, _NUMBERS) for leaf in found)


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_traced(value) and is_plain(value)


def _has_stand_in(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested or value.layout != torch.strided:
        return False
    inner = inner_tensors(value)
    return bool(inner) and inner[0] is not value and all(map(_is_plain, inner))


def _is_unwrapped(value: Value, call: Node) -> bool:
    if value.subclass is None or is_dtensor(value.subclass) or not _is_plain(example(call)):
        return False
    is_quantized = any(inner.dtype in QUANTIZED for inner in inner_tensors(value.subclass))
    return is_quantized and value.node.op == "placeholder" and not example(call).requires_grad


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


class _Recorder(TorchDispatchMode):
    """Notes each ATen call as (op, arguments by name, results). It performs no mutation."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[OpOverload, dict[str, Any], Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and its own calls come back here
        if func.namespace == "prim":
            return func(*args, **kwargs)
        with self:
            if func.overloadpacket is torch.ops.aten._fused_rms_norm:
                return decomposition(func)(*args, **kwargs)
            if func.overloadpacket is torch.ops.aten.constant_pad_nd and all(type(n) is int and not n for n in args[1]):
                return args[0].clone()  # as before torchao's int4 kernel. Inductor drops it
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        declared = schema(func)
        if declared.is_mutable and not declared.name.endswith("_"):
            raise NotImplementedError(f"{func} writes to an argument other than its first")
        result = args[0] if declared.is_mutable else func(*args, **kwargs)
        named = {a.name: a.default_value for a in declared.arguments} | kwargs
        self.calls.append((func, named | {a.name: arg for a, arg in zip(declared.arguments, args)}, result))
        return result


_Recording = tuple[list[torch.Tensor], _Recorder, Any]  # a call's tensors, what it did, and its result


class AtenView:
    def __init__(self, graph: Graph, autocasts: Autocasts = ()) -> None:
        self.values: list[Value] = []
        self.barriers: list[Node] = []  # calls made for their effect, such as a change of grad mode
        self.writes: dict[int, list[Node]] = defaultdict(list)  # by storage
        self.pinned: set[int] = set()  # storages whose shape or autograd state is edited in place
        self.autocasts: dict[Node, Autocasts] = {}

        self._held: dict[Node, Any] = {}  # what each node stands for now
        self._holders: dict[int, list[Node]] = defaultdict(list)
        self._last_use = {node: max(node.users, default=node) for node in graph.nodes}
        self._last_write: dict[int, Value] = {}
        self._recordings: dict[Any, _Recording] = {}
        self._count = itertools.count()
        for node in graph.nodes:
            if node.target is ENTER_AUTOCAST:
                autocasts = (*autocasts, node.args)
            elif node.target is EXIT_AUTOCAST:
                autocasts = autocasts[:-1]
            else:
                self.autocasts[node] = autocasts
                self._visit(node)
        for value in self.values:
            # The indices of a `max`, say, or a piece of a split: they keep nothing alive.
            if (value.output or value.op in ("split", "split_with_sizes")) and not value.users:
                for operand in dict.fromkeys(value.operands):
                    operand.users.remove(value)

    def writes_after(self, value: Value) -> list[Node]:
        return [
            node
            for storage in storages(value.fx_nodes[0])
            for node in self.writes[storage]
            if node > value.available_after
        ]

    def pins_any(self, nodes: Iterable[Node]) -> bool:
        return bool(self.pinned) and any(self.pinned.intersection(storages(node)) for node in nodes)

    def _visit(self, node: Node) -> None:
        is_number = _gives_numbers(node)
        if is_shape_query(node):
            self._held[node] = example(node)
            return
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), self._read)
        inputs = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Value)]
        if node.target is operator.getitem and isinstance(args[0], (tuple, list)) and not is_number:
            result = args[0][args[1]]
        elif converts_dtensor(node):
            result = self._converted(node, inputs[0])
        elif _name(node) == SDPA and self._is_expandable(node, inputs):
            result = self._attention(node, args, kwargs)
        elif (
            is_number or not self._is_expandable(node, inputs) or (result := self._expand(node, args, kwargs)) is False
        ):
            result = self._opaque(node, inputs, has_effects=not is_number)
        self._held[node] = result
        if isinstance(result, Value):
            if result.attributes:  # the graph itself has taken it out of its subclass
                result.attributes, result.fx_nodes = (), []
            result.fx_nodes.append(node)
        for storage in storages(node):
            self._holders[storage].append(node)

    def _read(self, node: Node) -> Any:
        """What the node stands for now. Memory that was written through another view is a new input."""

        def current(value: Value) -> Value:
            if not self._last_write:
                return value
            writes = filter(None, map(self._last_write.get, _storages(value.as_traced)))
            write = max(writes, key=lambda write: write.index, default=None)
            if write is None or write.index <= value.index:
                return value
            names = [node] if value is self._held[node] else []
            return self._new(write.node, value.tensor, subclass=value.subclass, args={"after": write}, fx_nodes=names)

        self._held[node] = mapped(Value, current, self._held.get(node))
        return self._held[node]

    def _new(self, node: Node, tensor: Any, **fields: Any) -> Value:
        self.values.append(Value(node, next(self._count), tensor, **fields))
        return self.values[-1]

    def _is_expandable(self, node: Node, inputs: list[Value]) -> bool:
        if _name(node) in _AUTOGRAD_EDITS:
            self.pinned.update(_storages([value.as_traced for value in inputs]))
            return False
        results = [] if node.target is operator.setitem else leaves(example(node))
        return (
            is_tensor_api(node)
            and bool(inputs)
            and all(_is_plain(value.tensor) for value in inputs)
            and all(_is_plain(result) or _has_stand_in(result) for result in results)
            and not node.meta.get("unbacked_bindings")
        )

    def _record(self, node: Node, args: Any, kwargs: Any, inputs: list[Value]) -> _Recording | None:
        """Fake tensors are slow and layers repeat, so a call that writes nothing is run once for each signature."""
        places = {value: place for place, value in enumerate(inputs)}
        wrappers = [value.subclass for value in inputs if _is_unwrapped(value, node)]
        tensors = [(v.dtype, v.shape, v.tensor.stride(), v.tensor.device, _is_unwrapped(v, node)) for v in inputs]
        arguments = mapped(Value, lambda value: {"input": places[value]}, (args, kwargs))
        signature = node.target, self.autocasts[node], repr((tensors, arguments, list(map(wrapper_settings, wrappers))))
        if signature in self._recordings:
            return self._recordings[signature]
        try:
            with contextlib.ExitStack() as stack:
                for settings in self.autocasts[node]:
                    stack.enter_context(torch.autocast(*settings))
                stack.enter_context(fake_mode_of(inputs[0].tensor))
                given = [v.subclass if _is_unwrapped(v, node) else v.tensor.detach() for v in inputs]
                args, kwargs = mapped(Value, lambda value: given[places[value]], (args, kwargs))
                recorder = stack.enter_context(_Recorder())
                result = callable_of(node)(*args, **kwargs)
        except Exception as error:
            if is_dynamo_signal(error):
                raise
            return None
        given += [inner for wrapper in wrappers for inner in inner_tensors(wrapper)]
        if not any(schema(op).is_mutable for op, _, _ in recorder.calls):
            self._recordings[signature] = given, recorder, result
        return given, recorder, result

    def _expand(self, node: Node, args: Any, kwargs: Any) -> Any:
        """The node's result as Values, or False if its ATen calls cannot be followed."""
        inputs = list(dict.fromkeys(v for v in leaves((args, kwargs)) if isinstance(v, Value)))
        if (recording := self._record(node, args, kwargs, inputs)) is None:
            return False
        given, recorder, result = recording
        inner = [
            self._new(value.node, tensor, attributes=path, fx_nodes=[*value.fx_nodes])
            for value in inputs
            if _is_unwrapped(value, node)
            for path, tensor in named_inner_tensors(value.subclass).items()
        ]
        values = dict(zip(map(id, given), (*inputs, *inner)))
        if reshaped := [tensor for op, _, tensor in recorder.calls if torch.Tag.inplace_view in op.tags]:
            # A call may also reshape a tensor of its own, as an adaptive pool does its result.
            if not set(_storages(reshaped)).isdisjoint(_storages(given)):
                self.pinned.update(_storages([value.as_traced for value in inputs]))
            return False
        stand_ins = _storages([value.tensor for value in inputs if value.subclass is not None])
        if stand_ins and any(schema(op).is_mutable and _storages(to)[0] in stand_ins for op, _, to in recorder.calls):
            return False  # a stand-in has none of the subclass's aliases
        examples = leaves(example(node))
        if not all(map(_agrees, leaves(result), examples)):
            return False

        def value_of(tensor: torch.Tensor) -> Value:
            if id(tensor) not in values:
                values[id(tensor)] = self._new(node, tensor)
            return values[id(tensor)]

        visible = {storage_id(value.tensor) for value in (*inputs, *inner)}
        for op, named, outputs in recorder.calls:
            named = mapped(torch.Tensor, value_of, named)
            mutates, name = schema(op).is_mutable, op.overloadpacket.__name__
            for output, tensor in enumerate(filter(torch.is_tensor, leaves(outputs))):
                value = values[id(tensor)] = self._new(
                    node, tensor, op=name[:-1] if mutates else name, args=named, output=output,
                    is_view=op.is_view or name == "_unsafe_view", is_pointwise=torch.Tag.pointwise in op.tags,
                )  # fmt: skip
                if mutates and storage_id(tensor) in visible:
                    self._overwrite(value.operands[0], value)
        result = mapped(torch.Tensor, value_of, result)
        for value, tensor in zip(leaves(result), examples):
            if isinstance(value, Value) and value.node is node:
                value.tensor, value.subclass = _seen(tensor)  # Dynamo's own, whose storage tells what aliases it
        return result

    def _converted(self, node: Node, source: Value) -> Value:
        """Writes nothing, and is free unless ranks communicate. No pattern reaches across it: its backward may."""
        is_view = storages(node) == _storages(source.as_traced)
        return self._traced(node, example(node), op=CONVERSION, args={"self": source, "call": node}, is_view=is_view)

    def _attention(self, node: Node, args: Any, kwargs: Any) -> Value:
        """With the casts that autocast makes before it."""
        declared, dtype = schema(torch.ops.aten.scaled_dot_product_attention.default).arguments, example(node).dtype
        named = {a.name: a.default_value for a in declared} | kwargs | {a.name: arg for a, arg in zip(declared, args)}
        for name, given in named.items():
            if isinstance(given, Value) and given.dtype not in (dtype, torch.bool) and self.autocasts[node]:
                with fake_mode_of(given.tensor):
                    named[name] = self._new(node, given.tensor.detach().to(dtype), op="_to_copy", args={"self": given})
        return self._traced(node, example(node), op=SDPA, args=named)

    def _traced(self, node: Node, tensor: torch.Tensor, **fields: Any) -> Value:
        plain, subclass = _seen(tensor)
        return self._new(node, plain, subclass=subclass, **fields)

    def _overwrite(self, old: Value, new: Value) -> None:
        storage = storage_id(new.tensor)
        new.overwrites_visible = not is_dense(new.tensor)  # its gaps show in the strides of the result
        # Those that nothing reads any more are dropped, or a long run of updates would take quadratic time.
        holders = self._holders[storage]
        holders[:] = [h for h in holders if h.op in ("placeholder", "get_attr") or self._last_use[h] >= new.node]
        for holder in holders:
            if self._held[holder] is old:
                self._held[holder] = new
                new.fx_nodes.append(holder)
            elif self._last_use[holder] > new.node:
                new.overwrites_visible = True
            new.overwrites_visible |= holder.op in ("placeholder", "get_attr")
        self._note_write(storage, new)

    def _note_write(self, storage: int, value: Value) -> None:
        self._last_write[storage] = value
        self.writes[storage].append(value.node)

    def _opaque(self, node: Node, inputs: Iterable[Value], has_effects: bool) -> Any:
        """A call we cannot see into reads its inputs and, unless its schema denies it, may write them."""
        call = self._new(node, None, args={"inputs": list(inputs)})
        if has_effects and node.op.startswith("call") and not is_functional_op(node.target):
            for storage in _storages([operand.as_traced for operand in call.operands]):
                self._note_write(storage, call)
            if not any(map(torch.is_tensor, leaves(example(node)))):
                self.barriers.append(node)
        return mapped(torch.Tensor, lambda tensor: self._traced(node, tensor), example(node))


def callable_of(node: Node) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda self, *args, **kwargs: getattr(self, str(node.target))(*args, **kwargs)
    assert callable(node.target)
    return node.target


def _seen(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A Value's `tensor` and `subclass`, for one of Dynamo's tensors."""
    if _has_stand_in(tensor):
        with fake_mode_of(inner_tensors(tensor)):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device), tensor
    return tensor, None


def _agrees(ours: Any, dynamos: Any) -> bool:
    if not torch.is_tensor(dynamos):
        return True
    return torch.is_tensor(ours) and ours.dtype == dynamos.dtype and same_shape(ours.shape, dynamos.shape)
