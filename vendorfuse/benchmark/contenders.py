"""The contenders: each way to run a model that the benchmark compares."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.benchmark.models import Workload
from vendorfuse.benchmark.step import Call, Results, Step, copied
from vendorfuse.compiler.backend import backend
from vendorfuse.torch_compat.inductor import inductor_wrapper, mode_options

EAGER = ("eager", "liger")  # the contenders that compile nothing
EXTRAS = ("max-autotune", "coordinate-descent", "liger", "liger+inductor")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def check_installed(extras: tuple[str, ...]) -> None:
    if any("liger" in name for name in extras) and importlib.util.find_spec("liger_kernel") is None:
        raise UsageError("Liger's columns need the package liger-kernel, which is not installed")


def compilers(extras: tuple[str, ...]) -> list[str]:
    return [name for name in ("vendorfuse", "inductor", *extras) if name not in EAGER]


def make(name: str, workload: Workload, mode: str, dynamic: bool) -> Call:
    """All share the weights and the inputs. Nothing is compiled until the first call."""

    def options() -> dict[str, Any]:
        own: dict[str, dict[str, Any]] = {
            "vendorfuse": {"vendorfuse.strict": True},  # or a failure would time Inductor under our name
            "max-autotune": mode_options("max-autotune-no-cudagraphs"),
            "coordinate-descent": {"coordinate_descent_tuning": True},
        }
        merged = mode_options(mode) | own.get(name, {})
        if name in own and merged == mode_options(mode):
            raise UsageError(f"{name} is left out: in the mode {mode} it is the same as inductor")
        return merged

    def compiled(model: Any) -> Any:
        if workload.tokens:  # transformers copies the settings, so the backend goes by its name
            settings = {"backend": "vendorfuse" if name == "vendorfuse" else "inductor", "options": options()}
            # Not False: a sliding window counts its tokens in Python, and each count would compile.
            return model.contender(None if name in EAGER else settings | {"dynamic": dynamic or None})
        if name in EAGER:
            return model
        if name == "liger+inductor":  # a backend of its own, or Dynamo would give its graph breaks to inductor too
            return torch.compile(model, backend=functools.partial(inductor_wrapper(None, options())), dynamic=dynamic)
        compiler: Any = backend if name == "vendorfuse" else "inductor"
        return torch.compile(model, backend=compiler, options=options(), dynamic=dynamic)

    if "liger" not in name:
        return Step(workload, compiled(workload.model))
    if workload.tokens:
        raise UsageError(f"{name} is left out: it has no generate phase")
    model = copied(workload, lambda tensor: tensor).model
    patches = list(_apply_liger(model, compiles=name not in EAGER))
    step = Step(workload, compiled(model))

    def patched() -> Results:
        for namespace, _, ligers in patches:
            namespace.update(ligers)
        try:
            return step()
        finally:
            for namespace, originals, _ in patches:
                namespace.update(originals)

    return patched


def _apply_liger(model: Any, compiles: bool) -> Iterator[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Liger also replaces functions in transformers' modules, which the other contenders must not see.

    Puts those back, and gives for each module its namespace, the originals and Liger's.
    """
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise LookupError(f"Liger has no patches for {kind}")
    spaces = [vars(sys.modules[name]) for name in {type(module).__module__ for module in model.modules()}]
    before = [dict(namespace) for namespace in spaces]
    apply, loss = MODEL_TYPE_TO_APPLY_LIGER_FN[kind], "fused_linear_cross_entropy"
    # Compiled, Liger 0.8.7's loss gives wrong values, or an illegal access.
    apply(model=model, **({loss: False} if compiles and loss in inspect.signature(apply).parameters else {}))
    for namespace, old in zip(spaces, before):
        if originals := {name: value for name, value in old.items() if namespace[name] is not value}:
            yield namespace, originals, {name: namespace[name] for name in originals}
            namespace.update(originals)
