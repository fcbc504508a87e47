"""Torch's pytree functions, with a short cut for the plain containers that nearly all of a graph's arguments are."""

from collections.abc import Callable
from typing import Any

import torch

from vendorfuse.torch_compat import tree_leaves, tree_map_only

_ATOMS = (torch.Tensor, int, float, str, type(None), torch.dtype)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, _ATOMS):
        return [tree]
    if type(tree) in (tuple, list, dict):
        return [leaf for part in (tree.values() if type(tree) is dict else tree) for leaf in leaves(part)]
    return tree_leaves(tree)


def mapped(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """With each leaf of this kind changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, _ATOMS):
        return tree
    if type(tree) in (tuple, list):
        return type(tree)(mapped(kind, change, part) for part in tree)
    if type(tree) is dict:
        return {key: mapped(kind, change, part) for key, part in tree.items()}
    return tree_map_only(kind, change, tree)
