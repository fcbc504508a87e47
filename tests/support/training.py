"""A small residual network, and a comparison of its training with eager's."""

import contextlib
import copy
import functools

import torch
from torch import nn

import vendorfuse
from tests.support.compare import DEVICE, F64, assert_matches, rand
from tests.support.formulas import quick_gelu
from tests.support.observe import launches
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.report.model import publish
from vendorfuse.torch_compat.inductor import aot_eager
from vendorfuse.torch_compat.tensors import is_dtensor

WIDTH = 32


class Block(nn.Module):
    def __init__(self, eps=1e-6):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x):
        return x + self.down(quick_gelu(self.up(self.norm(x))))


class Network(nn.Sequential):
    def forward(self, x):  # Dynamo would skip torch's own, and compile each block alone
        return super().forward(x)


def network(layers=2):
    return Network(*(Block(eps=10.0 ** -(3 + layer)) for layer in range(layers))).to(DEVICE)


def rest_in_aot_eager(gm, inputs):
    """Our pass and AOTAutograd, without Inductor's seconds."""
    publish(fuse(gm, parse(None)))
    return aot_eager(gm, inputs)


@contextlib.contextmanager
def fusing_norms(backward=True):
    """Assert that the network's norms and activations are lowered, whatever joins them, and that their kernels run."""
    with vendorfuse.record() as report, launches() as ran:
        yield report
    sites = [site for site in report.sites if {"rms_norm", "quick_gelu"}.intersection(site.patterns)]
    assert {"rms_norm", "quick_gelu"} <= {name for site in sites for name in site.patterns}, report
    assert all(ran[site.kernel] for site in sites) and bool(ran["rms_norm_backward"]) == backward, (report, ran)


def whole(tensor):
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def train(model, call, batches):
    """Each step's loss and gradients, by name."""
    found = {}
    for step, batch in enumerate(batches):
        model.zero_grad()
        loss = whole(call(batch).square().mean())
        loss.backward()
        found[f"loss {step}"] = loss.detach()
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                found[f"{name} {step}"] = whole(weight.grad).clone()
                with torch.no_grad():
                    weight -= 0.1 * weight.grad
    return found


def check_training(model, prepare, batches=None, wrap=lambda model: model):
    """`prepare` gives the compiled callable of a wrapped model, which must train as the wrapped model does."""
    batches = batches or [rand(2, 6, WIDTH) for _ in range(2)]

    def run(dtype, prepare=lambda model: model):
        wrapped = wrap(copy.deepcopy(model).to(dtype))
        return train(wrapped, prepare(wrapped), [batch.to(dtype, copy=True) for batch in batches])

    eager, exact, got = run(torch.float32), run(F64), run(torch.float32, prepare)
    stock = functools.cache(lambda: run(torch.float32, torch.compile))
    assert got.keys() == eager.keys()
    for name in eager:
        # One rank must not train alone.
        inductor = None if torch.distributed.is_initialized() else lambda name=name: stock()[name]
        assert_matches(name, got[name], eager[name], exact[name], inductor)
