"""A residual stream that starts transposed, as after a convolution, is row-major between our norms."""

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support.compare import BF16, DEVICE, F32, check, rand, without_recompiling
from tests.support.observe import fusing, lowered, rest_in_eager, without_inductor
from vendorfuse.lowering.layout import is_transposed
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def encoder(features, positions, w, between=lambda stream: stream):
    stream = F.dropout(F.gelu(features).mT + positions, 0.1, training=False)
    for _ in range(2):
        stream = between(stream + norm(stream) @ w)
    return norm(stream)


def tensors(dtype=F32, tokens=5, width=32):
    return rand(2, width, tokens, dtype=dtype), rand(tokens, width, dtype=dtype), rand(width, width, dtype=dtype) / 8


def returning_the_stream(features, positions, w):
    streams = []
    return encoder(features, positions, w, lambda stream: streams.append(stream) or stream), *streams


def updating_the_stream(features, positions, w):
    first = features.mT + positions
    branch = norm(first) @ w
    second = first.clone().mul_(2) + branch
    y = norm(second)
    return y, norm(second.clone().add_(1) + branch)


def viewing_the_stream(features, positions, w):
    y, first, _ = returning_the_stream(features, positions, w)
    return y, first.mT.view(2, -1) * 2, first.as_strided((7,), (3,)) * 2


def copying_without_a_gradient(features, positions, w):
    first = features.mT + positions
    branch = norm(first) @ w
    with torch.no_grad():
        copy = first.clone()
    return norm(copy + branch)


pytestmark = pytest.mark.usefixtures("norms_only")


@pytest.mark.parametrize(
    "fn", [encoder, returning_the_stream, updating_the_stream, viewing_the_stream, copying_without_a_gradient]
)
def test_values_strides_and_gradients_are_eagers(fn):
    compiled = without_inductor(fn)
    with fusing("add+layer_norm", backward=True):
        check(fn, *tensors(), grad=True, compiled=compiled)
    with kernels_switched_off():
        check(fn, *tensors(), grad=True, compiled=compiled)


def test_only_the_first_norm_reads_a_transposed_tensor():
    graphs = []

    def backend(gm, inputs):
        graphs.append(gm.graph)
        return rest_in_eager(gm, inputs)

    check(encoder, *tensors(BF16), compiled=torch.compile(encoder, backend=backend))
    calls = graphs[0].find_nodes(op="call_function", target=torch.ops.vendorfuse.rms_norm.default)
    read = [[node.meta["example_value"] for node in call.all_input_nodes] for call in calls]
    assert [any(map(is_transposed, inputs)) for inputs in read] == [True, False, False]


def test_dynamic_shapes():
    compiled = without_inductor(returning_the_stream, dynamic=True)
    with fusing("add+layer_norm"):
        check(returning_the_stream, *tensors(), compiled=compiled)
        check(returning_the_stream, *tensors(tokens=7, width=24), compiled=without_recompiling(compiled))


@pytest.mark.slow
def test_through_inductor():
    with fusing("add+layer_norm", backward=True):
        check(returning_the_stream, *tensors(), grad=True)


def explain(fn, tokens, width):
    shapes = (2, width, tokens), (tokens, width), (width, width)
    return vendorfuse.explain(fn, "sm90")(*(torch.empty(shape, dtype=BF16, device=DEVICE) for shape in shapes))


@pytest.mark.usefixtures("unforced")
def test_a_large_stream_is_lowered():
    assert lowered(explain(encoder, 4096, 768)) == ["add+layer_norm"] * 3


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize(
    ("fn", "tokens", "width", "reason"),
    [
        (encoder, 64, 768, "a copy would not pay"),
        (encoder, 32768, 96, "a copy would not pay"),
        (lambda features, positions, w: norm(features.mT + positions), 4096, 768, "a copy would not pay"),
        (returning_the_stream, 4096, 768, "with eager's strides"),
    ],
)
def test_declined_with_a_reason(fn, tokens, width, reason):
    assert reason in explain(fn, tokens, width).sites[-1].reason
