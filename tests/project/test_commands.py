"""Every command in the docs runs whole, as it is typed there, unless `NOT_RUN` says why it cannot."""

import argparse
import importlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.observe import ROOT
from tests.support.pages import PAGES, commands, commands_in, examples

GPU = "it needs a GPU"
LONG = "it would take too much of CI's time, so CI runs a sample of the same cases"
INSTALLS = "it would change the environment, or download torch again; test_installed.py installs into one of its own"

# The arguments of these are still checked.
NOT_RUN = {
    "python -m bench.decode": GPU,
    "python -m bench.micro.gemm_steps": GPU,
    "python -m bench.models --seconds 0.4 --json models.json": GPU,
    "python -m bench.operators --json operators.json": GPU,
    "vendorfuse bench llama-3.2-1b --phase decode": "without a GPU it would compile a billion weights' model to C++",
    "python -m tests.scripts.memcheck": GPU,
    "pytest -m exhaustive tests/integration/test_endurance.py": GPU,
    "make test-smoke VENV=.venv-2.9 TORCH='torch==2.9.*'": "CI runs it with a temporary folder for VENV",
    "make test-all": LONG,
    "make test-compilers": LONG,
    "make test-targets": LONG,
    "pip install .": INSTALLS,
    'pip install ".[bench]" liger-kernel': INSTALLS,
    'pip install ".[transformers]"': INSTALLS,
}
RUN_BY_CI_ITSELF = set((ROOT / ".ci/run").read_text().splitlines())
RUN_HERE = [command for command in commands() if command not in NOT_RUN.keys() | RUN_BY_CI_ITSELF]

# What a command that starts so must print. A fallback to Inductor would exit with 0 too.
PRINTS = {
    "vendorfuse check": r"\b([1-9]\d*) of \1 right",
    "vendorfuse dump": r"[1-9]\d* lowered",
    "torchrun": r"(?s)rms_norm_forward.*The losses match eager",
}
# Two ranks meet on a free local port, and on the CPU, as a machine may have only one GPU.
TORCHRUN = {
    "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0", "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": "",
}  # fmt: skip


def test_commands_are_found_wherever_a_page_shows_them():
    page = """
Run `vendorfuse check
--json`, or `A=1 pytest -q`. See `vendorfuse dump`, `vendorfuse dump MODEL` and `vendorfuse.force`.

```sh
# a comment
git status \\
    --short  # another
```

```text
$ vendorfuse dump "a.py:b"
vendorfuse found nothing
```

```
vendorfuse check [--json]
vendorfuse/
make lint
```
"""
    assert commands_in(page) == [
        "vendorfuse check --json", "A=1 pytest -q", "git status --short", 'vendorfuse dump "a.py:b"', "make lint",
    ]  # fmt: skip


def test_each_exception_is_still_in_the_docs():
    assert not NOT_RUN.keys() - commands()


# Running


def shell(command, folder, **variables):
    """As in a new terminal, with the tests' environment activated."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("VENDORFUSE_", "TRITON_INTERPRET", "PYTEST_"))}
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}", "PYTHONPATH": str(folder), **variables}
    bash = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(bash, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A copy, because commands write files."""
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", *ignored))


def example_with(text):
    return next(code for page in PAGES for code in examples(page) if text in code)


def save_the_readers_code(command, folder):
    """The model in `file.py:function`, and the package that adds a target, as the docs write them."""
    for file, function in re.findall(r"(\w+\.py):(\w+)", command):
        (folder / file).write_text(example_with(f"def {function}("))
    for group, name, module, value in re.findall(
        r'entry-points\."(.*)"]\n(\w+) = "(\w+):(\w+)"', "".join(PAGES.values())
    ):
        if name in shlex.split(command):
            (folder / f"{module}.py").write_text(example_with(f"\n{value} = "))
            (info := folder / f"{name}-1.0.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
            (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}:{value}\n")


@pytest.mark.slow
@pytest.mark.parametrize("command", RUN_HERE)
def test_a_command_runs(command, clone):
    assert not command.startswith(("make ", "pip ")), "put it in .ci/run, or in NOT_RUN with the reason"
    save_the_readers_code(command, clone)
    out = shell(command, clone, **(TORCHRUN if command.startswith("torchrun") else {}))
    for start, expected in PRINTS.items():
        if command.startswith(start) and not {"--json", "--help"} & set(command.split()):
            assert re.search(expected, out), out


# Only parsing


class ParsedError(BaseException):
    """Stops a program once it has read its arguments."""


def check_python(module, arguments):
    spec = importlib.util.find_spec(module)
    assert spec
    if spec.submodule_search_locations:  # `python -m` runs a package's __main__
        module += ".__main__"
    if not arguments:
        return

    def parse(parser, _=None):
        _, unknown = parser.parse_known_args(arguments)
        raise ParsedError(*unknown)

    parsers = mock.patch.multiple(argparse.ArgumentParser, parse_args=parse, parse_intermixed_args=parse)
    main = importlib.import_module(module).main
    with parsers, pytest.raises(ParsedError) as parsed:
        main()
    assert not parsed.value.args


def check_make(arguments):
    defined = re.findall(r"^([\w-]+)(?::| \?=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {argument.partition("=")[0] for argument in arguments} <= set(defined)


def check_pip(command):
    shell(f"{command} --help", ROOT)  # pip reads the options in order, and stops at a bad one
    extras = re.search(r"optional-dependencies]\n(.*?)\n\[", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    for names in re.findall(r"\[(.*?)]", command):
        assert set(names.split(",")) <= set(re.findall(r"^(\w+) =", extras, re.MULTILINE))


@pytest.mark.parametrize("command", [pytest.param(c, marks=[pytest.mark.slow] * ("pytest " in c)) for c in NOT_RUN])
def test_a_command_that_is_not_run_parses(command):
    match shlex.split(re.sub(r"^(\w+=\S+ +)*", "", command)):
        case ["vendorfuse", *arguments]:
            check_python("vendorfuse.cli.main", arguments)
        case ["python", "-m", module, *arguments]:
            check_python(module, arguments)
        case ["python", file, *arguments]:
            check_python(file.removesuffix(".py").replace("/", "."), arguments)
        case ["make", *arguments]:
            check_make(arguments)
        case ["pip", *_]:
            check_pip(command)
        case ["pytest", *_]:
            shell(f"{command} --collect-only", ROOT)
        case _:
            pytest.fail("this test does not know how to check that program's arguments")
