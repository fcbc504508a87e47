"""Long runs leak nothing and repeat their bits, and no kernel touches memory that is not its own."""

import gc
import hashlib
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.support.compare import BF16, DEVICE, build, needs_gpu, rand, without_recompiling
from tests.support.formulas import norm_and_quick_gelu as layer
from tests.support.observe import fusing, launches, run_python, without_inductor
from vendorfuse import ops
from vendorfuse.benchmark.models import Request, load

WIDTH = 256


def memory():
    gc.collect()
    used = {"objects": sys.getallocatedblocks(), "tensors": sum(type(o) is torch.Tensor for o in gc.get_objects())}
    used["host"] = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        used |= {"device": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
    return used


def train(compiled, steps, most_rows):
    """A digest of the weight after every step. The rows change each time, and a functional call follows the graph."""
    torch.manual_seed(0)
    data, w, digest = rand(2, most_rows, WIDTH, dtype=BF16), rand(WIDTH, dtype=BF16), hashlib.sha256()
    w.requires_grad_()
    for step in range(steps):
        x, r = (half[: most_rows - step * 37 % (most_rows - 1)].clone().requires_grad_() for half in data)
        y, total = compiled(x, r, w)
        loss = ops.vector_norm(ops.rms_norm(y, w, residual=total)[0], dim=1).mean()
        dx, dw = torch.autograd.grad(loss, (x, w))
        with torch.no_grad():
            w += 0.1 * (dx[0] + dw.sign() * (-1) ** step)
        digest.update(w.detach().float().cpu().numpy().tobytes())
    assert w.isfinite().all()
    return digest.hexdigest()


@pytest.mark.parametrize(
    ("compile", "steps", "most_rows"),
    [
        pytest.param(without_inductor, 6, 9, id="short", marks=pytest.mark.slow),
        pytest.param(build, 10_000, 4100, id="long", marks=[needs_gpu, pytest.mark.exhaustive]),
    ],
)
def test_a_second_run_gives_the_same_bits_and_takes_no_more_memory(compile, steps, most_rows):
    compiled = compile(layer, dynamic=True)
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        train(compiled, 2, most_rows)
    compiled = without_recompiling(compiled)

    assert_repeats(lambda: train(compiled, steps, most_rows), steps)


def assert_repeats(run, steps):
    first, before = run(), memory()  # every form of every kernel is now built
    second, after = run(), memory()
    assert first == second
    allowed = {"objects": steps + 100, "tensors": 0, "host": 2**23, "device": 0, "reserved": 0}
    grown = {name: after[name] - before[name] for name in before}
    assert all(grown[name] <= allowed[name] for name in grown), grown


@needs_gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "settings", "kernel"),
    [
        ("llama-3.2-1b", {"quantize": "int4-packed", "lora_rank": 8}, "linear_decode"),
        ("qwen3-30b-a3b", {"experts": "batched_mm"}, "experts_decode"),
    ],
)
def test_ten_thousand_decode_steps_repeat_their_bits(model, settings, kernel, unforced):
    """Each reads the token that the last one chose, and the cache fills."""
    steps = 10_000
    workload = load(Request(model, "decode", layers=2, capacity=steps + 200, **settings), torch.device(DEVICE))
    compiled, token = torch.compile(workload.model, backend="vendorfuse"), workload.kwargs["input_ids"]

    @torch.no_grad()
    def generate(steps):
        workload.rewind()
        token.fill_(1)
        digest = torch.zeros((), dtype=torch.int64, device=DEVICE)
        for step in range(steps):
            logits = compiled(**workload.kwargs).logits
            token.copy_((logits.argmax(-1) + step) % logits.shape[-1])
            digest = digest * 31 + logits.view(torch.int16).sum()
        assert logits.isfinite().all()
        return digest.item()

    with launches() as ran:
        generate(2)
    assert ran[kernel] and ran["attention_decode"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_repeats(lambda: generate(steps), steps)


@needs_gpu
@pytest.mark.exhaustive
def test_memcheck():
    out, _ = run_python("-m", "tests.scripts.memcheck")
    assert "ERROR SUMMARY: 0 errors" in out
