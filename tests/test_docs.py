"""The docs' examples run, and their links lead somewhere.

The examples of guide.md, cli.md and targets.md are run in test_recipes.py, test_dump.py and test_targets.py, and every
page's commands in test_commands.py.
"""

import re

import pytest
import torch

from compare import DEVICE
from observe import launches
from pages import PAGES, examples


def test_no_example_is_left_out():
    counts = {path.name: len(examples(path)) for path in PAGES if examples(path)}
    assert counts == {"README.md": 1, "api.md": 2, "cli.md": 1, "guide.md": 10, "targets.md": 1}


@pytest.mark.parametrize("example", examples("docs/api.md"), ids=["reports", "direct ops"])
def test_api_example(example):
    exec(example, {})


def test_the_readme_compiles_a_model():
    model, x = torch.nn.RMSNorm(64, device=DEVICE), torch.randn(4, 64, device=DEVICE)
    scope = {"torch": torch, "model": model}
    exec(examples("README.md")[0], scope)
    with launches() as ran:
        torch.testing.assert_close(scope["model"](x), model(x))
    assert ran["rms_norm_forward"] == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
