"""Walks over a node's arguments or results. Torch's pytree functions take several times as long."""

from collections.abc import Callable
from typing import Any

from vendorfuse.torch_compat.tensors import tree_map_only

_CONTAINERS = (tuple, list, dict)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _CONTAINERS):
        return [tree]
    return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]


def mapped(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """With each leaf of this kind changed."""
    if not isinstance(tree, _CONTAINERS):
        return change(tree) if isinstance(tree, kind) else tree
    if type(tree) in (tuple, list):
        return type(tree)([mapped(kind, change, part) for part in tree])
    if isinstance(tree, dict):
        return {key: mapped(kind, change, part) for key, part in tree.items()}
    return tree_map_only(kind, change, tree)
