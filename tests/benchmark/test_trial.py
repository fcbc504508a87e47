"""`vendorfuse bench` and its steps. Where Inductor's own code does not matter, the graphs run eagerly."""

import json
import sys
import types
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.compare import BF16, DEVICE, needs_gpu
from tests.support.models import DECODER, MODELS
from tests.support.observe import ROOT, run_python
from vendorfuse.benchmark import contenders, profiling, timing
from vendorfuse.benchmark.accuracy import AccuracyCheck
from vendorfuse.benchmark.models import Request, Workload, decoding, load
from vendorfuse.benchmark.step import Step
from vendorfuse.benchmark.trial import Method, Trial
from vendorfuse.cli.main import main
from vendorfuse.lowering.ops.norm.config import NormConfig
from vendorfuse.lowering.tuning import timer

SMALL = f"{ROOT / 'tests/support/named_models.py'}:small"
QUICKLY = "--seconds", "0.02", "--rounds", "2"
CPU = torch.device("cpu")


@pytest.fixture
def compiles(monkeypatch):
    """(graph, Inductor's options) for each compile."""
    seen = []

    def compile_fx(gm, inputs, config_patches, **kwargs):
        seen.append((gm, config_patches))
        return gm.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    return seen


def test_json_has_every_figure_for_every_contender(compiles, capsys):
    also = "--also", "coordinate-descent", "--mode", "reduce-overhead"
    assert main(["bench", SMALL, "--train", "--json", "--profile", *also, *QUICKLY]) == 0
    out, err = capsys.readouterr()
    results = json.loads(out)
    assert results["schema_version"] == 1 and results["versions"]["torch"] and "compiling vendorfuse" in err
    assert list(results["contenders"]) == ["eager", "inductor", "vendorfuse", "coordinate-descent"]
    for name, found in results["contenders"].items():
        times = found["time_ms"]["plain"]
        assert 0 < times["min"] <= times["median"] <= times["max"] and 0 < found["error"] < 1e-5
        assert name == "eager" or (found["compile_s"] > 0 and found["profile"]["matmul"]["launches"] >= 3)
    inductor, ours = (results["contenders"][name]["time_ms"]["plain"]["median"] for name in ("inductor", "vendorfuse"))
    assert results["speedup"]["plain"] == inductor / ours and results["sites"] == {"found": 1, "lowered": 1}
    assert any("Dropout is off" in note for note in results["notes"])

    _, (our_graph, our_options), (their_graph, their_options), _ = compiles  # and no recompile
    our_options = {name: value for name, value in our_options.items() if not name.startswith("joint_custom_")}
    assert our_options == their_options and our_options["triton.cudagraphs"]
    assert "vendorfuse" in our_graph.code and "vendorfuse" not in their_graph.code


@pytest.mark.parametrize("phase", ["train", "decode"])
def test_autocast_keeps_fp32_weights_and_is_judged_against_a_run_without_it(phase, tmp_path):
    MODELS["llama"]().config.save_pretrained(tmp_path)
    workload = load(Request(str(tmp_path), phase, 1, 8, autocast=True), CPU)
    step, check = Step(workload), AccuracyCheck(workload)
    assert {weight.dtype for weight in workload.weights} == {torch.float32}
    assert phase == "train" or step()["output 0"].dtype == BF16
    assert check.reference == "float32" and 1e-5 < check(step).error < 0.05 and not check(step).fault


def test_an_extra_column_that_cannot_be_had_is_left_out_with_a_note(compiles, capsys):
    assert main(["bench", SMALL, "--mode", "max-autotune-no-cudagraphs", "--also", "max-autotune", *QUICKLY]) == 0
    out = capsys.readouterr().out
    assert "max-autotune is left out" in out and "vs inductor" in out and len(compiles) == 3


