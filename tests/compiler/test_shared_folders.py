"""Dump folders that are shared, damaged, read-only, or left by a killed process."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import filelock
import pytest
import torch

from tests.support.compare import build, rand
from tests.support.formulas import quick_gelu
from tests.support.observe import ROOT
from vendorfuse.compiler.report.dump import folder

NO_ASSEMBLY = {"vendorfuse.target": "generic"}  # which spares a process of Triton's compiler


@pytest.fixture
def dump(tmp_path, monkeypatch):
    """Compile one graph, as a new process would, and return the files that are then in the folder."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *args, **kwargs: gm.forward)

    def run():
        torch.compiler.reset()
        build(quick_gelu, options={"vendorfuse.dump": tmp_path, **NO_ASSEMBLY})(rand(4, 8))
        folder._claim(tmp_path, os.getpid())[1].release()
        folder._claim.cache_clear()
        return {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}

    return run


def test_a_folder_that_another_process_holds_is_left_to_it(dump, tmp_path):
    theirs = dump()
    (tmp_path / "graph_0/after.py").write_text("theirs")
    with filelock.FileLock(tmp_path / ".vendorfuse-lock"):
        assert {f"process_1/{name}" for name in theirs - {".vendorfuse-lock"}} <= dump()
    assert (tmp_path / "graph_0/after.py").read_text() == "theirs"


@pytest.mark.slow
def test_a_writer_is_killed(dump, tmp_path):
    """In the middle of its second graph, and holding the folder."""
    script = f"""
import os, pathlib, signal, torch, torch._inductor.compile_fx
torch._inductor.compile_fx.compile_fx = lambda gm, *args, **kwargs: gm.forward
write = pathlib.Path.write_text
def dying(path, text, **options):
    write(path, text[: len(text) // 2] if (is_last := "graph_1/after.py" in str(path)) else text, **options)
    if is_last:
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_text = dying
for fn in (lambda x: x.sin(), lambda x: x.cos()):
    torch.compile(fn, backend="vendorfuse", options={{"vendorfuse.dump": {str(tmp_path)!r}}})(torch.ones(2))
"""
    clean = dump()
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    assert json.loads((tmp_path / "report.json").read_text())["sites"] == []
    assert (tmp_path / "graph_1/before.py").exists() and not (tmp_path / "graph_1/after.py").exists()
    assert dump() == clean


def test_the_option_leaves_a_users_files_alone(dump, tmp_path):
    for name in ("index.html", ".lock"):
        (tmp_path / name).write_text("mine")
    options = {"vendorfuse.dump": tmp_path, "vendorfuse.strict": False, **NO_ASSEMBLY}
    with pytest.warns(UserWarning, match="index.html would be overwritten"):
        build(quick_gelu, options=options)(rand(4, 8))
    assert [(tmp_path / name).read_text() for name in ("index.html", ".lock")] == ["mine"] * 2


def test_a_damaged_dump_is_replaced(dump, tmp_path):
    clean = dump()
    for name in clean:
        (tmp_path / name).write_bytes(b"\xff" * 9)
    assert dump() == clean and json.loads((tmp_path / "report.json").read_text())["sites"]


@contextlib.contextmanager
def read_only(root):
    """Even for the superuser, whom permissions do not stop."""
    roots = [str(root)]

    def refuse(event, args):
        writes = args[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event == "os.mkdir"
        if roots and writes and str(args[0]).startswith(roots[0]):
            raise PermissionError(13, "Permission denied", str(args[0]))

    sys.addaudithook(refuse)
    try:
        yield
    finally:
        roots.clear()  # a hook cannot be removed
