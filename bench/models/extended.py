"""Rows at cut depth, away from the suite's usual sizes and settings, where a backend is most likely to lose."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import nn

from bench.models import suite
from vendorfuse.benchmark.models import Request, diffusion

MODELS = ("llama-3.2-1b", "qwen3-0.6b")
LAYERS = 4
BASELINES = (*suite.TUNED_MODES, "liger+inductor")


def jobs(models: Sequence[str], phases: Sequence[str], settings: Request) -> Iterator[suite.Job]:
    def rows(label: str, phases: Sequence[str], **changes: object) -> Iterator[suite.Job]:
        found = suite.jobs(models, phases, replace(settings, **changes))
        return (replace(job, label=label) for job in found if job.request.phase != "decode" or job.request.batch == 1)

    many_tokens = [phase for phase in phases if phase != "decode"]
    yield from (replace(job, also=BASELINES) for job in rows("rivals", phases))
    for job in rows("no-mask", many_tokens):
        if not diffusion.find(job.request.model):  # which refuses the setting
            yield replace(job, request=replace(job.request, mask="none"), also=suite.TUNED_MODES)
    for seq in (128, 2048):
        yield from rows(str(seq), many_tokens, batch=1, seq=seq)
    yield from rows("dynamic", phases, dynamic=True)
    yield from rows("autocast", phases, autocast=True)
    for phase in many_tokens:
        yield suite.Job(
            Request(f"{__name__}:convnet", phase, batch=64, dtype=settings.dtype), weights=0, activations=2e9
        )


def convnet(batch: int) -> tuple[nn.Module, tuple[torch.Tensor]]:
    """It has none of our patterns, so it must run exactly as under Inductor."""
    widths = 3, 64, 128, 256, 512
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, 2), nn.GroupNorm(8, b), nn.ReLU()) for a, b in pairwise(widths)]
    return nn.Sequential(*stages), (torch.randn(batch, 3, 224, 224),)
