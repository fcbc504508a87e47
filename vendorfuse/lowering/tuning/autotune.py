"""Kernels that compete with the vendor's BLAS, and their race against it on the user's card."""

import concurrent.futures
import contextlib
import functools
import hashlib
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering import self_check
from vendorfuse.lowering.fused_op import Input, Probe, Variant, build_tag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat import cache_folder, hint

MARGIN = 1.03  # a smaller gain is within the noise of so short a race
ROUNDS = 3
REPEATS = 7  # in a round


@dataclass(frozen=True)
class Contender(Variant):
    """Chosen when it is forced, when it wins its race, or when the figures of a proven target say that it would."""

    def expected(self, target: Target, tensors: Sequence[Any], trains: bool) -> float | str:
        """Its speed-up on a proven target, or why there is none. The tensors are the op's, and may be None."""
        raise NotImplementedError

    def races(self, target: Target) -> bool:
        """Whether max-autotune measures it."""
        return True

    def at_any_size(self) -> "Contender":
        """The variant that turns to the BLAS at sizes where it is expected to lose."""
        return self

    def why_too_large(self, target: Target, tensors: Sequence[Any]) -> str | None:
        if not target.masks_safely:
            return f"its tiles reach past the tensors, and on {target.name} even a masked-off address may fault"
        shapes = [tensor.shape for tensor in tensors if torch.is_tensor(tensor)]
        sizes = [hint(size) for shape in shapes for size in (math.prod(shape[:-1]), *shape[-1:])]
        return "a side of a matrix does not fit in 32 bits" if max(sizes) >= 2**31 - 1024 else None

    def ours(self, build: str, *args: Any) -> list[Tensor]:
        """The work that the op does once Inductor has compiled it."""
        return getattr(torch.ops.vendorfuse, self.op)(*args, self.encode(), build)

    def rival(self, build: str, *args: Any) -> list[Tensor]:
        """The least work that would be done in its place. The values do not matter."""
        raise NotImplementedError


@functools.cache
def speed_up(probe: Probe, target: str, device: torch.device) -> float:
    """Over the rival, with the backward if an input is trained. Kept beside Inductor's caches."""
    import triton

    key = repr((probe, build_tag(target), card_name(device), torch.__version__, triton.__version__))
    path = Path(cache_folder(), "vendorfuse", hashlib.sha256(key.encode()).hexdigest())
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    # A new thread is outside the tracing, autocast and grad mode of the compile.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(_race, probe, target, device).result()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(repr(result))
        os.replace(file.name, path)
    return result


def _race(probe: Probe, target: str, device: torch.device) -> float:
    assert isinstance(probe.variant, Contender)
    generator = torch.Generator(device).manual_seed(0)

    def make(wanted: Input) -> Tensor:
        """Not zeros, which draw less power and so run at a higher clock."""
        return torch.randn(wanted.shape, generator=generator, dtype=wanted.dtype, device=device).div_(8)

    args = probe.tensors(make, backward=True)
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]

    def step(work: Callable[..., list[Tensor]]) -> None:
        if results := [result for result in work(build_tag(target), *args) if result.requires_grad]:
            torch.autograd.grad(results, leaves, [result.detach() for result in results], allow_unused=True)

    rival, ours = (functools.partial(step, work) for work in (probe.variant.rival, probe.variant.ours))
    # The device's autograd thread may be the one that is compiling.
    with self_check.switched_off(), torch.autograd.set_multithreading_enabled(False):
        return statistics.median(time_ms(rival, device) / time_ms(ours, device) for _ in range(ROUNDS))


def card_name(device: torch.device) -> str:
    return str(torch.get_device_module(device).get_device_name(device))


def time_ms(work: Callable[[], None], device: torch.device) -> float:
    """Clearing memory first leaves L2 cold, as a model's weights find it, and lets the host get ahead of the card."""
    junk, spans = torch.empty(2**26, dtype=torch.int32, device=device), []
    with torch.accelerator.device_index(device.index):
        work()
        for _ in range(REPEATS):
            start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
            for _ in range(24):
                junk.zero_()
            start.record()
            work()
            end.record()
            spans.append((start, end))
        end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)
