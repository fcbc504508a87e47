"""The fused ops. Each module or package here registers its own when it is imported, and all are.

They import their kernels inside their plans, as Triton may not be installed.
"""

import importlib
import pkgutil
from collections.abc import Iterator

from vendorfuse.lowering.op import OPS
from vendorfuse.lowering.samples import Example
from vendorfuse.lowering.targets.base import Target

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def examples(target: Target) -> Iterator[Example]:
    for op in OPS.values():
        yield from op.examples(target)
