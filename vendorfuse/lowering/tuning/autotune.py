"""Time an op against its baseline on the user's card. Inductor's own GEMM templates do not take part."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from vendorfuse.lowering.op import Implementation, call, op_of
from vendorfuse.lowering.runtime.self_check import in_fresh_thread, unguarded
from vendorfuse.lowering.samples import Sample, TensorSpec
from vendorfuse.lowering.tuning import cache, timer

MIN_SPEED_UP = 1.03  # a smaller gain is within the noise of so short a timing
ROUNDS = 21


@functools.cache
def speed_up(sample: Sample, target: str, device: torch.device) -> float:
    """With the backward, if an input is trained."""
    import triton

    key = cache.Key(sample, unguarded(target), card_name(device), torch.__version__, triton.__version__)
    return cache.cached(key, functools.partial(in_fresh_thread, _measure, sample, target, device))


def card_name(device: torch.device) -> str:
    return str(torch.get_device_module(device).get_device_name(device))


def forward_and_backward(work: Implementation, args: Any, sample: Sample, target: str) -> Callable[[], None]:
    """The backward runs only if an argument requires a gradient."""
    leaves, tag = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad], unguarded(target)

    def step() -> None:
        if results := [result for result in work(args, sample.config, tag) if result.requires_grad]:
            torch.autograd.grad(results, leaves, [result.detach() for result in results], allow_unused=True)

    return step


def _measure(sample: Sample, target: str, device: torch.device) -> float:
    autotuning, generator = op_of(sample.config).autotuning, torch.Generator(device).manual_seed(0)
    assert autotuning

    def make(spec: TensorSpec) -> torch.Tensor:
        """Not zeros, which draw less power and so run at a higher clock."""
        values = spec.random(generator)
        return values / 8 if spec.dtype.is_floating_point and spec.dtype.itemsize > 1 else values

    args = sample.tensors(make, backward=True)
    works = {"baseline": autotuning.baseline, "ours": autotuning.as_compiled or call}
    steps = {name: forward_and_backward(work, args, sample, target) for name, work in works.items()}
    with torch.autograd.set_multithreading_enabled(False):  # the device's autograd thread may be the one that compiles
        times = median_ms(steps, device)
    return times["baseline"] / times["ours"]


def median_ms(steps: dict[str, Callable[[], None]], device: torch.device) -> dict[str, float]:
    """Clearing memory first leaves L2 cold, as a model's weights find it, and lets the host get ahead of the card."""
    scratch = torch.empty(2**26, dtype=torch.int32, device=device)

    def from_cold(step: Callable[[], None]) -> float:
        for _ in range(24):
            scratch.zero_()
        return timer.device_ms(step, 1, device)

    for step in steps.values():
        step()
    times = timer.interleaved({name: functools.partial(from_cold, step) for name, step in steps.items()}, ROUNDS)
    return {name: statistics.median(each) for name, each in times.items()}
