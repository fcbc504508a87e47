"""One file a pattern. `find` looks at every value that can anchor one."""

from collections.abc import Collection, Iterator

from vendorfuse.compiler.aten_view import AtenView
from vendorfuse.compiler.patterns import add, quick_gelu, rms_norm, vector_norm
from vendorfuse.compiler.patterns.match import Match, Miss

NAMES = (add.NAME, rms_norm.NAME, quick_gelu.NAME, vector_norm.NAME)


def find(view: AtenView, disabled: Collection[str]) -> Iterator[list[Match] | Miss]:
    """For each place, a near miss or its matches, the one that covers most first."""
    for value in view.values:
        for pattern in (rms_norm, quick_gelu, vector_norm):
            found = pattern.match(value) if value.op in pattern.ANCHORS else None
            if isinstance(found, Miss):
                yield found
            elif found:
                with_add = None if add.NAME in disabled else add.extend(found)
                yield [with_add, found] if with_add else [found]
