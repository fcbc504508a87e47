"""A call's time by kind of kernel."""

import re
from collections import Counter
from collections.abc import Callable, Collection

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from vendorfuse.benchmark.step import Call

CALLS = 3

# The first that fits. Inductor's come first, as it names its kernels after the ops around them.
_RULES = (
    ("Inductor reductions", r"^triton_(red|per|mix|spl)_"),
    ("Inductor pointwise", r"^triton_(poi|for)_"),
    ("Inductor C++", r"compiledfxgraph|torch-compiled|^compiledfunction"),
    ("matmul", r"^triton_tem_(?!.*flex_attention)"),
    ("attention", r"attention|flash|fmha|sdpa|attn"),
    ("matmul", r"gemm|gemv|nvjet|cutlass|cublas|xmma|splitk|cijk_|conv(?!ert)|fprop|[dw]grad|::(add|b)?mm"),
    ("copies and fills", r"memcpy|memset|copy|fill"),
)
KINDS = ("vendorfuse", *dict(_RULES), "other")


def kind_of(kernel: str, ours: Collection[str]) -> str:
    if kernel in ours or re.sub(r"_\d+$", "", kernel) in ours:  # Inductor numbers the kernels that it launches for us
        return "vendorfuse"
    return next((kind for kind, pattern in _RULES if re.search(pattern, kernel.lower())), "other")


def by_kind(
    call: Call, ours: Collection[str], device: torch.device, wait: Callable[[], None]
) -> dict[str, dict[str, float]]:
    """The milliseconds and the launches of one call. On a CPU, PyTorch's ops stand for the kernels."""
    on_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    for calls in (1, CALLS):  # the first profile pays for the profiler's start
        with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
            for _ in range(calls):
                call()
            wait()
    times: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profile.events() or ():
        if not on_gpu or (event.device_type == DeviceType.CUDA and not event.is_user_annotation):
            kind = kind_of(event.name, ours)
            times[kind] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            launches[kind] += 1
    return {
        kind: {"ms": times[kind] / CALLS / 1e3, "launches": launches[kind] / CALLS} for kind in KINDS if kind in times
    }
