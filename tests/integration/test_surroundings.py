"""What a user's process brings along: environment variables, debugging modes, subclasses, meta tensors, no NumPy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vendorfuse
from tests.support.compare import BF16, build, rand
from tests.support.formulas import quick_gelu, rms_norm
from tests.support.observe import fusing, run_python
from vendorfuse import env
from vendorfuse.compiler.options import parse


@pytest.mark.parametrize(
    ("text", "meaning"),
    [*((text, False) for text in ("0", "false", "False", "OFF", " no\r")), *((text, True) for text in ("1", "Yes"))],
)
def test_a_flag_is_read_as_people_type_it(text, meaning, monkeypatch):
    for name in ("SELF_CHECK", "STRICT", "FORCE"):
        monkeypatch.setenv(f"VENDORFUSE_{name}", text)
    assert {env.self_check(), env.strict(), parse(None).strict, parse(None).force} == {meaning}


@pytest.mark.parametrize(
    ("name", "text"), [*((name, "maybe") for name in ("SELF_CHECK", "STRICT", "FORCE", "TARGET")), ("DUMP", "true")]
)
def test_an_unclear_value_is_named(name, text, monkeypatch):
    monkeypatch.setenv(f"VENDORFUSE_{name}", text)
    with pytest.raises(ValueError, match=f"VENDORFUSE_{name}.*'{text}'"):
        parse(None)


def test_the_dump_variable_may_be_switched_off_or_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for text, folder in [("off", ""), ("0", ""), ("~/dump", str(tmp_path / "dump"))]:
        monkeypatch.setenv("VENDORFUSE_DUMP", text)
        assert parse(None).dump == folder


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_record_works_under_detect_anomaly():
    x, weight = rand(4, 64).requires_grad_(), rand(64)
    with torch.autograd.detect_anomaly(), fusing("rms_norm", backward=True) as report:
        torch.compile(rms_norm, backend="vendorfuse")(x, weight).sum().backward()
        assert torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    assert any(launch.backward for launch in report.sites[0].launches)


class Tagged(nn.Parameter):
    """It overrides torch functions, as vLLM's do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [Tagged, lambda t: nn.Parameter(t.as_subclass(Marked))], ids=["parameter", "tensor"])
def test_a_parameter_subclass_keeps_the_kernels(wrap):
    def fn(x, scale, first, second):
        return rms_norm(F.linear(rms_norm(F.linear(rms_norm(x, scale), first), scale), second), scale)

    x, *weights = rand(1, 64), rand(64), rand(64, 64), rand(64, 64)
    compiled, wrapped = build(fn), list(map(wrap, weights))
    with torch.no_grad(), fusing("rms_norm+linear", "rms_norm"):
        results = [compiled(x, *wrapped) for _ in range(2)]
    for result in results:
        torch.testing.assert_close(result.as_subclass(torch.Tensor), fn(x, *weights), rtol=1e-4, atol=1e-4)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        torch._dynamo.graph_break()
        return quick_gelu(self.out(self.norm(y + torch.ones(64, device=x.device))))


@pytest.mark.parametrize("autocast", [False, True])
def test_explain_answers_the_same_for_meta_and_cpu_tensors(autocast, unforced):
    def explained(device):
        with torch.autocast("cpu", BF16, enabled=autocast):
            return vendorfuse.explain(Attention().to(device), "sm90")(torch.ones(2, 4, 64, device=device)).to_dict()

    on_cpu = explained("cpu")
    assert explained("meta") == on_cpu and len(on_cpu["sites"]) >= 3
    assert explained("cpu") == on_cpu


@pytest.mark.slow
def test_without_numpy_the_reason_names_it():
    script = """
import sys
sys.modules["numpy"] = None
import torch, torch._inductor.compile_fx, vendorfuse
torch._inductor.compile_fx.compile_fx = lambda gm, *args, **kwargs: gm.forward
with vendorfuse.record() as report:
    torch.compile(lambda x: x * torch.sigmoid(1.702 * x), backend="vendorfuse")(torch.ones(4, 8))
print(report.sites[0].reason)
"""
    assert "needs NumPy" in run_python("-c", script, TRITON_INTERPRET="1", VENDORFUSE_TARGET="sm90")[0]
