"""What bounds a decode step: the bytes of weights that it reads, and the card's bandwidth."""

import torch
from transformers.pytorch_utils import Conv1D

from bench import timing
from vendorfuse.benchmark.models import Request, Workload, experts
from vendorfuse.benchmark.models.quantization import QuantizedLinear
from vendorfuse.benchmark.models.workload import stored_bytes
from vendorfuse.benchmark.step import Step

MOVED = 2**29  # elements, far more than L2 holds


def measure(workload: Workload, request: Request, device: torch.device) -> dict[str, float]:
    """Further fields of a row."""
    if request.phase != "decode" or device.type != "cuda":
        return {}
    return {"read_weight_bytes": read_bytes(workload), "ceiling_bytes_per_s": _ceiling()}


def read_bytes(workload: Workload) -> int:
    """Of the linears and experts that a step calls, as they are stored: not an embedding, nor an earlier encoder."""
    sizes, routed = [], experts.among(workload.model)

    def count(module: torch.nn.Module, args: tuple[torch.Tensor, ...], _: object) -> None:
        if isinstance(module, QuantizedLinear):
            sizes.append(stored_bytes(module.buffers()))
        elif module in routed:
            chosen = args[1].unique().numel()
            sizes.append(stored_bytes(module.parameters()) * chosen // module.num_experts)
        elif isinstance(module, torch.nn.Linear | Conv1D) or type(module).__name__.endswith("TopKRouter"):
            sizes.append(stored_bytes([module.weight]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        Step(workload)()
    return sum(sizes)


def _ceiling() -> float:
    from bench.ceiling import move

    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(MOVED, dtype=torch.bfloat16, device="cuda")
        microseconds = timing.time_us({"move": lambda x: move([x], [x.dtype], 2048, 4) and None}, [(x,)])["move"]
    return 2 * x.nbytes / microseconds * 1e6