@pytest.mark.usefixtures("norms_only")
def test_a_wrong_result_fails_the_run(compiles, monkeypatch, capsys):
    monkeypatch.setattr(NormConfig, "to_json", lambda self: '{"class": "NormConfig", "offset": 0.01}')
    assert main(["bench", SMALL, *QUICKLY]) == 1
    out = capsys.readouterr().out
    assert "WRONG RESULT from vendorfuse: output 0 is off" in out and out.count("WRONG") == 1


@pytest.mark.parametrize(
    ("options", "cause"), [(["--seconds", "0"], "more than 0"), (["--also", "liger"], "need the package liger-kernel")]
)
def test_a_bad_method_is_one_line(options, cause, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert main(["bench", SMALL, *options]) == 2
    assert cause in capsys.readouterr().err


def test_running_out_of_memory_says_what_to_lower(capsys):
    with mock.patch.object(nn.Linear, "forward", side_effect=torch.OutOfMemoryError):
        assert main(["bench", SMALL]) == 2
    assert "does not fit on the device; lower --batch" in capsys.readouterr().err


@pytest.mark.slow
def test_through_inductor_as_a_user_runs_it():
    out, _ = run_python("-m", "vendorfuse", "bench", SMALL, "--profile", *QUICKLY)
    assert ("no kernel of ours is being timed" in out) == (DEVICE == "cpu") == ("with CUDA graphs" not in out)
    assert "error against float64" in out and "Inductor " in out.partition("ms (launches)")[2]


@needs_gpu
@pytest.mark.slow
@pytest.mark.parametrize("phase", ["prefill", "decode", "train"])
def test_on_a_gpu(phase):
    argv = "bench", "llama-3.2-1b", "--layers", 1, "--seq", 64, "--phase", phase, "--profile", "--json", *QUICKLY
    results = json.loads(run_python("-m", "vendorfuse", *argv)[0])
    ours = results["contenders"]["vendorfuse"]
    assert set(results["speedup"]) == {"plain", "cuda_graph"} and ours["peak_bytes"] > results["weight_bytes"]
    assert {"vendorfuse", "attention"} <= set(ours["profile"])
    assert "matmul" in results["contenders"]["inductor"]["profile"]


# The check of results


@pytest.mark.parametrize("fault", [lambda t: t * 1.1, lambda t: t * torch.nan, lambda t: t[:1]])
def test_one_wrong_gradient_among_larger_ones_is_a_fault(fault):
    workload = Workload(nn.Linear(256, 8, dtype=BF16), (100 * torch.randn(4, 256, dtype=BF16),), {}, train=True)
    check, step, name = AccuracyCheck(workload), Step(workload), "the gradient of bias"
    assert check.reference == "float32" and 0 < check(step).error < 1e-2 and not check(step).fault
    assert check(lambda: step() | {name: fault(step()[name])}).fault


def test_a_model_that_writes_to_its_input_is_checked_from_the_same_start():
    workload = Workload(lambda x: x.add_(1).sin(), (torch.randn(8),), {}, train=False)
    check = AccuracyCheck(workload)
    assert [check(Step(workload)).error < 1e-6 for _ in range(2)] == [True, True]


def test_weights_out_of_reach_are_checked_against_eager():
    linear = nn.Linear(8, 8)
    workload = Workload(lambda x: linear(x), (torch.randn(8),), {}, train=False)
    check = AccuracyCheck(workload)
    assert check.reference == "eager" and "fails in float64" in check.notes[0] and not check(Step(workload)).fault
    assert check(lambda: {"output 0": linear(workload.args[0]).detach() * 1.01}).fault


# Timing


def test_contenders_alternate_and_only_the_second_half_of_a_round_counts(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, queued=0.0, turns=[], since=0.0)

    def call(name, seconds):
        if clock.turns[-1:] != [name]:
            clock.turns.append(name)
            clock.since = clock.now
        is_boosted = clock.now + clock.queued - clock.since < 0.9
        clock.queued += seconds * (0.8 if is_boosted else 1)

    def wait():
        clock.now, clock.queued = clock.now + clock.queued, 0.0

    monkeypatch.setattr(timer, "perf_counter", lambda: clock.now)
    turns = {name: (lambda name=name, s=s: call(name, s), 2.0) for name, s in (("a", 0.01), ("b", 0.02), ("c", 0.04))}
    times = timing.time_interleaved(turns, 2, wait)
    assert "".join(clock.turns) == "abcbca" and 12 < clock.now < 14
    assert [times[name]["median"] for name in "abc"] == pytest.approx([10, 20, 40])


@pytest.mark.parametrize(
    ("a", "b", "rounds"), [([1], [2], 2), ([1], [1.005], 6), ([1.005], [1], 6), ([1, 1.2], [1.2], 6)]
)
def test_a_pair_that_is_too_close_to_tell_apart_gets_more_rounds(a, b, rounds, monkeypatch):
    monkeypatch.setattr(timing, "_steady_ms", lambda call, *_: call())
    calls = {name: mock.Mock(side_effect=times * 6) for name, times in (("a", a), ("b", b), ("c", [1]))}
    timing.time_interleaved({name: (call, 1) for name, call in calls.items()}, 2, None, "ab")
    assert [call.call_count for call in calls.values()] == [rounds, rounds, 2]


def test_a_host_that_changes_its_speed_does_not_move_the_speedup(monkeypatch):
    """It slows to half in the middle of the sixth round, so the two medians fall on either side."""
    monkeypatch.setattr(timing, "_steady_ms", lambda call, *_: call())
    pace = iter([1] * 11 + [2] * 11)
    times = timing.time_interleaved(
        {"theirs": (lambda: 1.1 * next(pace), 1), "ours": (lambda: next(pace), 1)}, 11, None
    )
    assert times["theirs"]["median"] / times["ours"]["median"] == pytest.approx(2.2)
    assert timing.speedup(times["theirs"], times["ours"]) == pytest.approx(1.1)
    assert timing.speedup({"median": 3}, {"median": 2}) == 1.5  # files need not have the rounds


def test_a_baseline_is_compared_only_in_the_rounds_that_it_ran(monkeypatch):
    """The host slows to half while the close pair goes on alone."""
    monkeypatch.setattr(timing, "_steady_ms", lambda call, *_: call())
    pace = iter([1] * 9 + [2] * 12)
    turns = {name: (lambda s=s: s * next(pace), 1) for name, s in {"baseline": 1.5, "inductor": 1, "ours": 1}.items()}
    times = timing.time_interleaved(turns, 3, None, ("inductor", "ours"))
    assert times["baseline"]["median"] / times["ours"]["median"] == pytest.approx(0.75)
    assert timing.speedup(times["baseline"], times["ours"]) == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("rms_norm_forward_3", "vendorfuse"),
        ("triton_red_fused__scaled_dot_product_flash_attention_add_mean_2", "Inductor reductions"),
        ("triton_poi_fused_mm_silu_4", "Inductor pointwise"),
        ("triton_tem_fused__scaled_dot_product_cudnn_attention_mm_1", "matmul"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "matmul"),
        ("fmha_cutlassF_bf16_aligned_64x64_rf_sm80(PyTorchMemEffAttention::AttentionKernel)", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("Memcpy DtoD (Device -> Device)", "copies and fills"),
        ("void at::native::embedding_backward_feature_kernel", "other"),
    ],
)
def test_kinds_of_kernel(kernel, kind):
    assert profiling.kind_of(kernel, {"rms_norm_forward"}) == kind


