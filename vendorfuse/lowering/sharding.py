"""Running a fused op on DTensors: each rank calls it on its own shards, and nothing is communicated."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from vendorfuse.lowering.layout import dim_order
from vendorfuse.torch_compat.sizes import Size, statically_known_true
from vendorfuse.torch_compat.tensors import dtensors, is_dtensor, is_plain, local_part


class Split(NamedTuple):
    """A way to cut a call into calls that need nothing from each other, and whose results join into the whole.

    An argument that is not cut goes whole to every call, so its gradient is the sum of theirs. That is one
    with None, and one that is broadcast: it lacks the dim, or has a size of 1 there.
    """

    args: Any  # the op's, with the dim that is cut in each; a negative one counts from the end
    results: int  # and in every result, counted from the front

    def dims_in(self, args: Sequence[Any]) -> list[int | None]:
        def cut(tensor: Any, dim: int | None) -> int | None:
            if dim is None or not isinstance(tensor, Tensor) or not -tensor.dim() <= dim < tensor.dim():
                return None
            return None if statically_known_true(tensor.shape[dim] == 1) else dim % tensor.dim()

        return list(map(cut, args, self.args))


class Cut(NamedTuple):
    """How the results lie along one dim of the mesh."""

    dim: int
    size: Size  # of that dim in the whole


@dataclass(frozen=True)
class Plan:
    mesh: Any
    cuts: list[Cut | None]  # for each dim of the mesh; None where all is replicated

    def run(self, op: Callable[..., list[Tensor]], args: Sequence[Any]) -> list[Tensor]:
        return list(map(self._whole, op(*(self._shard(arg) if is_dtensor(arg) else arg for arg in args))))

    def _shard(self, tensor: Any) -> Tensor:
        pairs = zip(tensor.placements, self.cuts)
        gradient = [dtensors().Partial() if cut and placed.is_replicate() else placed for placed, cut in pairs]
        return tensor.to_local(grad_placements=gradient)

    def _whole(self, shard: Tensor) -> Tensor:
        sizes = dict(filter(None, self.cuts))  # not a multiple of the shard's, which may be the short last one
        shape = tuple(sizes.get(dim, size) for dim, size in enumerate(shard.shape))
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for dim in reversed(dim_order(shard)):
            strides[dim], step = step, step * shape[dim]
        placements = [placement(cut.dim if cut else None) for cut in self.cuts]
        return dtensors().DTensor.from_local(shard, self.mesh, placements, shape=shape, stride=tuple(strides))


def placement(dim: int | None) -> Any:
    return dtensors().Replicate() if dim is None else dtensors().Shard(dim)


def plan(splits: Iterable[Split], args: Sequence[Any]) -> Plan | str:
    """For an op's arguments as they are placed, or the reason why it cannot take them so."""
    tensors: dict[int, Any] = {index: arg for index, arg in enumerate(args) if isinstance(arg, Tensor)}
    for tensor in tensors.values():
        if not is_plain(part := local_part(tensor)):
            return f"no kernel takes a {type(part).__name__}"
    meshes = {tensor.device_mesh if is_dtensor(tensor) else None for tensor in tensors.values()}
    mesh = meshes.pop()
    if meshes or mesh is None or mesh.get_coordinate() is None:
        return "its tensors are not all DTensors on one mesh that holds this rank"

    rules: list[tuple[list[int | None], Cut | None]] = [([None] * len(args), None)]
    for split in splits:
        dims = split.dims_in(args)
        rules += [(dims, Cut(split.results, arg.shape[dim])) for arg, dim in zip(args, dims) if dim is not None][:1]
    cuts = []
    for placed in zip(*(tensor.placements for tensor in tensors.values())):
        fitting = [cut for dims, cut in rules if all(map(is_placed, placed, (dims[index] for index in tensors)))]
        if not fitting:
            return f"ranks would have to communicate: its inputs are placed as {', '.join(map(repr, placed))}"
        cuts.append(fitting[0])
    return Plan(mesh, cuts)


def is_placed(placed: Any, dim: int | None) -> bool:
    """Cut along this dim, or replicated for None. The strided kind of shard is not taken for a plain one."""
    wanted = placement(dim)
    return type(placed) is type(wanted) and placed == wanted
