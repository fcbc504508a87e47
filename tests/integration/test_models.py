"""Unmodified transformers models."""

import copy
import functools
import statistics
from collections import Counter

import pytest
import torch
import transformers as hf

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, _InFloat64, assert_matches, needs_gpu
from tests.support.models import KINDS, MODELS, OTHER_MODELS, count_calls, inputs
from tests.support.observe import fusing, launches, lowered, needs_hopper, rest_in_eager, sample


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), sample(MODELS | OTHER_MODELS, [BF16, F32, F16], every=4))
def test_every_norm_and_quick_gelu_is_found(name, dtype):
    model, kwargs = (MODELS | OTHER_MODELS)[name]().to(dtype).eval(), inputs(name, "cpu", dtype)
    report = vendorfuse.explain(model, "sm90")(**kwargs)
    assert Counter(p for site in report.sites for p in site.patterns if p in KINDS.values()) == count_calls(
        model, kwargs
    )
    assert len(lowered(report)) == len(report.sites) > 0


@pytest.mark.parametrize(
    ("name", "per_layer"),
    [
        ("llama", {"linear_decode": 4}),
        ("gemma3", {"linear_decode": 4, "rope_pair": 1}),
        pytest.param("qwen3", {"linear_decode": 4, "rope_pair": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_decoder_layer_comes_to_four_launches(name, per_layer):
    model, ids = MODELS[name]().to(DEVICE, BF16), torch.randint(3, 96, (8, 1)).to(DEVICE)
    with torch.no_grad():
        with vendorfuse.record() as report, launches() as ran:
            got = torch.compile(model, backend=rest_in_eager, fullgraph=True)(ids).logits
        eager = model(ids).logits
        with _InFloat64():
            assert_matches("logits", got, eager, model.double()(ids).logits)
    assert ran == Counter(per_layer) + Counter(per_layer) + Counter(linear_decode=1)  # and the head
    prefetching = [site.launches[0].constants["PREFETCH"] for site in report.sites if site.kernel == "linear_decode"]
    assert prefetching == [False] + [True] * 8


@pytest.mark.slow
def test_generate_with_a_static_cache_goes_through_the_decode_kernels():
    model, ids = MODELS["llama"]().to(DEVICE), torch.randint(3, 96, (2, 5)).to(DEVICE)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "use_cache": True}
    expected = model.generate(ids, **settings)
    config = hf.CompileConfig(backend="vendorfuse", fullgraph=True)
    config._compile_all_devices = True  # else it compiles only on a GPU
    with fusing("rms_norm+linear", "rope+attention", "linear+add"):
        assert torch.equal(
            model.generate(ids, **settings, cache_implementation="static", compile_config=config), expected
        )


@pytest.mark.slow
@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", {"rms_norm": 1, "add+rms_norm": 4}),
        ("qwen3", {"rms_norm": 1, "add+rms_norm": 4, "rms_norm+rope": 4}),
        ("gemma3", {"rms_norm+add+rms_norm": 4, "rms_norm+rope": 4}),
        ("granite", {"add+rms_norm": 4}),
        ("clip", {"quick_gelu": 4, "add+layer_norm": 6, "vector_norm": 2}),
    ],
)
def test_what_pays(name, kinds):
    report = vendorfuse.explain((MODELS | OTHER_MODELS)[name]().to(BF16), "sm90")(**inputs(name, "cpu", BF16))
    assert Counter(lowered(report)) == kinds | {"attention": 2}


@pytest.mark.parametrize(("name", "kind"), [("mamba2", "gate+rms_norm"), ("qwen3_next", "rms_norm+gate")])
@pytest.mark.slow
def test_gates_are_found(name, kind):
    assert kind in lowered(vendorfuse.explain(OTHER_MODELS[name]().to(BF16), "sm90")(**inputs(name, "cpu", BF16)))


class Trial:
    """A model's output and gradients, by name: in eager, in float64, and under any backend."""

    def __init__(self, name, dtype):
        self.name, self.dtype = name, dtype
        self.model, self.kwargs = MODELS[name]().to(DEVICE, dtype), inputs(name, DEVICE, dtype)
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.dim() == 1:  # norms start as the identity, which would hide a misread weight
                    parameter.add_(torch.randn_like(parameter), alpha=0.1)
        self.eager = self._run(self.model, self.model, self.kwargs)
        wide = copy.deepcopy(self.model).double()
        wide_kwargs = {key: t.double() if t.is_floating_point() else t for key, t in self.kwargs.items()}
        with _InFloat64():
            self.exact = self._run(wide, wide, wide_kwargs)

    def _run(self, model, call, kwargs):
        output = call(**kwargs)
        result = torch.cat([output.text_embeds, output.image_embeds]) if self.name == "clip" else output.logits
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(self.dtype).to(result)
        parameters = dict(model.named_parameters())
        grads = torch.autograd.grad(result, list(parameters.values()), upstream, materialize_grads=True)
        return {"output": result.detach(), **dict(zip(parameters, grads))}

    def compiled(self, backend):
        return self._run(self.model, torch.compile(self.model, backend=backend), self.kwargs)

    def through_our_kernels(self, backend):
        with vendorfuse.record() as report, launches() as ran:
            results = self.compiled(backend)
        sites, calls = Counter(site.kernel for site in report.sites), count_calls(self.model, self.kwargs)
        normalised = sum("vector_norm" in site.patterns for site in report.sites)
        assert ran["rms_norm_forward"] == sites["rms_norm_forward"] and ran["rope_forward"] == sites["rope_forward"]
        assert ran["rms_norm_backward"] + ran["rope_backward"] == calls["rms_norm"] + calls["layer_norm"] + normalised
        assert ran["quick_gelu"] == 2 * sites["quick_gelu"] and ran["linear"] >= sites["linear"]
        assert sum("quick_gelu" in site.patterns for site in report.sites if site.kernel) == calls["quick_gelu"]
        return results


def distance(a, b):
    return float((a.float() - b).norm() / b.norm())


NORM_MODELS = [name for name in MODELS if name != "clip"]


@pytest.mark.slow
@pytest.mark.usefixtures("norms_only")
@pytest.mark.parametrize(("name", "dtype"), sample(NORM_MODELS, [BF16, F32], every=2))
def test_the_norms_of_a_model_meet_the_accuracy_rule(name, dtype):
    """The output and the norms' own gradients, with the rest run eagerly. See docs/numerics.md for why."""

    trial = Trial(name, dtype)
    for key, got in trial.through_our_kernels(rest_in_eager).items():
        if key == "output" or got.dim() == 1:
            assert_matches(key, got, trial.eager[key], trial.exact[key])
        assert distance(got, trial.exact[key]) <= 1.5 * distance(trial.eager[key], trial.exact[key]), key


@pytest.mark.slow
@pytest.mark.usefixtures("norms_only")
def test_clip_with_its_norms_and_quick_gelus_fused_is_as_accurate_as_eager():
    """Over three draws of the weights: in one, a single gradient's error is anything from 0.6 to 1.54 times eager's."""
    runs = []
    for _ in range(3):
        torch.compiler.reset()
        trial = Trial("clip", BF16)
        results = trial.through_our_kernels(rest_in_eager)
        assert_matches("output", results["output"], trial.eager["output"], trial.exact["output"])
        runs.append((results, trial.eager, trial.exact))
    assert not torch.equal(runs[0][0]["output"], runs[1][0]["output"])
    vectors = [key for key in results if results[key].dim() <= 1]  # pooled: some have a true gradient of zero
    for keys in [vectors, *([key] for key in results if key not in vectors)]:
        got, eager, exact = (torch.cat([run[key].flatten() for run in draws for key in keys]) for draws in zip(*runs))
        assert distance(got, exact) <= 1.5 * distance(eager, exact), keys


@pytest.mark.slow
def test_clip_with_its_linears_fused_too():
    trial = Trial("clip", BF16)
    results = trial.through_our_kernels(rest_in_eager)
    assert_matches("output", results["output"], trial.eager["output"], trial.exact["output"])
    matrices = [key for key in results if results[key].dim() > 1]
    ratios = [distance(results[k], trial.exact[k]) / distance(trial.eager[k], trial.exact[k]) for k in matrices]
    assert statistics.geometric_mean(ratios) <= 1.1 and max(ratios) <= 2


@pytest.mark.slow
def test_clip_with_its_quick_gelus_fused_meets_the_accuracy_rule(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_DISABLE", "layer_norm,vector_norm,linear,attention")
    trial = Trial("clip", BF16)
    stock = functools.cache(lambda: trial.compiled("inductor"))
    with fusing("quick_gelu", backward=True):
        results = trial.compiled("vendorfuse")
    for key, got in results.items():
        assert_matches(key, got, trial.eager[key], trial.exact[key], lambda key=key: stock()[key])


TIERS = dict.fromkeys(["llama", "gemma3", "qwen3"], pytest.mark.slow)  # on a CPU, each takes Inductor a minute


@pytest.mark.parametrize("name", [pytest.param(n, marks=TIERS.get(n, pytest.mark.exhaustive)) for n in NORM_MODELS])
def test_a_whole_compiled_model_is_as_accurate_as_eager(name):
    trial = Trial(name, BF16)
    for key, got in trial.through_our_kernels("vendorfuse").items():
        assert distance(got, trial.exact[key]) <= 1.5 * distance(trial.eager[key], trial.exact[key]), key


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, "The capital of France is"
T5 = "google-t5/t5-small", hf.AutoModelForSeq2SeqLM, "translate English to German: The house is wonderful."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoint", "loader", "prompt", "backend"),
    [
        pytest.param(*SMOLLM, rest_in_eager, id="SmolLM2"),
        pytest.param(*SMOLLM, "vendorfuse", id="SmolLM2 with Inductor", marks=pytest.mark.exhaustive),  # ten minutes
        pytest.param(*T5, "vendorfuse", id="T5"),
    ],
)
def test_a_real_checkpoint_generates_eagers_tokens(checkpoint, loader, prompt, backend, monkeypatch):
    """T5 goes through the norm kernels, and SmolLM2 through the decode kernels."""
    model = loader.from_pretrained(checkpoint, dtype=F32).to(DEVICE)
    ids = hf.AutoTokenizer.from_pretrained(checkpoint)(prompt, return_tensors="pt").to(DEVICE)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = model.generate(**ids, **settings)
    with launches() as ran:
        model.generate(**ids, **settings)
    assert not ran

    model.forward = torch.compile(model.forward, backend=backend, dynamic=True)
    if model.config.is_encoder_decoder:
        model.encoder.forward = torch.compile(model.encoder.forward, backend=backend)
        monkeypatch.setenv("VENDORFUSE_DISABLE", "linear")
        kinds = "rms_norm", "add+rms_norm", "attention"
        kernels = {"rms_norm_forward": 13 + 4 * 19, "attention_decode": 4 * 12 - 6}  # the first token has one key
        kernels["attention_forward"] = 6
    else:  # the norm before the head has a launch of its own
        kinds = "rms_norm+linear", "linear+add", "rms_norm", "linear", "attention", "rope+attention"
        kernels = {"linear_decode": 4 * 121, "rms_norm_forward": 4, "attention_decode": 3 * 30}
    with fusing(*kinds), launches() as ran:
        assert torch.equal(model.generate(**ids, **settings), expected)
    assert ran == kernels


@pytest.fixture
def llama_1b(unforced):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = hf.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, **sizes)
    with torch.device("cuda"):
        return hf.AutoModelForCausalLM.from_config(config, dtype=BF16)


