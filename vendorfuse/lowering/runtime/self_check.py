"""Compare a fused op's kernels with its PyTorch definition, on the device that is there.

The tolerance is for finding a miscompiled kernel. The tests hold the kernels to a much tighter rule.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vendorfuse import env
from vendorfuse.lowering import faults
from vendorfuse.lowering.fused_op import Input, Probe, dtype_name
from vendorfuse.lowering.offline import root_cause

_switched_off = contextvars.ContextVar("self_check_switched_off", default=False)


def is_on() -> bool:
    return not _switched_off.get() and env.self_check()


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Kernels run unchecked inside the block, and one that fails raises."""
    token = _switched_off.set(True)
    try:
        with faults.raising():
            yield
    finally:
        _switched_off.reset(token)


@functools.cache
def fault(probe: Probe, target: str, device: torch.device, backward: bool) -> str | None:
    """`compare`, once and with a warning."""
    # A new thread is outside the tracing, autocast and grad mode of whatever called the op.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = pool.submit(compare, probe, target, device, backward).result()
    if found is None:
        return None
    reason = f"the {probe.variant.op} kernel failed its check on {target}: {found}"
    warnings.warn(f"vendorfuse drops a kernel: {reason}. `vendorfuse check` tries them all.", stacklevel=2)
    return reason


def compare(probe: Probe, target: str, device: torch.device, backward: bool) -> str | None:
    """What is wrong with the kernels' results or gradients, if anything."""
    held: list[Any] = []  # so that the second call's tensors lie at other addresses than the first's
    found = _compare_once(probe, target, device, backward, held, seed=0)
    if found or not probe.variant.replayed:
        return found
    found = _compare_once(probe, target, device, backward, held, seed=2)
    return f"when it is launched again, {found}" if found else None


def _compare_once(
    probe: Probe, target: str, device: torch.device, backward: bool, held: list[Any], seed: int
) -> str | None:
    # In fp32, as the kernels compute: the steps of a float16 gradient underflow.
    wanted = run(probe, "cpu", arguments(probe, torch.device("cpu"), backward, torch.float32, seed), seed + 1)
    try:
        with switched_off():
            args = arguments(probe, device, backward, seed=seed)
            results = run(probe, target, args, seed + 1)
            got = {name: result.cpu() for name, result in results.items()}
    except Exception as error:
        return f"it does not build or run ({' '.join(root_cause(error).split())[:400]})"
    held += [args, results]

    precision = _precision(probe, list(got.values()))
    for name, reference in wanted.items():
        if count := _count_wrong(got[name], reference.to(got[name].dtype), precision):
            return f"{name} differs from the reference in {count} of {reference.numel()} values"
    return None


def arguments(
    probe: Probe, device: torch.device, backward: bool, held_as: torch.dtype | None = None, seed: int = 0
) -> list[Any]:
    """The same on every device, and drawn without touching the user's random state."""
    generator = torch.Generator().manual_seed(seed)

    def make(wanted: Input) -> Tensor:
        values = torch.randn(wanted.shape, generator=generator, dtype=torch.float32, device="cpu")
        away_from_zero = values + values.sign() / 4 if wanted.shape else values.abs() / 50 + 0.05  # they may divide
        return away_from_zero.to(wanted.dtype).to(device, held_as)

    return probe.tensors(make, backward)


def run(probe: Probe, target: str, args: Sequence[Any], seed: int = 1) -> dict[str, Tensor]:
    results = probe.call(target, *args)
    found = {f"result {index}": result.detach() for index, result in enumerate(results)}
    leaves = {index: arg for index, arg in enumerate(args) if torch.is_tensor(arg) and arg.requires_grad}
    if results := [result for result in results if result.requires_grad]:
        generator = torch.Generator().manual_seed(seed)
        sent = [torch.randn(r.shape, generator=generator, dtype=torch.float32, device="cpu").to(r) for r in results]
        with torch.autograd.set_multithreading_enabled(False):  # the device's autograd thread may be the caller
            grads = torch.autograd.grad(results, list(leaves.values()), sent, materialize_grads=True)
        found |= {f"gradient {index}": grad for index, grad in zip(leaves, grads)}
    return found


def _precision(probe: Probe, results: Sequence[Tensor]) -> float:
    """A few ulps of the narrowest dtype that the call reads, writes or rounds to."""
    dtypes = {arg.dtype for arg in (*probe.arguments, *results) if isinstance(arg, (Input, Tensor))}
    for dtype in (torch.bfloat16, torch.float16):
        if dtype in dtypes or dtype_name(dtype) in probe.variant.encode():
            return 4 * torch.finfo(dtype).eps
    return 1e-4


def _count_wrong(got: Tensor, reference: Tensor, precision: float) -> int:
    """A value may also land on the next that its dtype has."""
    dtype, got, reference = reference.dtype, got.double(), reference.double()
    rtol, atol = precision, precision * float(reference.nan_to_num(0, 0, 0).square().mean().sqrt())
    if dtype == torch.int8:
        atol += 1
    else:
        step = torch.finfo(dtype)
        rtol, atol = rtol + step.eps, atol + step.eps * step.tiny
    return int((~torch.isclose(got, reference, rtol, atol, equal_nan=True)).sum())
