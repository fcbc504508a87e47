"""Compile a small model, check it against eager, and print what was fused."""

import os

import torch
from torch import Tensor, nn

import vendorfuse


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(self.norm(x))
        return x + self.down(hidden * torch.sigmoid(1.702 * hidden))


def main() -> None:
    if torch.cuda.is_available():
        device = "cuda"
        print(f"Running on the GPU: {torch.cuda.get_device_name()}")
    else:
        device = "cpu"
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, at the first compile
        target = os.environ.setdefault("VENDORFUSE_TARGET", "sm90")
        print(f"No GPU: running the {target} kernels under Triton's interpreter, which checks numbers, not speed")

    torch.manual_seed(0)
    model = nn.Sequential(*(Block(128) for _ in range(3))).to(device)
    x = torch.randn(2, 16, 128, device=device, requires_grad=True)

    with vendorfuse.record() as report:
        output = torch.compile(model, backend="vendorfuse")(x)
    print(f"\n{report}\n")

    expected = model(x)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (output, expected)]
    for name, (ours, eager) in {"output": (output, expected), "gradient": gradients}.items():
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
        print(f"The {name} matches eager: largest difference {(ours - eager).abs().max():.1e}")


if __name__ == "__main__":
    main()
