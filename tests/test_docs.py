"""The docs' examples run."""

import re

import pytest

from observe import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("index", [0, 1])
def test_api_example(index):
    assert len(EXAMPLES) == 2
    exec(EXAMPLES[index], {})
