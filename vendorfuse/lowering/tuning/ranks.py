"""The ranks of a job take the timing of whichever finishes first, so that they compile the same graph.

They meet in the job's key-value store. A collective would hang, as not every rank need compile.
"""

from collections.abc import Callable

from vendorfuse.lowering.tuning.result import Timing
from vendorfuse.torch_compat.distributed import job_store


def agreed(name: str, measure: Callable[[], Timing]) -> Timing:
    store, key = job_store(), f"vendorfuse/{name}"
    if store is None:
        return measure()
    if store.check([key]):
        return Timing.from_json(store.get(key))
    return Timing.from_json(store.compare_set(key, "", measure().to_json()))
