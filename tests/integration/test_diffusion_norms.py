"""The norms of diffusers' own transformers, at a tiny size."""

import pytest
import torch

import vendorfuse
from tests.support.compare import DEVICE, rand
from tests.support.observe import launches, without_inductor

diffusers = pytest.importorskip("diffusers")

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 2}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
        **HEADS,
    )  # fmt: skip
    return model, (rand(2, 6, 4), rand(2, 3, 8), rand(2, 8), rand(2), rand(6, 3), rand(3, 3))


def sd35():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, joint_attention_dim=8, caption_projection_dim=32,
        pooled_projection_dim=8, pos_embed_max_size=8, dual_attention_layers=(0, 1), qk_norm="rms_norm", **HEADS,
    )  # fmt: skip
    return model, (rand(2, 4, 4, 6), rand(2, 3, 8), rand(2, 8), rand(2))


def pixart():
    model = diffusers.PixArtTransformer2DModel(sample_size=4, cross_attention_dim=32, caption_channels=8, **HEADS)
    return model, (rand(2, 4, 4, 4), rand(2, 3, 8), rand(2))


def wan():
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=32, **HEADS)
    return model, (rand(2, 4, 2, 4, 4), rand(2), rand(2, 3, 8))


@pytest.mark.slow
@pytest.mark.usefixtures("norms_only")
@pytest.mark.parametrize("make", [flux, sd35, pixart, wan])
def test_every_layer_norm_is_modulated(make):
    model, args = make()
    model.to(DEVICE)

    def step(run):
        output = run(*args, return_dict=False)[0]
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()), materialize_grads=True)

    with vendorfuse.record() as report, launches() as ran:
        got = step(without_inductor(model))
    sites = [site for site in report.sites if "layer_norm" in site.patterns]
    assert sites and all(site.kernel and "modulation" in site.patterns for site in sites), report
    assert ran["rms_norm_forward"] >= len(sites)
    torch.testing.assert_close(got, step(model), rtol=1e-3, atol=1e-3)
