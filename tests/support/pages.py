"""The pages of the manual, and the code in them."""

import re
import shlex

from tests.support.observe import ROOT

_PATHS = (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
PAGES = {path: path.read_text() for path in _PATHS}

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_PROGRAM = re.compile(r"(\w+=\S+ +)*(vendorfuse|python3?|torchrun|pytest|make|pip) ")
_PLACEHOLDER = re.compile(r"[A-Z]+|\[.*|<.*>|\.\.\.")
_NAMES = ("vendorfuse dump", "vendorfuse bench", "python -m vendorfuse")  # in prose, these only name a command


def examples(page):
    return [code for language, code in _BLOCK.findall(PAGES[ROOT / page]) if language == "python"]


def commands_in(text):
    """What a reader could type as it stands, in a block or in a sentence. A synopsis is left out."""
    spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text)))
    found = [span for span in spans if _PROGRAM.match(span) and span not in _NAMES]
    for language, code in _BLOCK.findall(text):
        lines = [line.strip() for line in re.sub(r" *\\\n\s*", " ", code).splitlines()]
        if prompted := [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]:
            found += prompted
        elif language in ("sh", "bash", "shell"):
            found += lines
        elif not language:
            found += filter(_PROGRAM.match, lines)
    bare = (re.sub(r"(^|\s+)#.*", "", command) for command in found)
    return [command for command in bare if command and not any(map(_PLACEHOLDER.fullmatch, shlex.split(command)))]


def commands():
    return sorted({command for text in PAGES.values() for command in commands_in(text)})
