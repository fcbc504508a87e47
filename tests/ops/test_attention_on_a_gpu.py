"""What the interpreter cannot show of attention: races, streams, CUDA graphs, memory and assertions on the device."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, build, check, check_part, needs_gpu, rand, without_recompiling
from tests.support.decoding import attend, decode, halves, ints, sdpa, slots, step
from tests.support.masks import biased, packed, padded, up_to_a_position
from tests.support.observe import ROOT, fusing, launches

pytestmark = [needs_gpu, pytest.mark.usefixtures("unforced")]

CAPACITIES = 200, 3000  # one launch, and two


def block(x, weights, keys, values, position, cos, sin):
    """A chain of dependent launches."""
    normed = F.rms_norm(x, x.shape[-1:])
    q, k, v = (F.linear(normed, weight).view(len(x), 1, -1, 64).transpose(1, 2) for weight in weights[:3])
    y = decode(halves(q, cos, sin), halves(k, cos, sin), v, keys, values, position)
    return x + F.linear(y.transpose(1, 2).flatten(2), weights[3])


def two_layers(x, weights, caches, position, cos, sin):
    for layer in range(2):
        x = block(x, weights, *caches[2 * layer : 2 * layer + 2], position, cos, sin)
    return x


def state(capacity):
    weights = [torch.nn.Parameter(rand(n, 512, dtype=BF16, scale=0.04), False) for n in (512, 128, 128, 512)]
    caches = [rand(2, 2, capacity, 64, dtype=BF16) for _ in range(4)]
    return rand(2, 1, 512, dtype=BF16), weights, caches, ints(0), *rand(2, 1, 32, dtype=BF16)


def generated(run, x, weights, caches, position, *tables):
    """Enqueues 150 steps, each on the last one's result."""
    caches, position, results = [cache.clone() for cache in caches], position.clone(), [x]
    for _ in range(150):
        results.append(F.rms_norm(run(results[-1], weights, caches, position, *tables), (512,)))
        position += 1
    return [results[-1], *caches]


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_two_streams_give_the_bits_of_one_without_waiting_for_the_device(capacity):
    compiled, args = build(two_layers), state(capacity)
    with fusing("rms_norm+linear", "rope+attention", "linear+add"):
        alone = generated(compiled, *args)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = []
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**8)  # so that the two queues fill, and then run together
                results.append(generated(compiled, *args))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, alone))


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_a_cuda_graph_follows_the_mask_as_it_changes(capacity):
    compiled, (q, k, v, keys, values) = build(decode), step(capacity=capacity, width=64)
    position, graph = ints(3), torch.cuda.CUDAGraph()
    with fusing("attention"):
        compiled(q, k, v, keys, values, position)
    with torch.cuda.graph(graph):
        result = compiled(q, k, v, keys, values, position)
    for slot in (0, capacity - 1, 77):
        position.fill_(slot)
        expected = keys.clone(), values.clone()
        graph.replay()
        torch.testing.assert_close(result, decode(q, k, v, *expected, position), atol=0.02, rtol=0.02)
        assert torch.equal(keys, expected[0]) and torch.equal(values, expected[1])


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "tokens", "width"), [(1, 32, 8, 1, 128), (33, 12, 4, 8, 80), (2, 8, 1, 3, 256)]
)
def test_at_real_sizes(batch, heads, kv_heads, tokens, width):
    with fusing("attention"):
        check(decode, *step(batch, heads, kv_heads, tokens, 1500, width), ints(*range(1200, 1200 + tokens)))


@pytest.mark.slow
def test_a_position_outside_the_cache_is_an_error():
    script = """
from tests.support.decoding import *
print(torch.compile(decode, backend="vendorfuse")(*step(), ints(48)).sum().item())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "a position is outside the cache" in done.stdout + done.stderr, done.stderr


def test_a_padded_prompts_memory_grows_with_its_length():
    def fn(q, k, v, is_text):
        at = torch.arange(q.shape[2], device=q.device)
        return attend(q, k, v, (at <= at[:, None]) & is_text[:, None, None])

    def peak(length):
        args = [rand(2, length, heads, 64, dtype=BF16).transpose(1, 2).requires_grad_() for heads in (4, 1, 1)]
        is_text = torch.arange(length, device="cuda") < ints(length, length // 2)[:, None]
        for _ in range(2):  # the first compiles
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.autograd.grad(compiled(*args, is_text).sum(), args)
        return torch.cuda.max_memory_allocated() - before

    compiled = build(fn, dynamic=True)
    with fusing("attention", backward=True):
        assert peak(32000) < 4.2 * peak(8000)


def heads(tokens, capacity):
    tensors = [rand(2, 3, length, 64, dtype=BF16) for length in (tokens, capacity, capacity)]
    for tensor in tensors:
        torch._dynamo.mark_static(tensor, (1, 3))
    return tensors


@pytest.mark.parametrize(
    ("fn", "inputs", "kernel"),
    [
        (up_to_a_position, lambda n: (*heads(1, n), ints(n - 70)), "attention_decode"),
        (biased, lambda n: (*heads(1, n), rand(2, 3, 1, n, dtype=BF16)), "attention_decode"),
        (packed, lambda n: (*heads(n, n), ints(*range(n)) // ints(100, 333)[:, None]), "attention_forward"),
    ],
    ids=["position", "bias", "packed"],
)
def test_dynamic_sizes_under_a_mask(fn, inputs, kernel):
    compiled = build(fn, dynamic=True)
    for length, call in ((600, compiled), (1111, without_recompiling(compiled))):
        with launches() as ran:
            check(fn, *inputs(length), compiled=call)
        assert ran[kernel]


def test_a_mask_whose_offsets_need_64_bits():
    length = 2**16
    q, k, v = heads(length, length)
    is_text = slots(k) < ints(length, length - 999)[:, None]
    with fusing("attention"):
        result = build(padded)(q, k, v, is_text)
    rows = ints(0, 77, length // 2 + 1, length - 1)
    mask = (slots(k) <= rows[:, None]) & is_text[:, None, None]
    check_part(sdpa, result[:, :, rows], q[:, :, rows], k, v, mask)
