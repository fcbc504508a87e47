"""The source of the launched kernels and, where the target compiles offline, their assembly."""

import ast
import importlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass

from vendorfuse.compiler.report import text as report_text
from vendorfuse.compiler.report.model import Site
from vendorfuse.lowering import targets
from vendorfuse.lowering.runtime import offline
from vendorfuse.lowering.runtime.recording import LaunchRecord


@dataclass(frozen=True)
class Kernel:
    """A kernel with one set of types and constants."""

    name: str  # of its file, less the suffix
    target: str
    launch: LaunchRecord
    built: offline.Binary | offline.Failure


class Builder:
    """Compiles each distinct launch once, however many graphs make it."""

    def __init__(self) -> None:
        self._built: dict[tuple[str, str], Kernel] = {}

    def kernels(self, sites: Iterable[Site]) -> list[Kernel]:
        wanted = {(site.target, repr(launch)): launch for site in sites for launch in site.launches}
        for target in dict.fromkeys(target for target, _ in wanted):
            new = {key: launch for key, launch in wanted.items() if key[0] == target and key not in self._built}
            gpu = targets.named(target).offline
            absent = offline.Failure(f"the {target} target does not compile offline")
            results = offline.build(list(new.values()), gpu) if gpu else [absent] * len(new)
            for (key, launch), built in zip(new.items(), results):
                self._built[key] = Kernel(f"{launch.kernel}_{len(self._built)}", target, launch, built)
        return [self._built[key] for key in wanted]


def table(kernels: Iterable[Kernel]) -> report_text.Table:
    rows: list[tuple[str, ...]] = []
    for kernel in kernels:
        built = kernel.built
        if isinstance(built, offline.Binary):
            usage = (
                str(built.registers),
                str(built.spilled_bytes),
                str(built.shared_bytes),
                f"{kernel.name}.{built.language}",
            )
        else:
            usage = "", "", "", built.reason
        rows.append((kernel.launch.kernel, kernel.target, report_text.settings(vars(kernel.launch)), *usage))
    headers = ["kernel", "target", "launch", "registers", "spilled bytes", "shared bytes", "assembly"]
    return report_text.Table("Kernels", headers, rows)


def source(launch: LaunchRecord) -> str:
    """The kernel, then every function of its package that it calls."""
    package = launch.module.partition(".")[0]
    functions = [getattr(importlib.import_module(launch.module), launch.kernel).fn]
    for function in functions:
        for node in ast.walk(ast.parse(inspect.getsource(function))):
            called = getattr(function.__globals__.get(getattr(node, "id", "")), "fn", None)
            if inspect.isfunction(called) and called.__module__.startswith(package) and called not in functions:
                functions.append(called)
    return "\n\n".join(f"# {function.__module__}\n{inspect.getsource(function)}" for function in functions)
