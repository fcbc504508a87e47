"""What counts as a norm or as attention: by the names of functions and modules, not by the matcher's means."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

SDPA = "scaled_dot_product_attention"
MULTI_HEAD = "multi_head_attention_forward"

_FUNCTIONS = {"layer_norm": "norm", "rms_norm": "norm", SDPA: "attention", MULTI_HEAD: "attention"}
# Written out, each is known by one step in a module with such a name.
_STEPS = {
    "norm": ("mean", "sum", "var", "std", "var_mean", "norm", "linalg_norm", "linalg_vector_norm", "normalize"),
    "attention": ("softmax",),
    "quick_gelu": ("sigmoid",),
}
_NAMES = {
    "attention": r"Attention|Attn",
    "norm": r"(?<!Batch)(?<!Group)(?<!Instance)Norm(?![a-z])",
    "quick_gelu": r"QuickGELU",
}


@functools.cache
def kind_of_module(cls: type | None) -> str | None:
    if cls is None or re.search("Deformable(Multiscale)?Attention", cls.__name__):  # which has no scores of keys
        return None
    if issubclass(cls, (nn.LayerNorm, nn.RMSNorm)):
        return "norm"
    return next((kind for kind, names in _NAMES.items() if re.search(names, cls.__name__)), None)


def kind_of_call(function: str, module: type | None) -> str | None:
    """`module` is the innermost one that is running."""
    kind = kind_of_module(module)
    return _FUNCTIONS.get(function, kind if kind and function in _STEPS[kind] else None)


class Census(TorchFunctionMode):
    """The calls of each kind in an eager run."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.entered: set[type] = set()
        self._running: list[tuple[type | None, set[str]]] = [(None, set())]

    def of(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """Returns the model's output."""
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with self:
                return model(**inputs)

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.entered.add(type(module))
        self._running.append((type(module), set()))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, (module, seen) = getattr(func, "__name__", ""), self._running[-1]
        kind = kind_of_call(name, module)
        if kind and (not torch.is_tensor(result) or result.numel()):  # a branch may get no token
            self.calls[kind] += kind != "norm" or name in _FUNCTIONS or kind not in seen  # a LayerNorm has two means
            seen.add(kind)
        return result
