"""Installed from a wheel and from git, in an environment that cannot see the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.project.test_package import COMPILE, GRADIENT_AT_ONE, INTERPRETER
from tests.support.observe import ROOT

pytestmark = pytest.mark.slow

MODEL = """
import torch

def build():
    return torch.nn.RMSNorm(1024), (torch.ones(4096, 1024),)
"""


def run(*command, cwd, **env):
    ours = ("VENDORFUSE_", "TRITON_INTERPRET", "PYTHONPATH", "GIT_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, as building writes into it."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "vendorfuse", copy / "vendorfuse", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def python(tmp_path):
    """It has links to the packages that the tests run with, but for vendorfuse and its entry points."""
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    own = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path).strip())
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "vendorfuse" not in package.name and package.suffix != ".pth" and package.name != "__pycache__":
            (own / package.name).symlink_to(package)
    return python


def from_a_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "..", ".", cwd=source)
    return next(source.parent.glob("vendorfuse-*.whl"))


def from_git(source):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--message", "Test"]:
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


# Only sm90's dump compiles the kernels, in a process of its own that must find the package too.
@pytest.mark.parametrize(("requirement", "target"), [(from_a_wheel, "sm90"), (from_git, "generic")])
def test_the_backend_and_the_command_line_work(requirement, target, source, python, tmp_path):
    run(python, "-m", "pip", "install", "--no-deps", requirement(source), cwd=tmp_path)
    shutil.rmtree(source)
    (home,) = (tmp_path / "venv").glob("lib/*/site-packages/vendorfuse")
    files = (
        {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}
        for folder in (home, ROOT / "vendorfuse")
    )
    assert next(files) == next(files)

    # The backend is named before the package is imported.
    out = run(python, "-c", COMPILE + "print(vendorfuse.__file__)", cwd=tmp_path, **INTERPRETER)
    results, imported = out.splitlines()
    gradient, _, (site,) = json.loads(results)
    assert gradient == pytest.approx(GRADIENT_AT_ONE, abs=1e-4) and site["kernel"] == "quick_gelu"
    assert Path(imported).parent == home

    (tmp_path / "model.py").write_text(MODEL)
    command = "dump", "model.py:build", "--target", target, "--expect-lowered", "rms_norm=1", "--out", "dump"
    run(python.with_name("vendorfuse"), *command, cwd=tmp_path)
    assert "rms_norm_forward" in (tmp_path / "dump/index.html").read_text()
    assert any((tmp_path / "dump").rglob("*.ptx")) == (target == "sm90")
