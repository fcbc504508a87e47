"""Whether an op's kernels can run on given tensors, here and now."""

import functools
import warnings
from typing import Any

import torch

from vendorfuse import env
from vendorfuse.lowering import targets
from vendorfuse.lowering.args import dtypes_of, roles
from vendorfuse.lowering.config import OpConfig, dtype_name
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.runtime import fallback, recording, self_check
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.inductor import inductor_knows
from vendorfuse.torch_compat.sizes import hint
from vendorfuse.torch_compat.tensors import is_plain

PROVEN_TRITON = (3, 6)  # Gluon changes between releases, and so does the launcher that a replay calls


@functools.cache
def triton_problem() -> str | None:
    """Import Triton on first use, or say with one warning why that cannot be done."""
    try:
        from vendorfuse.kernels.compat import IMPORTED_IN_ANOTHER_MODE
    except ImportError as error:
        problem = _why_not_imported(error)
    else:
        if not IMPORTED_IN_ANOTHER_MODE:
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


def why_unsupported(args: Any, config: OpConfig, target: Target) -> str | None:
    """What the target's kernels lack for this call, wherever its tensors are."""
    if not target.device_type:
        return f"the {target.name} target has no kernels"
    first = args[0]
    for tensor, role in zip(args, roles(type(args)).values()):
        if not isinstance(tensor, torch.Tensor):
            continue
        if not is_plain(tensor):
            return f"no kernel takes a {type(tensor).__name__}"
        if tensor.dtype not in dtypes_of(role):
            return f"no kernel computes in {dtype_name(tensor.dtype)}"
        if tensor.device != first.device:
            return f"its tensors are on both {first.device} and {tensor.device}"
    if hint(first.numel()) == 0:
        return "it is empty"
    return op_of(config).why_unsupported(args, config, target)


def why_not_runnable(target: Target, device: torch.device) -> str | None:
    if problem := triton_problem():
        return problem
    # Every target's kernels are plain Triton, so they run on any GPU that has it.
    if device.type in (target.device_type, "cuda") or (device.type == "cpu" and interpreting()):
        return None
    advice = "; TRITON_INTERPRET=1 runs them there" if device.type == "cpu" else ""
    return f"{target.name} kernels do not run on {device.type} tensors{advice}"


def runs_on_own_hardware(target: Target, device: torch.device) -> bool:
    """Whether a launch may use what only that has."""
    if recording.is_active():
        return True
    return not interpreting() and targets.detect(device).name in (target.name, target.family)


def has_inductor(target: Target, device: torch.device) -> bool:
    return target.has_inductor and (device.type in ("cpu", "meta", "cuda") or inductor_knows(device))


def why_faulty(args: Any, config: OpConfig, target: Target, backward: bool) -> str | None:
    """What is known to be wrong with the kernels for this call."""
    return fallback.why_failed(op_of(config).kernel_ops) or why_self_check_fails(args, config, target, backward)


def why_self_check_fails(args: Any, config: OpConfig, target: Target, backward: bool) -> str | None:
    """Only what has never run on the target's own hardware is checked."""
    from vendorfuse.kernels.compat import VERSION

    op = op_of(config)
    is_proven = target.proven and (VERSION == PROVEN_TRITON or not op.is_replayed)
    if is_proven or not env.self_check():
        return None
    samples = op.self_check_samples(args, config, target)
    return next(
        filter(None, (self_check.fault(sample, target.name, args[0].device, backward) for sample in samples)), None
    )
