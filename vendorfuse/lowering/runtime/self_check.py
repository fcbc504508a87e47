"""Compare a fused op's kernels with its reference, on the device that is there.

The tolerance is for finding a miscompiled kernel. The tests hold the kernels to a much tighter rule.
"""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from vendorfuse.lowering.args import KERNEL_FLOATS, Role, names_with
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.op import call, op_of
from vendorfuse.lowering.runtime.offline import root_cause
from vendorfuse.lowering.samples import Sample, TensorSpec
from vendorfuse.lowering.tag import CompileTag, compile_tag

T = TypeVar("T")


def in_fresh_thread(function: Callable[..., T], *args: Any) -> T:
    """Outside the tracing, autocast and grad mode of the caller."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def unguarded(target: str) -> CompileTag:
    """For checking and timing: the kernels run unchecked, and one that fails raises."""
    return compile_tag(target, strict=True, self_check=False)


@functools.cache
def fault(sample: Sample, target: str, device: torch.device, backward: bool) -> str | None:
    """`compare`, once and with a warning."""
    found = in_fresh_thread(compare, sample, target, device, backward)
    if found is None:
        return None
    reason = f"the {op_of(sample.config).name} kernel failed its check on {target}: {found}"
    warnings.warn(f"vendorfuse drops a kernel: {reason}. `vendorfuse check` tries them all.", stacklevel=2)
    return reason


def compare(sample: Sample, target: str, device: torch.device, backward: bool) -> str | None:
    """What is wrong with the kernels' results or gradients, if anything."""
    held: list[Any] = []  # so that the second call's tensors lie at other addresses than the first's
    found = _compare_once(sample, target, device, backward, held, seed=0)
    if found or not op_of(sample.config).is_replayed:
        return found
    found = _compare_once(sample, target, device, backward, held, seed=2)
    return f"when it is launched again, {found}" if found else None


def _compare_once(
    sample: Sample, target: str, device: torch.device, backward: bool, held: list[Any], seed: int
) -> str | None:
    # In fp32, as the kernels compute: the steps of a float16 gradient underflow.
    wanted = run(caller(sample, "cpu"), arguments(sample, torch.device("cpu"), backward, torch.float32, seed), seed + 1)
    try:
        args = arguments(sample, device, backward, seed=seed)
        results = run(caller(sample, target), args, seed + 1)
        got = {name: result.cpu() for name, result in results.items()}
    except Exception as error:
        return f"it does not build or run ({' '.join(root_cause(error).split())[:400]})"
    held += [args, results]

    tolerance = precision(sample, list(got.values()))
    for name, reference in wanted.items():
        if count := count_wrong(got[name], reference.to(got[name].dtype), tolerance):
            return f"{name} differs from the reference in {count} of {reference.numel()} values"
    return None


def arguments(
    sample: Sample, device: torch.device, backward: bool, floats_as: torch.dtype | None = None, seed: int = 0
) -> Any:
    """The same on every device, and drawn without touching the user's random state."""
    generator = torch.Generator().manual_seed(seed)

    def make(spec: TensorSpec) -> Tensor:
        return spec.random(generator).to(device, floats_as if spec.dtype in KERNEL_FLOATS else None)

    return sample.tensors(make, backward)


def caller(sample: Sample, target: str) -> Callable[..., list[Tensor]]:
    """The sample's op as a function of its arguments."""
    return lambda *args: call(args, sample.config, unguarded(target))


def run(function: Callable[..., list[Tensor]], args: Any, seed: int = 1) -> dict[str, Tensor]:
    """The results, the arguments that it writes, and the gradients."""
    results = function(*args)
    found = {f"result {index}": result.detach() for index, result in enumerate(results)}
    found |= {
        name: getattr(args, name) for name in names_with(type(args), Role.WRITTEN) if getattr(args, name) is not None
    }
    leaves = {name: arg for name, arg in args._asdict().items() if torch.is_tensor(arg) and arg.requires_grad}
    if results := [result for result in results if result.requires_grad]:
        generator = torch.Generator().manual_seed(seed)
        sent = [torch.randn(r.shape, generator=generator, dtype=torch.float32, device="cpu").to(r) for r in results]
        with torch.autograd.set_multithreading_enabled(False):  # the device's autograd thread may be the caller
            grads = torch.autograd.grad(results, list(leaves.values()), sent, materialize_grads=True)
        found |= {f"the gradient of {name}": grad for name, grad in zip(leaves, grads)}
    return found


def precision(sample: Sample, results: Sequence[Tensor]) -> float:
    """A few ulps of the narrowest dtype that the call reads, writes or rounds to."""
    dtypes = {arg.dtype for arg in (*sample.args, *results) if isinstance(arg, (TensorSpec, Tensor))}
    for dtype in (torch.bfloat16, torch.float16):
        if dtype in dtypes or dtype_name(dtype) in sample.config.to_json():
            return 4 * torch.finfo(dtype).eps
    return 1e-4


def count_wrong(got: Tensor, reference: Tensor, precision: float) -> int:
    """A value may also land on the next that its dtype has."""
    dtype, got, reference = reference.dtype, got.double(), reference.double()
    rtol, atol = precision, precision * float(reference.nan_to_num(0, 0, 0).square().mean().sqrt())
    if dtype == torch.int8:
        atol += 1
    else:
        step = torch.finfo(dtype)
        rtol, atol = rtol + step.eps, atol + step.eps * step.tiny
    return int((~torch.isclose(got, reference, rtol, atol, equal_nan=True)).sum())
