"""Programmatic dependent launch, by which a kernel starts while the one before it still runs."""

from dataclasses import replace

import torch

from vendorfuse.lowering.runtime import availability, recording
from vendorfuse.lowering.runtime.plan import Launch
from vendorfuse.lowering.targets.base import Target


def is_available(target: Target, device: torch.device) -> bool:
    from vendorfuse.kernels.compat import launch_options

    if not target.chains_launches or not availability.runs_on_own_hardware(target, device):
        return False
    return recording.is_active() or "launch_pdl" in launch_options()


def applied(launch: Launch, uses_pdl: bool) -> Launch:
    options = {"launch_pdl": True} if uses_pdl else {}
    return replace(launch, options=launch.options | options, constants=launch.constants | {"PDL": uses_pdl})
