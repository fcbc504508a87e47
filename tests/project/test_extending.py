"""The changes that docs/extending.md shows, applied to a copy of the package."""

import re
import shutil

import pytest

from tests.support.observe import ROOT, run_python
from tests.support.pages import PAGES

DIFFS = re.findall(r"```diff\n--- (.*?)\n(.*?)```", PAGES[ROOT / "docs/extending.md"], re.DOTALL)
USES = """
import sys

sys.path.insert(0, sys.argv[1])
import tests.conftest
import torch.nn.functional as F

from tests.support.compare import BF16, rand
from tests.support.observe import check_fused
from vendorfuse.cli.main import main

x, weight = rand(40, 64, dtype=BF16), rand(48, 64, dtype=BF16, scale=0.4)
check_fused(lambda x, weight: F.hardswish(F.linear(x, weight)), "linear", x, weight, grad=True)
check_fused(lambda x: F.relu(x.t()) ** 2, "squared_relu", x, inductor=True)
sys.exit(main(["check", "--only", "squared_relu"]))
"""


def apply(diff, file):
    """Added lines go after the line of context above them."""
    text = file.read_text() if file.exists() else ""
    for context, added in re.findall(r"^(?: (.*\n))?((?:\+.*\n)+)", diff, re.MULTILINE):
        assert not context or text.count(context) == 1, context
        text = text.replace(context, context + re.sub(r"(?m)^\+", "", added))
    file.write_text(text)


@pytest.mark.slow
def test_the_exercises_work(tmp_path):
    shutil.copytree(ROOT / "vendorfuse", tmp_path / "vendorfuse")
    for name, diff in DIFFS:
        apply(diff, tmp_path / name)
    out, _ = run_python("-c", USES, tmp_path)
    assert re.search(r"\b([1-9]\d*) of \1 right", out), out
