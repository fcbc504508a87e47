"""Say what the backend would do, without doing it."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from vendorfuse.compiler.options import Options, parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.report import build
from vendorfuse.compiler.report.dump import Change, Folder
from vendorfuse.compiler.report.model import Report, merge
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off
from vendorfuse.torch_compat.dynamo import snapshot, uncompiled
from vendorfuse.torch_compat.inductor import inductor_wrapper
from vendorfuse.torch_compat.patches.graph_break_log import graph_breaks
from vendorfuse.torch_compat.patches.meta_as_cpu import meta_as_cpu
from vendorfuse.torch_compat.patches.throwaway_compiles import throwaway_compiles
from vendorfuse.torch_compat.tensors import tree_leaves, tree_map_only, without_data


def explain(
    model_or_fn: Callable[..., Any],
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
) -> Callable[..., Report]:
    """Return a function that takes the model's arguments and returns a `Report`.

    The model runs once, in plain PyTorch. Given CPU or meta inputs and a `target`, the report says what
    that target would do on its own device. Code around a graph break that had been compiled compiles again later.
    """
    if not callable(model_or_fn):
        raise TypeError(f"explain needs a module or a function, not {type(model_or_fn).__name__}")
    model = uncompiled(model_or_fn)
    chosen = {} if target is None else {"vendorfuse.target": target}
    ours = parse({**(options or {}), **chosen})
    return lambda *args, **kwargs: dry_run(model, args, kwargs, ours, dynamic)


def dry_run(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, dynamic: bool,
    folder: Folder | None = None,
) -> Report:  # fmt: skip
    """Run the model once, and the pass on each of its graphs. Adds the graphs to the folder, if there is one."""
    inductor_wrapper(None, options.inductor)  # rejects unknown options as a real compile would
    options = dataclasses.replace(options, dry_run=True)
    report = Report()
    # Autocast passes meta tensors by, and attention is other ops on them. So they are traced as the CPU's.
    is_meta = _has_meta_tensors(model, args, kwargs)
    fake_mode = without_data()

    def observe(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if folder is None:
            found = fuse(gm, options)
        else:
            restore, change = snapshot(gm), Change(gm)
            found = fuse(gm, options, change)
            restore()
            folder.add(change, found)
        merge(found, report)

        def on_stand_ins(*inputs: Any) -> Any:
            with fake_mode:
                return gm.forward(*tree_map_only(torch.Tensor, fake_mode.from_tensor, inputs))

        return on_stand_ins if is_meta else gm.forward

    def call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # Dynamo keeps its compiles on the code object: give it one of ours, not the user's.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__)
    devices = meta_as_cpu() if is_meta else contextlib.nullcontext()
    with throwaway_compiles(), graph_breaks() as breaks, kernels_switched_off(), devices:
        torch.compile(fresh, backend=observe, dynamic=dynamic)(model, args, kwargs)
    report.graph_breaks = list(dict.fromkeys(build.graph_break(*found) for found in breaks))
    return report


def _has_meta_tensors(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    return any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves((args, kwargs, weights)))
