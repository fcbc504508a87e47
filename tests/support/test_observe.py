"""The checks that other tests rest on can fail."""

import math
from unittest import mock

import pytest
import torch.nn.functional as F

from tests.support.compare import rand
from tests.support.observe import fusing, sample, without_inductor
from vendorfuse.lowering import gradients


@pytest.mark.parametrize("every", range(1, 13))
@pytest.mark.parametrize("lengths", [(6, 3), (4, 2), (2, 6), (5, 3, 2), (4, 4, 4, 2)], ids=str)
def test_a_sample_spreads_over_every_axis(lengths, every):
    cases = sample(*map(range, lengths), every=every)
    taken = [case.values for case in cases if not case.marks]
    assert len({case.values for case in cases}) == math.prod(lengths) and len(taken) == math.ceil(len(cases) / every)
    assert [len(set(values)) for values in zip(*taken)] == [min(length, len(taken)) for length in lengths]


def layer(x, w):
    return F.silu(F.linear(x, w))


def mlp(x, w):
    return F.linear(layer(x, w), w)


def leaves():
    return [rand(32, 32).requires_grad_() for _ in range(2)]


def test_a_linear_with_no_backward_is_noticed():
    with pytest.raises(AssertionError, match="no backward ran"), fusing("linear", backward=True):
        without_inductor(layer)(*leaves())


def test_a_backward_that_falls_back_is_noticed():
    compiled = without_inductor(mlp)
    with fusing("linear+linear", backward=True):
        compiled(*leaves()).sum().backward()
    with (
        pytest.raises(AssertionError, match="the backward launched"),
        mock.patch.object(gradients, "need_reference", return_value=True),
        fusing("linear+linear", backward=True),
    ):
        without_inductor(lambda *args: mlp(*args))(*leaves()).sum().backward()
