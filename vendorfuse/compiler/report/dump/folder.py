"""What a dump holds, and which folder a process writes it to."""

import contextlib
import difflib
import functools
import itertools
import json
import os
import warnings
from pathlib import Path

import filelock
import torch
from tabulate import tabulate

from vendorfuse import env
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.report import text as report_text
from vendorfuse.compiler.report.dump import assembly, dot, page
from vendorfuse.compiler.report.dump.change import Change
from vendorfuse.compiler.report.dump.files import CannotWrite, Files
from vendorfuse.compiler.report.model import Report, merge
from vendorfuse.lowering.runtime.offline import Binary

_LOCK = ".vendorfuse-lock"
_IN_EVERY_DUMP = [
    "index.html",
    "report.json",
    "report.txt",
    *(f"graph_0/{name}" for name in ("changes.diff", "before.py", "after.py", "before.dot", "after.dot")),
]


class Folder:
    """A folder for each graph, beside the report and the page for them all. Replaces an earlier dump."""

    def __init__(self, path: Path) -> None:
        self.path, self.report = path, Report()
        self._graphs: list[str] = []  # as HTML
        self._builder = assembly.Builder()
        self._files = Files(path)
        self._files.start(_IN_EVERY_DUMP)

    def add(self, change: Change, report: Report) -> None:
        name = f"graph_{len(self._graphs)}"
        before, after = change.before.code, change.after.code
        diff = "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), "before.py", "after.py"))
        files = {"changes.diff": diff, "before.py": before, "after.py": after}
        files |= {"before.dot": dot.render(change.before), "after.dot": dot.render(change.after)}

        kernels = self._builder.kernels(report.sites)
        usage = assembly.table(kernels)
        for kernel in kernels:
            files["kernels/usage.txt"] = tabulate(usage.rows, usage.headers) + "\n"
            files[f"kernels/{kernel.launch.kernel}.py"] = assembly.source(kernel.launch)
            if isinstance(kernel.built, Binary):
                files[f"kernels/{kernel.name}.{kernel.built.language}"] = kernel.built.assembly
        self._files.write({f"{name}/{file}": text for file, text in files.items()})
        self._graphs.append(page.graph(name, change, report, usage))
        merge(report, self.report)

    def summarise(self, report: Report, title: str) -> None:
        files = {
            "report.json": json.dumps(report.to_dict(), indent=1) + "\n",
            "report.txt": report_text.text(report.to_dict(), detailed=True) + "\n",
            "index.html": page.whole(title, report, self._graphs),
        }
        self._files.write(files)


@functools.cache
def _claim(path: Path, process: int) -> tuple[Folder, filelock.BaseFileLock]:
    """The folder or, while another process writes there, the first free `process_N` in it. Held until exit.

    Threads share it: Dynamo lets one compile at a time.
    """
    for number in itertools.count():
        own = path / f"process_{number}" if number else path
        own.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(own / _LOCK, thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0)
            break
    return Folder(own), lock


def write(change: Change, report: Report, options: Options) -> None:
    """Add a running program's graph to the folder that the options name. A failure does not stop the program."""
    path = Path(options.dump)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_distributed else env.rank()
    if any(decision.reason is None for decision in change.decisions) and not any(s.kernel for s in report.sites):
        change.undo()
    try:
        folder, _ = _claim(path if rank is None else path / f"rank_{rank}", os.getpid())
        folder.add(change, report)
        folder.summarise(folder.report, folder.path.name)
    except Exception as error:
        if options.strict:
            raise
        cause = error.__cause__ if isinstance(error, CannotWrite) else error
        warnings.warn(f"vendorfuse cannot write its dump to {path}: {cause}", stacklevel=2)
