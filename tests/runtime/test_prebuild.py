"""Replayed kernels are built while Inductor compiles."""

import threading

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, build, needs_gpu, rand
from tests.support.observe import fusing
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.passes import prebuild
from vendorfuse.compiler.pipeline import fuse


def layers(q, mask, weight, scale=None):
    for _ in range(2):
        q = F.silu(F.linear(F.scaled_dot_product_attention(q, q, q, mask, scale=scale), weight))
    return q


def inputs():
    return (
        rand(2, 2, 128, 64, dtype=BF16).requires_grad_(),
        rand(128, 128) > 0,
        rand(64, 64, dtype=BF16).requires_grad_(),
    )


@pytest.mark.parametrize("grad", [False, True])
def test_each_launch_is_found_once(grad, monkeypatch):
    def backend(gm, examples):
        fuse(gm, parse(None), start_build=lambda launch, device: found.append(launch.kernel))
        return lambda *args: [args[0]]

    found = []
    monkeypatch.setattr(prebuild, "runs_on_own_hardware", lambda target, device: True)
    with torch.set_grad_enabled(grad):
        torch.compile(layers, backend=backend)(*inputs())
    assert any("linear" in name for name in found)
    backward = ["attention_backward", "attention_backward_keys"] * grad
    assert [name for name in found if "attention" in name] == ["attention_forward", *backward]


@needs_gpu
@pytest.mark.parametrize("grad", [False, True])
def test_none_is_left_for_its_first_launch(grad, monkeypatch):
    from triton.compiler import CompiledKernel

    def noting(kernel, *args, original=CompiledKernel.__init__):
        original(kernel, *args)
        if kernel.name.startswith(("attention", "linear")):
            threads.append(threading.current_thread().name)

    threads = []
    monkeypatch.setattr(CompiledKernel, "__init__", noting)
    with fusing("attention", "linear"), torch.set_grad_enabled(grad):
        y = build(layers)(*inputs(), 0.123 + grad)  # a scale that no other test has built
        if grad:
            y.sum().backward()
    assert len(threads) >= (3 if grad else 1) and all("ThreadPool" in name for name in threads), threads
