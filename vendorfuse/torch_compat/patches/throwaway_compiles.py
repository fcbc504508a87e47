"""Let the compiles of `explain` leave nothing to the user's: no cache entries, and no sizes seen.

Why: they would use up the user's recompiles, and make sizes dynamic that the user's own calls never vary.
Versions: 2.9 to 2.14. It can go when Dynamo can compile in a scope of its own.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def throwaway_compiles() -> Iterator[None]:
    from torch._dynamo import config, convert_frame, eval_frame, pgo

    def entries() -> dict[int, tuple[Any, int]]:
        codes = filter(None, (seen() for seen in convert_frame.input_codes.seen))
        return {id(code): (code, len(eval_frame._debug_get_cache_entry_list(code))) for code in codes}

    before = entries()
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for key, (code, count) in entries().items():
            if count > before.get(key, (code, 0))[1]:
                eval_frame.reset_code(code)
