"""The writes of the new keys and values, if attention reads the caches right after them."""

import dataclasses
from dataclasses import dataclass

import torch

from vendorfuse.compiler.ir.constants import counts_from_zero
from vendorfuse.compiler.ir.value import Value, constant, same_shape
from vendorfuse.compiler.ir.view import storages
from vendorfuse.compiler.ir.walk import subgraph, walk_back
from vendorfuse.compiler.patterns.attention.axes import Dims, Operand, Sizes
from vendorfuse.compiler.patterns.attention.match import AttentionMatch
from vendorfuse.torch_compat.tensors import storage_id


@dataclass(frozen=True)
class _Write:
    values: tuple[Value, ...]  # the update, and the cache as it is read afterwards
    cache: Operand
    new: Operand
    position: Operand


def with_write(match: AttentionMatch) -> AttentionMatch | None:
    sizes = match.sizes
    keys, values = (_write(sizes, match.operands[name]) for name in ("keys", "values"))
    if not (keys and values and keys.values[0].op == values.values[0].op):
        return None
    if (keys.position.value, keys.position.dims) != (values.position.value, values.position.dims):
        return None
    writes = (*keys.values, *values.values)
    source = keys.position.value
    inside = set().union(*(subgraph([source], write, since=source.index) for write in writes))
    first_position = _first_position(sizes, keys.position, inside)
    operands = {"keys": None, "values": None, "key_cache": keys.cache, "value_cache": values.cache}
    operands |= {"k": keys.new, "v": values.new, "position": first_position or keys.position}
    extended = match.with_operands(operands, consecutive=bool(first_position), wraps=writes[0].op == "index_put")
    memory = [storage for value in extended.inputs for node in value.fx_nodes[:1] for storage in storages(node)]
    if any(memory.count(storage_id(write.cache.value.tensor)) != 1 for write in (keys, values)):
        return None
    return dataclasses.replace(extended, writes=writes)


def _write(sizes: Sizes, read: Operand) -> _Write | None:
    update = read.value.args.get("after", read.value)
    if update.op not in ("index_copy", "index_put", "scatter") or not _is_same_memory(update, read.value):
        return None
    cache = walk_back(update.operands[0], lambda v: v.is_view and not v.fx_nodes)[-1]
    is_whole = all(map(read.has, sizes.dims("bh")[0])) and "s" in read.dims and read.dims[-1].endswith(("d", "e"))
    if not (is_whole and cache.fx_nodes and _is_same_memory(cache, update)):
        return None
    found = _indexed(sizes, update, read.dims) if update.op == "index_put" else _along_slots(sizes, update, read.dims)
    if found is None or found[0] is None or found[1] is None:
        return None
    # What computes the values in more bits can round them for nothing, as a linear with an adapter does.
    sources = sizes.sources(found[0], cache.dtype)
    new = sizes.earliest(
        s for s in sources if s.value.dtype == cache.dtype or not (read.has("e") and s.value.is_pointwise)
    )
    position = sizes.earliest(sizes.sources(found[1]))
    if not (new and position and set("".join(position.dims)) <= set("bt") and new.has("e" if read.has("e") else "d")):
        return None
    return _Write((update, read.value), Operand(cache, read.dims), new, position)


def _is_same_memory(a: Value, b: Value) -> bool:
    x, y = a.tensor, b.tensor
    if storage_id(x) != storage_id(y) or x.dtype != y.dtype:
        return False
    return same_shape((*x.shape, *x.stride(), x.storage_offset()), (*y.shape, *y.stride(), y.storage_offset()))


def _along_slots(sizes: Sizes, update: Value, dims: Dims) -> tuple[Operand | None, Operand | None] | None:
    """The new tokens and their positions, for `index_copy_` and `scatter_`."""
    args, new_dims = update.args, sizes.dims(*("t" if dim == "s" else dim for dim in dims))
    source, index = args.get("source", args.get("src")), args["index"]
    if dims[args["dim"]] != "s" or source is None or args.get("reduce"):
        return None
    if update.op == "index_copy":
        return _exactly(sizes, source, new_dims), _exactly(sizes, index, sizes.dims("t")[: len(index.shape)])
    if _exactly(sizes, index, new_dims) is None:
        return None
    position = walk_back(index, lambda value: value.op == "expand")[-1]
    return _exactly(sizes, source, new_dims), sizes.broadcast(position, new_dims)


def _exactly(sizes: Sizes, value: Value, dims: Dims) -> Operand | None:
    found = sizes.broadcast(value, dims)
    return found if found and found.dims == dims else None


def _indexed(sizes: Sizes, update: Value, dims: Dims) -> tuple[Operand | None, Operand | None] | None:
    """Likewise, for `cache[:, :, position] = new` and `cache[arange(batch), :, position] = new`."""
    indices = {place: index for place, index in enumerate(update.args["indices"]) if index is not None}
    slots = dims.index("s")
    if update.args["accumulate"] or slots not in indices or any(i.dtype == torch.bool for i in indices.values()):
        return None
    rank = max(len(index.shape) for index in indices.values())
    if len(indices) == 1 and rank == 1:
        position = _exactly(sizes, indices[slots], index_dims := sizes.dims("t"))
    elif len(indices) == 2 and min(indices) == 0 < slots and (rank == 2 or (rank == 1 and sizes.of["t"] == 1)):
        index_dims = sizes.dims("b", "t")[:rank]
        rows = sizes.broadcast(indices[0], index_dims)
        if not (rows and dims[0] == "".join(rows.dims) == index_dims[0] and counts_from_zero(rows.value)):
            return None
        position = sizes.broadcast(indices[slots], index_dims)
        if position and not all(map(position.has, sizes.dims("t")[0])):
            return None
    else:
        return None
    others = [dim for place, dim in enumerate(dims) if place not in indices]
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0  # where the indices' dims go
    return sizes.broadcast(update.args["values"], (*others[:start], *index_dims, *others[start:])), position


def _first_position(sizes: Sizes, position: Operand, inside: set[Value]) -> Operand | None:
    """For `arange(tokens) + first`, which would take a launch of its own in each layer."""
    total = position.value
    is_sum = total.op == "add" and len(total.operands) == 2 and constant(total.args["alpha"]) == 1
    if not (is_sum and inside.issuperset(total.users)):
        return None
    for steps, first in (total.operands, total.operands[::-1]):
        counted, start = sizes.broadcast(steps, position.dims), sizes.broadcast(first, position.dims)
        is_counted = counted and "".join(counted.dims) == sizes.dims("t")[0] and counts_from_zero(steps)
        is_whole = first.dtype == total.dtype and first.tensor.device == total.tensor.device
        if is_counted and is_whole and start and not start.has("t"):
            return sizes.earliest(sizes.sources(start))
    return None