# Decode and CUDA graphs


class Replayed(TorchDispatchMode):
    """Stands in for a CUDA graph: a replay repeats the ops on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if old is not new:
                    old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Replayed)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, stream: graph)
    for name in ("graph_pool_handle", "current_stream", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    return timing.Graphs()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("vendorfuse.benchmark.models.workload.SPARE_POSITIONS", 2)

    def save(name):
        config = MODELS[name]().config
        config.update({"decoder_start_token_id": 0})
        config.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.mark.parametrize("name", ["llama", "gemma3", "t5"])
def test_a_decode_step_continues_the_prompt_however_often_it_is_called_or_replayed(name, folder, graphs):
    with mock.patch.object(decoding, "workload", wraps=decoding.workload) as made:
        workload = load(Request(folder(name), "decode", batch=2, seq=5, dtype="float32"), CPU)
    model, prompt, _ = made.call_args.args
    text = torch.cat([prompt, prompt[:, :1]], 1)
    wanted = model(**({"input_ids": prompt, "decoder_input_ids": text} if name == "t5" else {"input_ids": text}))
    step = Step(workload)
    _, replay = graphs.capture(step)
    for call in [step, replay] * 4:
        torch.testing.assert_close(call()["output 0"], wanted.logits[:, -1:], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_decode_compiles_once_and_each_contender_is_checked_and_timed_as_a_graph(folder, graphs, compiles, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "cpu")
    monkeypatch.setattr(Trial, "_captures_graphs", True)
    trial = Trial(Request(folder("gemma3"), "decode", seq=4, layers=1), Method(seconds=0.02), CPU, print)
    trial.compile()
    row = trial.measure()
    assert len(compiles) == 3 and row["correct"] and set(row["speedup"]) == {"plain", "cuda_graph"}
    assert "no kernel of ours is being timed" in row["notes"][0]


def test_a_model_that_cannot_be_captured_is_timed_without_graphs(graphs, compiles, monkeypatch):
    monkeypatch.setattr(Trial, "_captures_graphs", True)
    trial = Trial(Request(SMALL.replace("small", "troubled")), Method(seconds=0.01, rounds=1), CPU, print)
    trial.compile()
    row = trial.measure()
    assert list(row["speedup"]) == ["plain"] and sum("cannot be captured" in note for note in row["notes"]) == 3


@pytest.mark.slow
def test_ligers_graph_breaks_reach_only_its_own_column(monkeypatch):
    """Code that ends at a break guards only on what came before it, so it would suit the unpatched model too."""
    forward = torch.compiler.disable(hf.models.llama.modeling_llama.LlamaRMSNorm.forward)
    ran = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: lambda *args: ran.append(gm) or gm.forward(*args)
    )

    def apply(model):
        for layer in model.model.layers:
            layer.input_layernorm.forward = types.MethodType(forward, layer.input_layernorm)

    patches = types.SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN={"llama": apply})
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", patches)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    workload = Workload(model, (torch.ones(1, 4, dtype=torch.long),), {"use_cache": False}, train=False)
    inductor, liger = (contenders.make(name, workload, "default", False) for name in ("inductor", "liger+inductor"))
    graphs = []
    for call in (inductor, liger, inductor):
        ran.clear()
        call()
        graphs.append(len(ran))
    assert graphs[0] == graphs[2] == 1 < graphs[1]


def test_ligers_patches_reach_only_its_own_column(monkeypatch):
    modeling = hf.models.llama.modeling_llama
    original, used, losses = modeling.apply_rotary_pos_emb, [], []

    def apply(model, fused_linear_cross_entropy=True):
        losses.append(fused_linear_cross_entropy)
        modeling.apply_rotary_pos_emb = lambda *args: used.append("rope") or original(*args)
        model.model.norm.register_forward_hook(lambda *_: used.append("norm"))

    patches = types.SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN={"llama": apply})
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", patches)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    workload = Workload(model, (torch.ones(1, 4, dtype=torch.long),), {}, train=True)
    eager, liger = (contenders.make(name, workload, "default", False) for name in ("eager", "liger"))
    wanted = eager()
    assert not used
    torch.testing.assert_close(liger(), wanted)
    eager()
    assert used == ["rope", "rope", "norm"] and modeling.apply_rotary_pos_emb is original
    contenders.make("liger+inductor", workload, "default", False)
    assert losses == [True, False]
