"""Read graph breaks from Dynamo's log, during `explain`.

Why: only the log has the breaks that leave no graph, as in a loop.
Versions: 2.9 to 2.14. It can go when Dynamo tells a backend of every break.
"""

import contextlib
import logging
import re
from collections.abc import Iterator


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """(Dynamo's message, file:line) of each break inside the block."""
    from torch._dynamo.symbolic_convert import graph_break_log as log

    found: list[tuple[str, str]] = []
    level = log.level
    shown_from = log.getEffectiveLevel()

    def note(record: logging.LogRecord) -> bool:
        if parts := re.search(r"in user code at (.*)\n(?:Graph Break )?Reason: ((?s:.*))", record.getMessage()):
            found.append((parts[2], parts[1]))
        return record.levelno >= shown_from

    log.addFilter(note)
    log.setLevel(logging.DEBUG)
    try:
        yield found
    finally:
        log.setLevel(level)
        log.removeFilter(note)
