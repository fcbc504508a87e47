"""What a request does to a model's linears: LoRA adapters, and quantised weights under them."""

import torch
from torch import nn

from vendorfuse.benchmark.errors import UsageError, as_usage_error
from vendorfuse.benchmark.models import quantization
from vendorfuse.benchmark.models.packages import imported, require
from vendorfuse.benchmark.models.workload import Request
from vendorfuse.torch_compat.tensors import real_tensors


def check_available(request: Request) -> None:
    """Before the model is built, which may take minutes."""
    if request.lora_rank:
        require("peft", "--lora-rank")
    if request.quantize and request.quantize not in quantization.PLAIN:
        require("torchao", f"--quantize {request.quantize}")
    if request.quantize == "int4" and not torch.cuda.is_available():
        raise UsageError(
            "--quantize int4 needs a CUDA GPU, on which torchao packs the weights for torch's int4 kernel; "
            "--quantize int4-packed needs none"
        )


def convert(model: nn.Module, request: Request) -> None:
    """In place. The adapters are not quantised."""
    base = [module for module in model.modules() if type(module) is nn.Linear]
    if request.lora_rank:
        # Adapters are small enough to have data in a dump too, and peft cannot move those that have none.
        with real_tensors(), as_usage_error(f"cannot add LoRA adapters to {request.model}"):
            _add_lora(model, request.lora_rank)
    if request.quantize:
        with as_usage_error(f"cannot quantise {request.model} to {request.quantize}"):
            quantization.quantize(model, base, request.quantize)


def _add_lora(model: nn.Module, rank: int) -> None:
    """peft freezes the rest, and keeps adapters in fp32. Its usual B of zeros would hide a wrong result."""
    peft, is_training = imported("peft"), model.training
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config)
    model.train(is_training)
