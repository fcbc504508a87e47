"""Time the candidates of a decode step's op as it runs in a model: call after call, each with weights of its own.

A kernel that is faster alone can be slower in a chain, where its launch overlaps its neighbours' and shares their SMs.
"""

import functools
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import targets
from vendorfuse.lowering.args import KERNEL_FLOATS, Role, names_with
from vendorfuse.lowering.baseline import compile_baseline
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.op import call, op_of
from vendorfuse.lowering.runtime import fallback, self_check
from vendorfuse.lowering.samples import Sample, TensorSpec
from vendorfuse.lowering.tuning import card, graphs
from vendorfuse.lowering.tuning.result import Timing

Work = Callable[[Any], Sequence[Tensor]]  # of the op's arguments

MIN_CALLS, MAX_CALLS = 4, 16  # in a chain
MIN_FLUSH_BYTES = 2**28  # an MI300's last cache, which its driver does not report
ATTEMPTS = 3  # at a timing that is not noisy
BASELINE, REDUCTION = "baseline", "reduction"


def measure(sample: Sample, target: str, device: torch.device, against_reduction: bool) -> Timing:
    flush_bytes = max(4 * targets.choose(target, device).l2_bytes, MIN_FLUSH_BYTES)
    weights = [getattr(sample.args, name) for name in _own_to_a_layer(sample.args)]
    weight_bytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in weights)
    copies = min(cdiv(flush_bytes, weight_bytes), MAX_CALLS)
    needed = 2 * flush_bytes + copies * weight_bytes
    if needed > (free := card.free_bytes(device)):
        return Timing(fault=f"timing it needs {needed >> 20} MiB, and the card has {free >> 20} MiB free")
    with graphs.timing_on(device):
        return _measure(sample, target, device, against_reduction, copies, flush_bytes)


def _measure(
    sample: Sample, target: str, device: torch.device, against_reduction: bool, copies: int, flush_bytes: int
) -> Timing:
    op, tag = op_of(sample.config), self_check.unguarded(target)
    assert op.autotuning and op.autotuning.search
    layers = scratch_layers(sample, device, copies)
    wanted = op.reference(layers[0], sample.config)
    replays, faults = {}, []
    for index, fields in enumerate(op.autotuning.search.candidates(sample, targets.choose(target, device))):
        ours = functools.partial(call, config=replace(sample.config, **fields), tag=tag)
        if not (fault := _why_not_built(ours, layers[0])):
            replay, results = graphs.captured(functools.partial(run_chain, ours, layers))
            replay()
            fault = _why_wrong(sample, results, wanted, target)
        if fault:
            faults.append(fault)
        else:
            replays[str(index)] = replay
    if not replays:
        return Timing(fault=faults[0])

    candidates = list(replays)
    baseline = op.autotuning.baseline
    rivals: dict[str, Work] = {BASELINE: lambda args: baseline(args, sample.config, tag)}
    if against_reduction:  # with this option, Inductor turns a product of one row into a tuned kernel of its own
        rivals[REDUCTION] = compile_baseline(op.reference, layers[0], sample.config, coordinate_descent_tuning=True)
    for name, work in rivals.items():
        work(layers[0])
        replays[name], _ = graphs.captured(functools.partial(run_chain, work, layers))
    for _ in range(ATTEMPTS):
        rounds = graphs.replay_us(replays, device, flush_bytes)
        times = {name: [us / len(layers) for us in each] for name, each in rounds.items()}
        medians = {name: statistics.median(each) for name, each in times.items()}
        best, rival = (min(names, key=medians.__getitem__) for names in (candidates, rivals))
        timing = Timing.of(times[best], times[rival], candidate=int(best))
        if not timing.is_noisy:
            break
    return timing


def _own_to_a_layer(args: Any) -> list[str]:
    return [name for name in names_with(type(args), Role.WEIGHT, Role.PREFETCHED) if getattr(args, name) is not None]


def scratch_layers(sample: Sample, device: torch.device, copies: int) -> list[Any]:
    """The arguments of each call. All have the same values, and the copies of the weights take turns."""
    generator, depth = torch.Generator(device).manual_seed(0), sample.args[0].shape[-1]

    def make(spec: TensorSpec) -> Tensor:
        if spec.dtype not in KERNEL_FLOATS:
            return spec.random(generator)
        return torch.empty(spec.shape, dtype=spec.dtype, device=device).normal_(generator=generator).mul_(spec.spread)

    first = sample.tensors(make, backward=False)
    for name in set(names_with(type(first), Role.WEIGHT)).intersection(_own_to_a_layer(first)):
        if (weight := getattr(first, name)).dtype in KERNEL_FLOATS:
            weight.mul_(depth**-0.5)  # or float16 would overflow
    others = [
        first._replace(**{name: getattr(first, name).clone() for name in _own_to_a_layer(first)})
        for _ in range(copies - 1)
    ]
    return [first, *others] * cdiv(MIN_CALLS, copies)


def run_chain(work: Work, layers: Sequence[Any]) -> Sequence[Tensor]:
    for args in layers:
        results = work(args)
    return results


def _why_not_built(work: Work, args: Any) -> str | None:
    try:
        work(args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # its tile may not fit this card
        return fallback.reason("building it", error)
    return None


def _why_wrong(sample: Sample, results: Sequence[Tensor], wanted: Sequence[Tensor], target: str) -> str | None:
    """The reference rounds too, and its BLAS may use TF32 or add its parts in 16 bits."""
    precision = max(2 * self_check.precision(sample, results), 2**-7)
    if not (count := sum(self_check.count_wrong(*pair, precision) for pair in zip(results, wanted, strict=True))):
        return None
    reason = f"the {op_of(sample.config).name} kernel failed its check on {target}: {count} values differ"
    warnings.warn(f"vendorfuse drops a kernel's settings: {reason} from the reference.", stacklevel=2)
    return reason
