"""The files of a dump."""

import difflib
import functools
import json
import os
import re
import shutil
import warnings
from pathlib import Path

import torch
from tabulate import tabulate

from vendorfuse.compiler import tables
from vendorfuse.compiler.dump import assembly, dot, page
from vendorfuse.compiler.dump.change import Change
from vendorfuse.compiler.options import Options
from vendorfuse.compiler.report import Report, merge
from vendorfuse.lowering.offline import Binary


class Folder:
    """A folder for each graph, beside the report and the page for them all. Replaces an earlier dump."""

    def __init__(self, path: Path) -> None:
        self.path, self.report = path, Report()
        self._graphs: list[str] = []  # as HTML
        self._builder = assembly.Builder()
        path.mkdir(parents=True, exist_ok=True)
        for old in list(path.glob("graph_*/changes.diff")):
            if re.fullmatch(r"graph_\d+", old.parent.name):
                shutil.rmtree(old.parent)

    def add(self, change: Change, report: Report) -> None:
        name = f"graph_{len(self._graphs)}"
        before, after = change.before.code, change.after.code
        diff = "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), "before.py", "after.py"))
        files = {"before.py": before, "after.py": after, "changes.diff": diff}
        files |= {"before.dot": dot.render(change.before), "after.dot": dot.render(change.after)}

        kernels = self._builder.kernels(report.sites)
        usage = assembly.table(kernels)
        for kernel in kernels:
            files["kernels/usage.txt"] = tabulate(usage.rows, usage.headers) + "\n"
            files[f"kernels/{kernel.launch.kernel}.py"] = assembly.source(kernel.launch)
            if isinstance(kernel.built, Binary):
                files[f"kernels/{kernel.name}.{kernel.built.language}"] = kernel.built.assembly
        self._write(self.path / name, files)
        self._graphs.append(page.graph(name, change, report, usage))
        merge(report, self.report)

    def summarise(self, report: Report, title: str) -> None:
        files = {
            "report.json": json.dumps(report.to_dict(), indent=1) + "\n",
            "report.txt": tables.text(report, detailed=True) + "\n",
            "index.html": page.whole(title, report, self._graphs),
        }
        self._write(self.path, files)

    @staticmethod
    def _write(folder: Path, files: dict[str, str]) -> None:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


_folder_at = functools.cache(Folder)


def write(change: Change, report: Report, options: Options) -> None:
    """Add a running program's graph to the folder that the options name. A failure does not stop the program."""
    path = Path(options.dump)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_distributed else os.environ.get("RANK")
    if any(decision.reason is None for decision in change.decisions) and not any(s.kernel for s in report.sites):
        change.undo()
    try:
        folder = _folder_at(path if rank is None else path / f"rank_{rank}")
        folder.add(change, report)
        folder.summarise(folder.report, folder.path.name)
    except Exception as error:
        if options.strict:
            raise
        warnings.warn(f"vendorfuse cannot write its dump to {path}: {error}", stacklevel=2)
