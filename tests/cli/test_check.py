"""The check before a kernel's first use, and `vendorfuse check`."""

import dataclasses
import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.patterns import test_norm_family, test_quant, test_rope, test_rope_streams
from tests.support.compare import BF16, DEVICE, F16, F32, check, rand
from tests.support.formulas import add_rms_norm, gemma_norm, quick_gelu
from tests.support.observe import fusing, launches, lowered, recorded, run_python, sample, without_inductor
from vendorfuse import ops
from vendorfuse.cli import check as check_command
from vendorfuse.cli.main import main
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.ops.gemv.config import GemvArgs, GemvConfig
from vendorfuse.lowering.runtime import availability, self_check
from vendorfuse.lowering.runtime.availability import triton_problem
from vendorfuse.lowering.tuning import autotune

pytestmark = pytest.mark.filterwarnings("error:vendorfuse drops")


@pytest.fixture(autouse=True)
def on_metax(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "metax")
    monkeypatch.delenv("VENDORFUSE_SELF_CHECK")


@pytest.fixture
def plant(monkeypatch):
    """Launch a norm kernel with a wrong constant."""
    assert triton_problem() is None
    from vendorfuse.lowering.runtime import eager

    def planted(name, **wrong):
        def launch(step, launch=eager.launch):
            is_planted = step.kernel.fn.__name__ == name
            launch(dataclasses.replace(step, constants=step.constants | wrong) if is_planted else step)

        monkeypatch.setattr(eager, "launch", launch)

    return planted


def norm_launches(*args):
    with launches() as ran:
        ops.rms_norm(*args)
    return ran["rms_norm_forward"]


def test_a_kernel_is_checked_once_and_leaves_the_random_state_alone():
    x, w = rand(3, 512), rand(512)
    state = torch.get_rng_state()
    assert [norm_launches(x, w), norm_launches(x[:2], w), norm_launches(x.half(), w)] == [2, 1, 2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("name", "value"), [("VENDORFUSE_TARGET", "sm90"), ("VENDORFUSE_SELF_CHECK", "False")])
