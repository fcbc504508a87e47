"""Whether our kernels can run on given tensors, here and now."""

import contextlib
import contextvars
import functools
import importlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vendorfuse.lowering import faults, launches, self_check, targets
from vendorfuse.lowering.fused_op import Variant, dtype_name, target_name
from vendorfuse.torch_compat import hint, inductor_knows, is_plain

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_LAUNCHERS = ("rms_norm", "rope", "quick_gelu", "vector_norm", "linear", "decode")
_switched_off = contextvars.ContextVar("kernels_switched_off", default=False)


@functools.cache
def triton_problem() -> str | None:
    """Load the kernels on first use, or say with one warning why that cannot be done."""
    try:
        from vendorfuse.kernels.compat import IMPORTED_IN_ANOTHER_MODE
    except ImportError as error:
        problem = _why_not_imported(error)
    else:
        if not IMPORTED_IN_ANOTHER_MODE:
            for name in _LAUNCHERS:
                importlib.import_module(f"vendorfuse.lowering.{name}.launch")
            return None
        problem = "TRITON_INTERPRET changed after Triton was imported; set it before Python starts"
    warnings.warn(f"vendorfuse leaves everything to Inductor and PyTorch: {problem}", stacklevel=2)
    return problem


def _why_not_imported(error: ImportError) -> str:
    if error.name == "triton":
        return f"Triton is not installed ({error}); install the `triton` extra"
    if error.name == "numpy":
        return "Triton's interpreter needs NumPy, which is not installed; install `numpy`"
    return f"Triton cannot be imported ({error})"


def interpreting() -> bool:
    if triton_problem():
        return False
    from vendorfuse.kernels.compat import INTERPRETED

    return bool(INTERPRETED)


def why_unsupported(target: targets.Target, tensors: Sequence[torch.Tensor]) -> str | None:
    """What the target's kernels lack for these tensors, wherever the tensors are."""
    if not target.device_type:
        return f"the {target.name} target has no kernels"
    for tensor in tensors:
        if not is_plain(tensor):
            return f"no kernel takes a {type(tensor).__name__}"
        if tensor.dtype not in DTYPES:
            return f"no kernel computes in {dtype_name(tensor.dtype)}"
        if tensor.device != tensors[0].device:
            return f"its tensors are on both {tensors[0].device} and {tensor.device}"
    if hint(tensors[0].numel()) == 0:
        return "it is empty"
    return None


def why_not_runnable(target: targets.Target, device: torch.device) -> str | None:
    if problem := triton_problem():
        return problem
    # Every target's kernels are plain Triton, so they run on any GPU that has it.
    if device.type in (target.device_type, "cuda") or (device.type == "cpu" and interpreting()):
        return None
    advice = "; TRITON_INTERPRET=1 runs them there" if device.type == "cpu" else ""
    return f"{target.name} kernels do not run on {device.type} tensors{advice}"


def has_inductor(target: targets.Target, device: torch.device) -> bool:
    return target.has_inductor and (device.type in ("cpu", "meta", "cuda") or inductor_knows(device))


def why_dropped(target: targets.Target, variant: Variant, tensors: Sequence[Any], backward: bool) -> str | None:
    """What is known to be wrong with the kernels for this call."""
    return faults.why_dropped(variant.op) or _failed_check(target, variant, tensors, backward)


def _failed_check(target: targets.Target, variant: Variant, tensors: Sequence[Any], backward: bool) -> str | None:
    """Only what has never run on the target's own hardware is checked."""
    if (target.proven and variant.proven) or not self_check.is_on():
        return None
    probes = [*variant.miniatures(tensors), *variant.borrowed_kernels(target, tensors)]
    found = (self_check.fault(probe, target.name, tensors[0].device, backward) for probe in probes)
    return next(filter(None, found), None)


def kernels_apply(variant: Variant, build: str, *tensors: torch.Tensor | None) -> bool:
    """The tensors are the op's, in its order."""
    given = [tensor for tensor in tensors if torch.is_tensor(tensor)]
    target = targets.choose(target_name(build), given[0].device)
    if why_unsupported(target, given) or variant.why_too_large(target, tensors):
        return False
    if launches.is_recording():  # as the target would on its own device
        return not triton_problem()
    if _switched_off.get() or why_not_runnable(target, given[0].device):
        return False
    return not _failed_check(target, variant, tensors, torch.is_grad_enabled() and any(t.requires_grad for t in given))


@contextlib.contextmanager
def kernels_switched_off() -> Iterator[None]:
    """Fused ops called eagerly inside the block use their PyTorch definitions."""
    token = _switched_off.set(True)
    try:
        yield
    finally:
        _switched_off.reset(token)
