"""A model's rows in the suite, and which rows can share a card."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from vendorfuse.benchmark.models import Request, builtin, diffusion, hugging_face, load
from vendorfuse.benchmark.models.workload import stored_bytes
from vendorfuse.torch_compat.tensors import without_data

PHASES = ("prefill", "decode", "train")
TUNED_MODES = ("max-autotune", "coordinate-descent")
DECODE_BATCHES = (1, 8)
TRAIN_TOKEN_BATCH = 4  # so that the fp32 reference fits on 80 GB
TRAIN_BATCHES = {"llama-3.1-8b": 1}
DEPTHS = {"qwen3-30b-a3b": 4}  # whole, and with its reference, it fits on no card
PROCESS_BYTES = 1.5e9  # a CUDA context and the libraries' workspaces


@dataclass(frozen=True)
class Job:
    """A row, with a rough guess of the device memory that it takes. A row that runs out is tried again alone."""

    request: Request
    weights: float
    activations: float
    layers: int = 1
    also: tuple[str, ...] = ()  # its extra columns
    label: str = ""  # tells it from other rows of its model, phase and batch
    group: str = ""  # its line in the summary, if that is not its phase
    cache: float = 0

    @property
    def effort(self) -> float:
        """Of a compile, only to tell the longer from the shorter."""
        return (
            self.layers
            * {"train": 2.5, "prefill": 1.2}.get(self.request.phase, 1)
            * (4 if self.request.lora_rank else 1)
        )

    @property
    def name(self) -> str:
        name = f"{self.request.model}/{self.request.phase}/{self.request.batch}"
        return f"{name}/{self.label}" if self.label else name

    @property
    def gradients(self) -> float:
        return self.weights if self.request.phase == "train" and not self.request.lora_rank else 0

    @property
    def idle_bytes(self) -> float:
        return PROCESS_BYTES + self.weights + self.cache

    @property
    def building_bytes(self) -> float:
        """For most of a compile. Training holds its activations while the backward is built."""
        return self.idle_bytes + self.activations if self.request.phase == "train" else self.idle_bytes

    @property
    def compiling_bytes(self) -> float:
        return self.idle_bytes + self.activations + self.gradients

    @property
    def measuring_bytes(self) -> float:
        """The reference has weights, gradients and eager's activations in fp32."""
        return self.idle_bytes + 4 * self.activations + 2 * (self.weights + self.gradients) + 3 * self.cache


def jobs(names: Iterable[str], phases: Iterable[str], settings: Request) -> Iterator[Job]:
    """Each model in each phase that it has. `settings` overrides the suite's sizes."""
    for name in names:
        if diffusion.find(name):
            if "prefill" in phases:
                yield _denoising(replace(settings, model=name, batch=settings.batch or 1, seq=None))
            continue
        layers = settings.layers or DEPTHS.get(name)
        architecture, config = hugging_face.class_and_config(name, layers)
        with torch.device("meta"):
            model = architecture(config)
        itemsize = 4 if settings.autocast else getattr(torch, settings.dtype).itemsize
        weights = sum(weight.numel() for weight in model.parameters()) * itemsize
        reads_text, known = model.main_input_name == "input_ids", builtin.find(name)
        usual = known.batch if known else 8
        batches = {
            "prefill": [usual],
            "decode": DECODE_BATCHES if reads_text and model.can_generate() else [],
            "generate": [1] if reads_text and model.can_generate() else [],
            "train": [TRAIN_BATCHES.get(name, TRAIN_TOKEN_BATCH) if reads_text else usual],
        }
        for phase in phases:
            for batch in dict.fromkeys(settings.batch or batch for batch in batches[phase]):
                request = replace(
                    settings,
                    model=name,
                    phase=phase,
                    batch=batch,
                    seq=settings.seq if reads_text else None,
                    layers=layers,
                )
                yield Job(
                    request, weights, _activations(config, request), _layers(config), cache=_cache(config, request)
                )


def _denoising(request: Request) -> Job:
    with without_data():
        workload = load(request, torch.device("cpu"))
    blocks = sum(len(stack) for stack in workload.model.children() if isinstance(stack, torch.nn.ModuleList))
    config = workload.model.config
    activations = workload.batch * workload.seq * 44 * config.num_attention_heads * config.attention_head_dim
    return Job(request, weights=stored_bytes(workload.weights), activations=activations, layers=blocks)


def _activations(config: object, request: Request) -> float:
    """A layer keeps some twenty vectors of its width for a token, and the loss three copies of the logits."""
    sizes = {name: getattr(config, name, 0) for name in ("hidden_size", "vocab_size", "patch_size")}
    length = (config.image_size // sizes["patch_size"]) ** 2 if sizes["patch_size"] else request.seq or 1024
    if request.phase != "train":
        return request.batch * length * 44 * sizes["hidden_size"]
    return request.batch * length * (44 * sizes["hidden_size"] * _layers(config) + 6 * sizes["vocab_size"])


def _cache(config: object, request: Request) -> float:
    if not request.has_cache:
        return 0
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
    return (
        request.batch * request.cache_sizes()[2] * _layers(config) * heads * (getattr(config, "head_dim", 0) or 128) * 4
    )


def _layers(config: object) -> int:
    """With cross-attention, a decoder's layer counts as two."""
    return getattr(config, "num_hidden_layers", 0) * (3 if getattr(config, "is_encoder_decoder", False) else 1)


def waves(jobs: Sequence[Job], max_workers: int, memory: float = math.inf) -> list[list[Job]]:
    """Groups that compile together. Each is in the order of timing: a row frees its memory for the larger ones."""

    def fits(wave: list[Job]) -> bool:
        still_waiting = list(itertools.accumulate((job.idle_bytes for job in reversed(wave)), initial=0.0))[-2::-1]
        return (
            len(wave) <= max_workers
            and sum(job.compiling_bytes for job in wave) <= 0.9 * memory
            and all(job.measuring_bytes + others <= memory for job, others in zip(wave, still_waiting))
        )

    found: list[list[Job]] = []
    # A wave lasts as long as its slowest compile, so the training rows, which are slowest, go together.
    for job in sorted(jobs, key=lambda job: job.request.phase == "train"):
        for wave in found:
            if fits(larger := sorted([*wave, job], key=lambda job: job.measuring_bytes)):
                wave[:] = larger
                break
        else:
            found.append([job])
    return found
