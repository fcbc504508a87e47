"""The jobs that people bring, which are the suite's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bench.models import suite
from vendorfuse.benchmark.models import Request

LLAMA_1B, LLAMA_8B, QWEN, GEMMA = "llama-3.2-1b", "llama-3.1-8b", "qwen3-0.6b", "gemma3-1b"
TUNED, LIGER = ("coordinate-descent",), ("liger",)
LONG = {"seq": 1024, "capacity": 2048}  # a short cache has 128 tokens in 256 slots


class Row(NamedTuple):
    model: str
    batch: int
    settings: dict[str, Any] | None = None  # of its request
    also: tuple[str, ...] = ()


def _lengths(model: str, tokens: int, also: tuple[str, ...] = ()) -> list[Row]:
    """So many tokens, as sequences of 1,024 and of 4,096."""
    return [Row(model, tokens // seq, {"seq": seq}, also) for seq in (1024, 4096)]


# Each group is a line of the summary, and has one phase.
GROUPS = {
    ("decode, batch 1", "decode"): [
        Row(LLAMA_1B, 1, also=TUNED), Row(LLAMA_1B, 1, LONG), Row(QWEN, 1, also=TUNED), Row(GEMMA, 1, LONG),
        Row(LLAMA_8B, 1),
    ],
    ("decode, batch 8 and 32", "decode"): [
        Row(LLAMA_1B, 8), Row(QWEN, 8, LONG), Row(LLAMA_8B, 8, LONG), Row(QWEN, 32), Row(LLAMA_1B, 32, LONG),
    ],
    ("decode, quantised or experts", "decode"): [
        Row(LLAMA_8B, 1, {"quantize": "int8"}, TUNED), Row("qwen3-30b-a3b", 1, also=TUNED),
    ],
    ("a whole generate() call", "generate"): [Row(LLAMA_1B, 1)],
    ("prefill", "prefill"): [*_lengths(LLAMA_1B, 8192), *_lengths(QWEN, 8192), Row(LLAMA_8B, 2, {"seq": 4096})],
    ("image encoders", "prefill"): [Row("clip-vit-b-32", 256), Row("clip-vit-l-14", 64)],
    ("a diffusion step", "prefill"): [Row("sd3.5-medium", 1), Row("flux.1-dev", 1)],
    ("training", "train"): [*_lengths(LLAMA_1B, 4096, LIGER), *_lengths(QWEN, 4096)],
    ("LoRA", "train"): [Row(LLAMA_1B, 4, {"seq": 1024, "lora_rank": 16}, LIGER)],
}  # fmt: skip


def jobs(phases: Sequence[str], settings: Request) -> Iterator[suite.Job]:
    """The batch and the length of `settings` take the place of a row's own."""
    given = {name: value for name in ("batch", "seq") if (value := getattr(settings, name))}
    for (group, phase), rows in GROUPS.items():
        for row in rows if phase in phases else ():
            own = row.settings or {}
            if settings.autocast and "quantize" in own:  # autocast's weights are float32
                continue
            sizes = {"batch": row.batch, **own, **given, **({"capacity": None} if "seq" in given else {})}
            label = "-".join(map(str, own.values()))
            for job in suite.jobs([row.model], [phase], replace(settings, phase=phase, **sizes)):
                yield replace(job, label=label, also=row.also, group=group)
