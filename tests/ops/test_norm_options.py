"""The row kernels' options combine: every combination that exists gives its reference's results and gradients."""

import pytest
import torch

from tests.support.compare import DEVICE, F32
from tests.support.observe import launches, sample
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.runtime import self_check
from vendorfuse.lowering.samples import Sample, TensorSpec

# Each is (further tensors, options).
BESIDE = {
    "alone": ("", {}),
    "add": ("residual", {"sum_dtype": "float32"}),
    "scaled add": ("residual", {"branch_factor": 0.3}),
    "weighted add": ("residual branch_weight", {}),
    "norm, add": ("residual branch_weight", {"branch": NormConfig(offset=1.0), "branch_eps": 0.1}),
    "gate first": ("gate", {"gate": "silu", "gate_first": True}),
    "gate after": ("gate", {"gate": "sigmoid"}),
}
STATISTICS = {
    "rms": {},
    "centred": {"centred": True},
    "root": {"divisor": "root"},
    "floored": {"divisor": "floored"},
    "shifted 3-norm": {"divisor": "shifted", "power": 3.0, "subgradient": False},
}
GAINS = {
    "no weight": ("", {}),
    "offset, three consumers": ("weight", {"offset": 1.0, "consumers": 3}),
    "bias": ("weight bias", {}),
    "groups": ("weight", {"groups": 2}),
}
# With dw summed directly, from the programs' shares, and in two passes.
SHAPES = [(5, 44), (520, 12), (2, 33000)]


@pytest.mark.parametrize(("beside", "statistic", "gain", "shape"), sample(BESIDE, STATISTICS, GAINS, SHAPES, every=17))
def test_combination(beside, statistic, gain, shape):
    (tensors, options), (weights, more) = BESIDE[beside], GAINS[gain]
    if "branch" in options and "groups" in more:
        with pytest.raises(ValueError, match="in groups"):
            NormConfig(**options, **more)
        return
    names = ["x", *tensors.split(), *weights.split()]
    inputs = {name: TensorSpec(shape if name in ("x", "residual", "gate") else shape[1:], F32) for name in names}
    call = Sample(NormConfig(**options, **STATISTICS[statistic], **more), NormArgs(**inputs, eps=0.1))
    with launches() as ran:
        assert self_check.compare(call, "sm90", torch.device(DEVICE), backward=True) is None
    assert ran["rms_norm_forward"] and ran["rms_norm_backward"]
