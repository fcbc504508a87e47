"""Say what the backend would do, without doing it."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from vendorfuse import torch_compat as compat
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.report import Report, merge
from vendorfuse.lowering.availability import kernels_switched_off


def explain(
    model_or_fn: Callable[..., Any], target: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Report]:
    """Return a function that takes the model's arguments and returns a `Report`.

    The model runs once, in plain PyTorch. Given CPU inputs and a `target`, the report says what that
    target would do on its own device.
    """
    if not callable(model_or_fn):
        raise TypeError(f"explain needs a module or a function, not {type(model_or_fn).__name__}")
    model = compat.uncompiled(model_or_fn)
    chosen = {} if target is None else {"vendorfuse.target": target}
    ours = dataclasses.replace(parse({**(options or {}), **chosen}), dry_run=True)

    def run(*args: Any, **kwargs: Any) -> Report:
        compat.inductor(None, ours.inductor)  # rejects unknown options as a real compile would
        report = Report()

        def observe(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            merge(fuse(gm, ours), report)
            return gm.forward

        def call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return model(*args, **kwargs)

        # Dynamo keeps its compiles on the code object: give it one of ours, not the user's.
        fresh = types.FunctionType(call.__code__.replace(), call.__globals__)
        with compat.throwaway_compiles(), kernels_switched_off():
            torch.compile(fresh, backend=observe, dynamic=False)(model, args, kwargs)
        return report

    return run
