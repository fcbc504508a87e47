"""The docs' examples run, and their links lead somewhere.

The examples of guide.md, cli.md and targets.md are run in test_recipes.py, test_dump.py and test_targets.py, and every
page's commands in test_commands.py.
"""

import inspect
import re

import pytest
import torch

import vendorfuse
from tests.support.compare import DEVICE
from tests.support.observe import ROOT, launches, lowered
from tests.support.pages import PAGES, examples

# The arguments of the functions in patterns.md, by name, at Llama-3.2-1B's sizes.
SHAPES = {
    "x": (8192, 2048),
    "residual": (8192, 2048),
    "gate": (8192, 2048),
    "token": (1, 2048),
    "weight": (2048,),
    "bias": (2048,),
    "gate_matrix": (8192, 2048),
    "up_matrix": (8192, 2048),
    "heads": (8, 32, 1024, 64),
    "head_weight": (64,),
    "cos": (1024, 64),
    "sin": (1024, 64),
    "q": (1, 32, 1, 64),
    **dict.fromkeys(("k", "v"), (1, 8, 1, 64)),
    **dict.fromkeys(("keys", "values"), (1, 8, 2048, 64)),
    "position": (1,),
    "mask": (1, 2048),
    "codes": (8192, 2048),
    "scales": (8192,),
    **dict.fromkeys(("sample_gate", "scale", "shift"), (1, 2048)),
    "text": (1, 24, 512, 64),
    "image": (1, 24, 4096, 64),
    "a": (16, 2048),
    "b": (8192, 16),
    "logits": (1, 128),
    "ups": (128, 768, 2048),
    "downs": (128, 2048, 768),
}
DTYPES = {"position": torch.int64, "mask": torch.bool, "codes": torch.int8}
PATTERN_EXAMPLES = examples("docs/patterns.md")
PUBLIC = (ROOT / "tests/project/public.txt").read_text()


def name_and_claim(example):
    """A pattern's example is a function, with a comment that names its site."""
    return re.search(r"def (\w+)\(.*\):  # (.*)", example).groups()


def test_no_example_is_left_out():
    run_here_or_elsewhere = {"README.md": 1, "api.md": 3, "cli.md": 1, "guide.md": 10, "targets.md": 1}
    counts = {path.name: len(examples(path)) for path in PAGES if examples(path)}
    assert counts == run_here_or_elsewhere | {"patterns.md": len(PATTERN_EXAMPLES)}


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize("example", PATTERN_EXAMPLES, ids=lambda example: name_and_claim(example)[0])
def test_a_patterns_example_does_what_its_comment_says(example):
    name, claim = name_and_claim(example)
    scope = {}
    exec(PATTERN_EXAMPLES[0], scope)  # it has the page's imports
    exec(example, scope)
    names = inspect.signature(scope[name]).parameters
    arguments = [torch.empty(SHAPES[name], dtype=DTYPES.get(name, torch.bfloat16), device="meta") for name in names]
    report = vendorfuse.explain(scope[name], "sm90")(*arguments)
    if claim == "near miss":
        assert report.near_misses and not report.sites, report
    else:
        assert lowered(report) == [claim], report


def test_every_pattern_has_an_example():
    shown = {pattern for example in PATTERN_EXAMPLES for pattern in name_and_claim(example)[1].split("+")}
    patterns = set(re.findall(r"^pattern (\w+)", PUBLIC, re.MULTILINE))
    assert patterns and patterns <= shown


@pytest.mark.parametrize(
    "line",
    [r"option ([\w.]+)", r"variable (\w+)", r"target (\w+)", r"flag \w+ (--[\w-]+)", r"api vendorfuse\.ops\.(\w+)"],
)
def test_public_names_are_documented(line):
    names = set(re.findall(f"^{line}", PUBLIC, re.MULTILINE))
    shown = set(re.findall(r"`([\w.-]+)", "".join(PAGES.values())))
    assert names and not names - shown


@pytest.mark.parametrize("example", examples("docs/api.md"), ids=["options", "reports", "functional API"])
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