def test_no_check_on_a_proven_target_or_when_switched_off(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert norm_launches(rand(3, 512)) == 1


@pytest.mark.parametrize(
    ("kernel", "wrong", "message"),
    [
        ("rms_norm_forward", {"OFFSET": 0.9}, "result 0 differs"),
        ("rms_norm_backward", {"OFFSET": 0.9}, "the gradient of x differs"),
        ("rms_norm_forward", {"POWER": None}, "does not build or run"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_one_warning(kernel, wrong, message, plant):
    plant(kernel, **wrong)
    args = rand(3, 1024, dtype=BF16), rand(1024, dtype=BF16)
    with pytest.warns(UserWarning, match=f"rms_norm kernel failed its check on metax: .*{message}"):
        check(gemma_norm, *args, grad=True, compiled=ops.gemma_rms_norm)
    with launches() as ran:
        check(gemma_norm, *args, grad=True, compiled=ops.gemma_rms_norm)
    assert not ran


def test_the_report_says_why_and_other_kernels_stay(plant):
    def fn(x, w):
        return quick_gelu(gemma_norm(x, w))

    plant("rms_norm_forward", OFFSET=0.9)
    with pytest.warns(UserWarning, match="drops a kernel"), vendorfuse.record() as report:
        check(fn, rand(3, 1024), rand(1024), compiled=without_inductor(fn))
    assert lowered(report) == ["quick_gelu"] and "failed its check" in report.sites[0].reason


@pytest.mark.smoke
def test_it_runs_inside_tracing_autocast_and_checkpointing():
    def fn(x, r, w):
        return checkpoint(add_rms_norm, x, r, w, use_reentrant=False)[0] + ops.quick_gelu(x)

    args = rand(3, 1024), rand(3, 1024), rand(1024)
    with torch.autocast(DEVICE, BF16), vendorfuse.record() as report:
        torch.compile(fn, backend="vendorfuse", options={"vendorfuse.target": "kunlunxin"}, dynamic=True)(*args)
    assert lowered(report) == ["add+rms_norm"] and self_check.fault.cache_info().misses == 2
    with torch.inference_mode():
        assert norm_launches(args[0]) == 2


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@pytest.mark.parametrize(("rows", "op"), [(2, "gemv"), (20, "linear")])
def test_a_launch_that_is_wrong_only_when_replayed_is_dropped(rows, op, monkeypatch):
    assert triton_problem() is None
    from vendorfuse.lowering.runtime import replay

    works = replay._Replay.__call__
    monkeypatch.setattr(replay._Replay, "__call__", lambda *args: [result * 2 for result in works(*args)])
    with pytest.warns(UserWarning, match="drops a kernel") as caught, vendorfuse.record() as report:
        check(gated, rand(rows, 64), rand(32, 64), rand(32, 64), compiled=without_inductor(gated))
    assert re.search(f"{op} kernel failed .*when it is launched again", str(caught[0].message)) and not lowered(report)


@pytest.mark.parametrize(("version", "is_checked"), [((3, 6), False), ((3, 7), True)])
def test_on_a_newer_triton_gemv_checks_the_gemm_that_it_takes_for_more_rows(version, is_checked, monkeypatch):
    checked, sm90 = [], targets.named("sm90")
    monkeypatch.setattr("vendorfuse.kernels.compat.VERSION", version)
    monkeypatch.setattr(self_check, "compare", lambda call, *_: checked.append(call))
    x, weight = rand(17, 64, dtype=BF16), rand(32, 64, dtype=BF16)
    availability.why_faulty(GemvArgs(x, weight0=weight, up=weight), GemvConfig(activation="silu"), sm90, False)
    kernels = {launch.kernel for call in checked for launch in recorded("sm90", call)}
    assert kernels >= {"linear_decode", "linear_hopper"} if is_checked else not checked


SPELLINGS = {
    **{name: (*case, test_norm_family.arguments) for name, case in test_norm_family.CASES.items()},
    **{name: ("add+rms_norm+quant", test_quant.after_add(name), test_quant.arguments) for name in test_quant.RECIPES},
    **{fn.__name__: ("rms_norm+rope", fn, test_rope.arguments) for fn in test_rope.SPELLINGS},
    "max norm": ("vector_norm", lambda x, *_: x.abs().amax((0, 2)), test_norm_family.arguments),
    "negative order": ("vector_norm", lambda x, *_: x.norm(-1.5, 1), test_norm_family.arguments),
}


@pytest.mark.parametrize(("turn",), sample(test_rope_streams.ROTATIONS[::-1], every=6))
def test_no_false_alarm_for_two_streams(turn):
    with fusing(test_rope_streams.CAT_ROPE):
        without_inductor(test_rope_streams.double(turn))(*test_rope_streams.two_streams())
    assert self_check.fault.cache_info().misses


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), sample(SPELLINGS, [BF16, F16, F32], every=25))
def test_no_false_alarm(name, dtype):
    patterns, fn, arguments = SPELLINGS[name]
    args = arguments(2, 4, 384 if "quant" in patterns else 96, dtype=dtype)
    for arg in args[: 0 if "quant" in patterns else 2]:
        arg.requires_grad_()
    with fusing(patterns):
        without_inductor(fn)(*args)
    assert self_check.fault.cache_info().misses


# The command


def test_check_prints_the_machine_and_each_result(capsys):
    with launches() as ran:
        assert main(["check", "--target", "ascend", "--only", "rms_norm+rope (partial)"]) == 0
    out = capsys.readouterr().out
    assert ran["rope_backward"] >= 3 and "3 of 3 right" in out and torch.__version__ in out and "ascend" in out
    assert ("interpreter" in out, "eager us" in out) == (DEVICE == "cpu", DEVICE == "cuda")


def test_check_narrows_a_row_that_the_target_declines():
    with launches() as ran:
        assert main(["check", "--target", "kunlunxin", "--only", "groups"]) == 0
    assert ran["rms_norm_forward"] == 3


@pytest.mark.parametrize("name", [name for name, target in targets.TARGETS.items() if target.device_type])
def test_check_goes_through_every_pattern_of_every_target(name, monkeypatch, capsys):
    """The comparisons themselves take a minute for each target: see `test_check_needs_no_setting`."""
    monkeypatch.setattr(self_check, "compare", lambda *_, **__: None)
    monkeypatch.setattr("vendorfuse.cli.check._times_us", lambda *_: [])
    assert main(["check", "--target", name, "--json"]) == 0
    found = [result["pattern"] for result in json.loads(capsys.readouterr().out)["results"]]
    assert found == [example.name for example in fused_ops.examples(targets.named(name)) for _ in range(3)]


def test_check_runs_the_kernel_for_a_few_rows(capsys):
    with launches() as ran:
        assert main(["check", "--target", "SM90", "--only", "Linear+Add (1 row)"]) == 0
    assert ran["linear_decode"] >= 6 and "1x4096" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add+rms_norm", "quick_gelu"])
def test_check_times_our_kernels_against_inductors(name, monkeypatch):
    def cold_us(steps, device):
        """On this clock, each launch of ours takes a microsecond more."""
        times = {}
        for contender, step in steps.items():
            with launches() as ran:
                step()
            times[contender] = [10.0 + bool(ran)] * 3
        return times

    monkeypatch.setattr(autotune, "cold_us", cold_us)
    target = targets.named("sm90")
    example = next(example for example in fused_ops.examples(target) if example.name == name)
    timing = check_command._against_inductor(example.sample(2, 64, BF16), target, torch.device(DEVICE))
    assert (timing.us, timing.baseline_us) == (11, 10)
    result = check_command.Result(name, (2, 64), "bfloat16", None, 1, 2, timing.us, timing.baseline_us)
    assert re.search(r"device us +Inductor us.* 11 +10 ", check_command._table([result]), re.DOTALL)


def test_check_fails_on_a_wrong_result(plant, capsys):
    plant("rms_norm_backward", OFFSET=0.9)
    assert main(["check", "--json", "--only", "add+rms_norm (Gemma)"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["target"] == "metax" and not found["ok"]
    assert ["the gradient of x differs" in result["fault"] for result in found["results"]] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--target", "tpu"], "valid targets"), (["--target", "cpu"], "no kernels"), (["--only", "conv"], "quick_gelu")],
)
def test_check_names_bad_input(flags, cause, capsys):
    assert main(["check", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [["--only", "(p=2, dim=1)"]]
    + [pytest.param(["--target", name], marks=pytest.mark.exhaustive) for name in ("sm90", "gfx942", "kunlunxin")],
)
@pytest.mark.slow
def test_check_needs_no_setting(flags):
    found = json.loads(run_python("-m", "vendorfuse", "check", "--json", *flags)[0])
    assert found["ok"] and len(found["results"]) >= 3 and ("interpreter" in found["mode"]) == (DEVICE == "cpu")
    assert (found["results"][0]["us"] is None) == (DEVICE == "cpu")
