"""The pages of the manual, and the code in them."""

import re

from observe import ROOT

PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[ROOT / page], re.DOTALL)
