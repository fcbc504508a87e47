"""Train a small model on several ranks, check each step against eager, and print what was fused.

torchrun --nproc-per-node 2 examples/distributed.py [ddp | fsdp | tp]
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from demo import Block
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import vendorfuse


def parallel(model: nn.Sequential, kind: str, mesh: dist.DeviceMesh) -> nn.Module:
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp":
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model
    for block in model:  # each rank holds a part of the sequence in the norms, and of the columns between the linears
        styles = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, styles)
    return model


def losses(model: nn.Module, x: Tensor) -> list[float]:
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", default="tp", choices=["ddp", "fsdp", "tp"])
    kind = parser.parse_args().kind
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, at the first compile
        os.environ.setdefault("VENDORFUSE_TARGET", "sm90")
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))  # starts NCCL or gloo

    torch.manual_seed(0)
    model = nn.Sequential(*(Block(64) for _ in range(2))).to(device)
    eager = copy.deepcopy(model)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(2, 8, 64, device=device, requires_grad=True)

    wrapped = parallel(model, kind, mesh)
    for block in model:
        block.compile(backend="vendorfuse")
    with vendorfuse.record() as report:
        ours = losses(wrapped, x)
    torch.testing.assert_close(ours, losses(parallel(eager, kind, mesh), x), rtol=1e-4, atol=1e-5)
    if dist.get_rank() == 0:
        print(f"{report}\n\nThe losses match eager: {', '.join(f'{loss:.4f}' for loss in ours)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
