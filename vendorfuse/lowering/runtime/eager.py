"""Launching a plan through Triton's own launcher, or its interpreter. Needs Triton."""

from typing import Any

import torch
from torch import Tensor

from vendorfuse.kernels.compat import INTERPRETED, accepted_options, interpreted_launch
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.padding import padded_behind
from vendorfuse.lowering.runtime.plan import Launch
from vendorfuse.torch_compat.tensors import plain_alias


def run(op: KernelOp, *inputs: Any) -> list[Tensor]:
    results = op.results_for(inputs)
    for step in op.plan_for(inputs, results):
        assert isinstance(step, Launch)
        launch(step)
    return results


def launch(step: Launch) -> None:
    kernel, device = step.kernel[step.grid], step.args[0].device
    with padded_behind(step.args, step.writes, step.overhang) as args:
        if INTERPRETED:
            with interpreted_launch():
                kernel(*map(plain_alias, args), **step.constants)
        else:
            with torch.get_device_module(device).device(device):  # Triton uses the current one
                kernel(*args, **accepted_options(step.options), **step.constants)
