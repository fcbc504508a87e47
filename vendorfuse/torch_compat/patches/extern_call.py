"""Let Inductor's generated code call an op of ours directly, without the dispatcher.

Why: the dispatcher costs half a launch, and without CUDA graphs a small model waits for the host.
Versions: 2.9 to 2.14. It can go when Inductor can launch Gluon kernels and dependent launches itself.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

_PENDING: list[OpOverload] = []


def register_extern_call(op: OpOverload, for_layout: Callable[[str], Callable[..., Any]]) -> None:
    """After `install`, Inductor's code calls `for_layout(layout_key)` in place of the op.

    Calls with one key differ only in their tensors' addresses. It is "" if their sizes may differ too.
    """
    vars(op)["for_layout"] = for_layout
    _PENDING.append(op)


def install() -> None:
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        results = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        call: Any = next(call for call in reversed(V.graph.operations) if getattr(call, "op_overload", None) is op)
        tensors = [(t.get_device(), t.get_dtype(), *t.get_size(), *t.get_stride()) for t in call.inputs]
        others = [isinstance(arg, ir.IRNode) or arg for arg in (*args, *kwargs.values())]
        is_symbolic = any(getattr(leaf, "free_symbols", None) for leaf in tree_leaves([tensors, others]))
        layout_key = "" if is_symbolic else hashlib.sha256(repr([tensors, others]).encode()).hexdigest()[:16]
        if not V.graph.cpp_wrapper:
            call.python_kernel_name = f'torch.ops.{op}.for_layout("{layout_key}")'
        return results

    while _PENDING:
        op = _PENDING.pop()
        lowering.needs_realized_inputs.add(op)
        lowering.lowerings[op] = functools.partial(lower, op)