@needs_hopper
def test_llama_1b_prefill(llama_1b):
    ids = torch.randint(128256, (2, 1024), device="cuda")
    with torch.no_grad():
        compiled = torch.compile(llama_1b, backend="vendorfuse", fullgraph=True)
        compiled(ids)
        with launches() as ran:
            got = compiled(ids).logits
        eager, exact = llama_1b(ids).logits, llama_1b.float()(ids).logits
    assert ran == {"rms_norm_forward": 33, "linear_hopper": 16, "linear": 16}
    assert_matches("logits", got[:, -64:], eager[:, -64:], exact[:, -64:])


@needs_hopper
def test_llama_1b_generates_with_a_static_cache(llama_1b):
    ids = torch.randint(128256, (1, 32), device="cuda")
    config = hf.CompileConfig(backend="vendorfuse", fullgraph=True)
    with fusing("rms_norm+linear", "rope+attention", "linear+add") as report:
        output = llama_1b.generate(
            ids, max_new_tokens=8, min_new_tokens=8, do_sample=False, cache_implementation="static",
            compile_config=config, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
    assert len(lowered(report)) == 5 * 16 + 1
    # Random weights leave near ties between tokens, so compare the logits along the sequence that was chosen.
    with torch.no_grad():
        eager, exact = (model()(output.sequences[:, :-1]).logits[0, -8:] for model in (llama_1b.eval, llama_1b.float))
    assert_matches("logits", torch.cat(output.logits).to(BF16), eager, exact)


@needs_gpu
def test_llama_1b_training_step(llama_1b):
    ids = torch.randint(128256, (2, 512), device="cuda")

    def gradients(call):
        loss = call(ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, list(llama_1b.parameters()))

    compiled = torch.compile(llama_1b, backend="vendorfuse", fullgraph=True)
    gradients(compiled)
    with launches() as ran:
        got = gradients(compiled)
    assert ran["rms_norm_forward"] == ran["rms_norm_backward"] == 33
    eager, exact = gradients(llama_1b), gradients(llama_1b.float())
    for (name, _), ours, theirs, truth in zip(llama_1b.named_parameters(), got, eager, exact):
        assert distance(ours, truth) <= 1.25 * distance(theirs, truth), name
