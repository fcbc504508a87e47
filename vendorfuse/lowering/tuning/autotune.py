"""Time an op against its baseline on the user's card. Inductor's own GEMM templates do not take part."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vendorfuse.lowering import targets
from vendorfuse.lowering.op import Implementation, call, op_of
from vendorfuse.lowering.runtime import fallback
from vendorfuse.lowering.runtime.self_check import in_fresh_thread, unguarded
from vendorfuse.lowering.samples import Sample, TensorSpec
from vendorfuse.lowering.tuning import cache, card, chain, ranks, timer
from vendorfuse.lowering.tuning.result import Timing

ROUNDS = 21


def timing(sample: Sample, target: str, device: torch.device, strict: bool, against_reduction: bool = False) -> Timing:
    """With the backward, if an input is trained. Unless `strict`, a failure is a result too, which all ranks share."""
    import triton

    machine = card.name(device, targets.choose(target, device)), card.driver(targets.detect(device))
    key = cache.Key(sample, unguarded(target), against_reduction, *machine, str(torch.__version__), triton.__version__)
    return ranks.agreed(key._replace(driver="").name, functools.partial(own_timing, key, device, strict))


@functools.cache
def own_timing(key: cache.Key, device: torch.device, strict: bool) -> Timing:
    sample, target = key.sample, key.tag.target

    def measure() -> Timing:
        if op_of(sample.config).search_on(targets.choose(target, device)):
            return chain.measure(sample, target, device, key.against_reduction)
        return _measure(sample, target, device)

    try:
        return cache.cached(key, functools.partial(in_fresh_thread, measure))
    except Exception as error:  # no room on the card, say: that need not cost the rest of the graph its kernels
        if strict and not isinstance(error, torch.OutOfMemoryError):
            raise
        return Timing(fault=fallback.reason("timing it", error))


def forward_and_backward(work: Implementation, args: Any, sample: Sample, target: str) -> Callable[[], None]:
    """The backward runs only if an argument requires a gradient."""
    leaves, tag = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad], unguarded(target)

    def step() -> None:
        if results := [result for result in work(args, sample.config, tag) if result.requires_grad]:
            torch.autograd.grad(results, leaves, [result.detach() for result in results], allow_unused=True)

    return step


def _measure(sample: Sample, target: str, device: torch.device) -> Timing:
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
        times = cold_us(steps, device)
    return Timing.of(times["ours"], times["baseline"])


def cold_us(steps: dict[str, Callable[[], None]], device: torch.device) -> dict[str, list[float]]:
    """Clearing memory first leaves L2 cold, as a model's weights find it, and lets the host get ahead of the card."""
    scratch = torch.empty(2**26, dtype=torch.int32, device=device)

    def from_cold(step: Callable[[], None]) -> float:
        for _ in range(24):
            scratch.zero_()
        return 1e3 * timer.device_ms(step, 1, device)

    for step in steps.values():
        step()
    return timer.interleaved({name: functools.partial(from_cold, step) for name, step in steps.items()}, ROUNDS)
