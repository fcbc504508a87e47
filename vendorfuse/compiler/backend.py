"""`torch.compile(backend="vendorfuse")`: our pass, then Inductor."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from vendorfuse import torch_compat as compat
from vendorfuse.compiler import caches, dump
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import Options, parse
from vendorfuse.compiler.report import Report, publish
from vendorfuse.lowering import availability, targets


class Backend:
    __name__ = "vendorfuse"

    def __init__(self) -> None:
        self._inductors: list[Any] = []

    def __call__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours = parse(options)
        inductor = self._inductor(inputs, mode, ours)

        restore = compat.snapshot(gm)
        change = dump.Change(gm) if ours.dump else None
        report = None
        try:
            report = fuse(gm, ours, change)
            compiled = caches.despite_damage(lambda: inductor(gm, inputs))
        except Exception as error:
            untouched = report is not None and not any(site.kernel for site in report.sites)
            if ours.strict or untouched or compat.is_dynamo_signal(error):
                raise
            restore()
            compiled = inductor(gm, inputs)  # if this raises too, the fault was not ours
            report = _after_failure(report or Report(), error)
        compat.forget_specialised_floats()
        publish(report)
        if change:
            dump.write(change, report, ours)
        return compiled

    def _inductor(self, inputs: Sequence[Any], mode: str | None, ours: Options) -> Callable[..., Any]:
        """What compiles the rest of the graph. Where a stack has no Inductor, the rest runs eagerly."""
        devices = {value.device for value in inputs if isinstance(value, torch.Tensor)}
        if not all(availability.has_inductor(targets.choose(ours.target, device), device) for device in devices):
            return compat.aot_eager
        inductor = compat.inductor(mode, ours.inductor)
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        return inductor

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to release CUDA graphs."""
        while self._inductors:
            self._inductors.pop().reset()


def _after_failure(report: Report, error: Exception) -> Report:
    reason = f"vendorfuse failed with {type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    warnings.warn(
        f"{reason}. The graph went to Inductor. Please report the traceback that VENDORFUSE_STRICT=1 gives.",
        stacklevel=2,
    )
    return report.fallen_back(reason)


backend = Backend()
