"""Functions for the command line to name, as `tests/support/named_models.py:function`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.formulas import quick_gelu, rms_norm

MARKUP = '<img src=x onerror="alert(1)">&amp;\\N'


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.linear = nn.Parameter(torch.ones(width)), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(rms_norm(x, self.weight))


class Stack(nn.Module):
    def __init__(self, layers, checkpointed=False):
        super().__init__()
        self.layers, self.checkpointed = nn.ModuleList(Block(64) for _ in range(layers)), checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x


def stack(batch=8, layers=3):
    print("building the model")
    return Stack(layers), (torch.randn(batch, 64),)


def checkpointed(layers):
    return Stack(layers, checkpointed=True), {"x": torch.randn(8, 64)}


def troubled():
    """One site that is lowered, one that is left to Inductor, a near miss, and two kinds of graph break."""

    def model(x):
        y = quick_gelu(x)
        print("running the model")  # the first break
        return looping(y), quick_gelu(x.cos()), x * torch.sigmoid(1.5 * x)

    def looping(x):
        for _ in range(2):
            if x.sum() > 0:  # the second break
                x = x - 1
        return x

    return model, (torch.randn(4, 32),)


def with_markup():
    """In a module's name and in a source file's."""
    scope = {"torch": torch, "__name__": __name__}
    exec(compile("def forward(self, x): return x * torch.sigmoid(1.702 * x)", f"/{MARKUP}.py", "exec"), scope)
    model = nn.Sequential()
    model.add_module(MARKUP, type("Activation", (nn.Module,), {"forward": scope["forward"]})())
    return model, (torch.randn(4, 32),)


def small():
    return nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 16), nn.Dropout(0.5)), (torch.randn(4, 16),)


def no_args():
    return nn.Identity()


def bare_tensor():
    return nn.Identity(), torch.ones(1)


def wrong_shape():
    return nn.Linear(3, 3), (torch.ones(4),)


def raises():
    raise RuntimeError("no such checkpoint\nand a second line")
