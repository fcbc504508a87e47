"""The docs' examples run, their commands parse, and their links lead somewhere.

The examples of cli.md and targets.md are run in test_dump.py and test_targets.py.
"""

import argparse
import importlib
import re
import shlex
from unittest import mock

import pytest
import torch

import vendorfuse
from compare import DEVICE
from models import MODELS
from observe import ROOT, launches, lowered
from vendorfuse.cli.main import main

PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[ROOT / page], re.DOTALL)


def test_no_example_is_left_out():
    counts = {path.name: len(examples(path)) for path in PAGES if examples(path)}
    assert counts == {"README.md": 2, "api.md": 2, "cli.md": 1, "targets.md": 1}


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


@pytest.mark.slow
def test_the_readme_generates():
    import transformers

    model = MODELS["llama"]().to(DEVICE).eval()
    model.generation_config.update(max_new_tokens=3, min_new_tokens=3, use_cache=True)
    scope = {"transformers": transformers, "model": model, "inputs": {"input_ids": torch.ones(1, 4).long().to(DEVICE)}}
    with (
        mock.patch.object(transformers.CompileConfig, "_compile_all_devices", True),  # or it skips a CPU
        vendorfuse.record() as report,
        launches() as ran,
    ):
        exec(examples("README.md")[1], scope)
    assert ran["linear_decode"] and "rms_norm+linear" in lowered(report)


def commands():
    code = "\n".join(block for text in PAGES.values() for block in re.findall(r"```(?:sh|bash)?\n(.*?)```", text, re.S))
    found = re.findall(r"^(?:vendorfuse |python -m bench\.)[^\[\n]*$", code, re.MULTILINE)
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in found})


@pytest.mark.parametrize("command", commands())
def test_a_command_parses(command):
    class ParsedError(BaseException):
        pass

    def parse(parser, _=None):
        _, unknown = parser.parse_known_args(argv)
        raise ParsedError(*unknown)

    words = shlex.split(command)
    run, argv = (main, words[1:]) if words[0] == "vendorfuse" else (importlib.import_module(words[2]).main, words[3:])
    parsers = mock.patch.multiple(argparse.ArgumentParser, parse_args=parse, parse_intermixed_args=parse)
    with parsers, pytest.raises(ParsedError) as parsed:
        run()
    assert not parsed.value.args


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
