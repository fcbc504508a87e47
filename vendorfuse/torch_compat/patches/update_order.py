"""Keep an update in place after the reads of the old values, when Inductor compiles for the CPU.

Why: to fuse two loops, the CPU backend rebuilds a node's dependencies from its body alone. The ones that only order
it after earlier readers are lost, and a reader may then see the new values.
Versions: 2.9 to 2.13. Later ones keep those dependencies (pytorch/pytorch#177816).
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

IS_NEEDED = torch.__version__ < "2.14"


@contextlib.contextmanager
def keeping_updates_in_order() -> Iterator[None]:
    from unittest import mock

    from torch._inductor.dependencies import StarDep, WeakDep
    from torch._inductor.scheduler import SchedulerNode

    recompute = SchedulerNode.recompute_size_and_body

    def keeping(self: Any, *args: Any, **kwargs: Any) -> None:
        orderings = [dep for dep in self.read_writes.reads if isinstance(dep, WeakDep | StarDep)]
        recompute(self, *args, **kwargs)
        for dep in orderings:
            self.add_fake_dep(dep)
        self.set_read_writes(self.read_writes.rename(self.mutation_renames))

    with (
        mock.patch.object(SchedulerNode, "recompute_size_and_body", keeping) if IS_NEEDED else contextlib.nullcontext()
    ):
        yield
