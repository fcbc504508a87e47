"""Without a GPU, build for sm90 the Triton kernels that Inductor writes around attention.

The torch ops that summarise a mask become such kernels, and their C++ on a CPU says nothing about them.
A script, as `offline` is.
"""

import contextlib
from unittest import mock

import torch
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import vendorfuse
from tests.scripts import offline
from tests.support.masks import biased, packed, padded, up_to_a_position
from vendorfuse.compiler.backend import backend

OPTIONS = {
    "vendorfuse.target": "sm90", "vendorfuse.force": True, "vendorfuse.strict": True,
    "cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False,
}  # fmt: skip


class Built(BaseException):
    """Ends the call, as nothing could run."""


def build(fn, *args, dynamic):
    """The report, and the names of the kernels."""
    kernels = []

    def for_sm90(kernel, *_, **__):
        meta = kernel._create_compile_meta(kernel.configs[0])
        source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
        triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": meta["num_warps"]})
        kernels.append(kernel.fn.__name__)

    def only_compile(gm, inputs):
        backend(gm, inputs, options=OPTIONS)
        raise Built

    torch.compiler.reset()
    with (
        mock.patch.object(CachingAutotuner, "precompile", for_sm90),
        vendorfuse.record() as report,
        contextlib.suppress(Built),
    ):
        torch.compile(fn, backend=only_compile, dynamic=dynamic)(*args)
    return report, kernels


def check(fn, tokens, slots, term, dynamic=True):
    heads = [torch.empty(2, 3, length, 64, dtype=torch.bfloat16) for length in (tokens, slots, slots)]
    for tensor in heads:
        torch._dynamo.mark_static(tensor, (1, 3))
    report, kernels = build(fn, *heads, term, dynamic=dynamic)
    assert [site.patterns for site in report.sites if site.kernel] == [("attention",)], report
    assert any("amin" in name for name in kernels), kernels


if __name__ == "__main__":
    offline.pretend_there_is_a_gpu()
    check(up_to_a_position, 1, 300, torch.tensor(7))
    check(biased, 1, 300, torch.empty(2, 3, 1, 300, dtype=torch.bfloat16))
    check(packed, 72, 72, torch.zeros(2, 72, dtype=torch.long))
    check(padded, 2**16, 2**16, torch.ones(2, 2**16, dtype=torch.bool), dynamic=False)  # its offsets need 64 bits
    print("built")
