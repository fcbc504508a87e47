"""The Gluon GEMM of gfx942 and gfx950, with no such card: its binaries, and its numbers by two stand-ins."""

import dataclasses
import functools
import re
from pathlib import Path

import pytest
import torch

from tests.support.compare import BF16, DEVICE, F16, F32, check, needs_gpu, rand
from tests.support.observe import recorded, sample
from vendorfuse.kernels.compat import VERSION, first_launch
from vendorfuse.lowering import targets
from vendorfuse.lowering.ops import activations
from vendorfuse.lowering.ops.linear import cdna, gluon, reference
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig, LinearArgs, LinearConfig
from vendorfuse.lowering.runtime import offline, self_check
from vendorfuse.lowering.runtime.recording import Dynamic, launches_of
from vendorfuse.lowering.samples import Sample, TensorSpec

pytestmark = pytest.mark.skipif(VERSION < (3, 6), reason="the Gluon GEMMs need Triton 3.6")
needs_interpreter = pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

CARDS = ["gfx942", "gfx950"]
ACTIVATIONS = list(activations.ACTIVATIONS)

# Binaries

# The op's tensors besides x and the weight, whether it trains, and the weights that are given as [in, out].
LAYERS = {
    "activation": ("bias", False, ()),
    "gated": ("up", False, ()),
    "gated, by column": ("up bias up_bias", False, ("weight", "up")),
    "training": ("bias down down_bias residual", True, ()),
    "gated training": ("up bias up_bias down residual", True, ()),
    "gated training, by column": ("up down residual", True, ("weight", "up", "down")),
}


def launches(card, layer, activation="quick_gelu", dtype=BF16, size=(1000, 1000, 520)):
    (m, n, k), (tensors, trains, transposed) = size, LAYERS[layer]
    shapes = LinearArgs((m, k), (n, k), (n,), (n, k), (n,), (k, n), (k,), (m, k))._asdict()
    inputs = {name: shapes[name][:: -1 if name in transposed else 1] for name in ("x", "weight", *tensors.split())}
    config = LinearConfig(activation=activation, transposed=transposed)
    call = Sample(config, LinearArgs(**{name: TensorSpec(shape, dtype) for name, shape in inputs.items()}))
    args = call.tensors(lambda wanted: torch.empty(wanted.shape, dtype=dtype, device="meta"), backward=trains)
    return launches_of(self_check.caller(call, card), *args)


def instructions(assembly):
    return [line.strip() for line in re.findall(r"^\t[a-z][^;\n]*", assembly, re.MULTILINE)]


def main_loop(assembly):
    (loop,) = re.finditer(r"^(\.LBB\w+):[^\n]*Loop Header.*?s_cbranch\w+ \1$", assembly, re.MULTILINE | re.DOTALL)
    return instructions(loop[0])


def races(code):
    """In the order of the text, which is enough as long as the loop is entered and repeated just after a barrier."""
    unfinished, since_barrier = set(), set()
    for line in code:
        if access := re.match(r"ds_(read|write)|buffer_load.* (lds)$", line):
            unfinished.add("vmcnt" if access[2] else "lgkmcnt")
            since_barrier.add(access[1] or "copy")
            if "write" in since_barrier and len(since_barrier) > 1:  # a copy goes to the slot that is not being read
                yield f"no barrier before {line}"
        elif line.startswith("s_waitcnt"):
            unfinished -= set(re.findall(r"(\w+)\(0\)", line))
        elif line == "s_barrier":
            yield from (f"a barrier does not wait for {counter}" for counter in unfinished)
            since_barrier.clear()


def assert_sound(card, found):
    target = targets.named(card)
    assert found and {launch.kernel for launch in found} == {"linear_cdna"}
    for binary in offline.build(found, target.offline):
        assert isinstance(binary, offline.Binary), binary.reason
        assert binary.spilled_bytes == 0
        assert binary.registers <= 256 and 2 * binary.shared_bytes <= target.shared_bytes, "two must share a CU"
        code, loop = instructions(binary.assembly), main_loop(binary.assembly)
        accesses = {line.split()[0] for line in code if re.match("(buffer|global|flat)_", line)}
        assert accesses == {"buffer_load_dwordx4", "buffer_store_dwordx4"}
        assert not list(races(code))

        loads = [i for i, line in enumerate(loop) if line.startswith("buffer_load")]
        products = [i for i, line in enumerate(loop) if line.startswith("v_mfma")]
        waits = [i for i, line in enumerate(loop) if "vmcnt" in line]
        assert len(loads) == 8 and len(products) == (32 if card == "gfx950" else 64)
        covered = 1 if (3, 6) < VERSION < (3, 9) else 8  # those have no hint, and move more products past the `asm`
        assert loads[-1] < products[0] and products[covered - 1] < waits[0], "the loads must fly during the products"
        assert all(loop[i].endswith(" lds") == (card == "gfx950") for i in loads)
        assert loop.count("s_barrier") == (1 if card == "gfx950" else 2)


@pytest.mark.smoke
@pytest.mark.slow
def test_the_largest_epilogue_builds():
    *_, backward = launches("gfx950", "gated training", "gelu")
    assert backward.constants["BACKWARD"] and backward.constants["BY_COLUMN"]
    assert_sound("gfx950", [backward])


@slow
@pytest.mark.parametrize(("card", "dtype"), [("gfx942", BF16), ("gfx950", F16)], ids=str)
def test_a_sample_builds(card, dtype):
    assert_sound(card, launches(card, "gated training", "gelu", dtype) + launches(card, "activation", dtype=dtype))


@exhaustive
@pytest.mark.parametrize(("card", "activation", "dtype"), sample(CARDS, ACTIVATIONS, [BF16, F16], every=1), ids=str)
def test_every_epilogue_builds(card, activation, dtype):
    assert_sound(card, [launch for layer in LAYERS for launch in launches(card, layer, activation, dtype)])


def test_races_are_found_in_assembly():
    copy, read, write = "buffer_load_dwordx4 v2, s[0:3], 0 offen lds", "ds_read_b128 v[0:3], v4", "ds_write_b32 v4, v0"
    code = [copy, read, "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)", "s_barrier", write]
    assert not list(races(code))
    assert all(list(races(code[:i] + code[i + 1 :])) for i in (2, 3, 4))


# Numbers

# The operands besides A and B, the number of results, and the settings.
EPILOGUES = {
    "activation": ("bias", 1, GemmConfig("quick_gelu")),
    "kept": ("", 2, GemmConfig("gelu_tanh", save_preactivation=True)),
    "gated": ("b_up", 1, GemmConfig("silu")),
    "gated, kept": ("b_up bias bias_up", 3, GemmConfig("gelu", save_preactivation=True)),
    "residual": ("bias aux", 1, GemmConfig()),
    "backward": ("aux", 1, GemmConfig("quick_gelu", backward=True)),
    "gated backward": ("aux aux_up", 2, GemmConfig("silu", backward=True)),
}


def check_gemm(run, card, name, size=(141, 136, 200), dtype=F16, by_column=False):
    """A and the weights are cut from wider matrices."""
    (m, n, k), (extras, results, epilogue) = size, EPILOGUES[name]

    def operand(name):
        if name in ("b", "b_up"):
            wider = rand(*((k, n + 16) if by_column else (n, k + 16)), dtype=dtype, scale=k**-0.5)
            return wider[:, 16:].t() if by_column else wider[:, 16:]
        if name == "a":
            return rand(m, k + 8, dtype=dtype)[:, :k]
        return rand(*((n,) if name.startswith("bias") else (m, n)), dtype=dtype)

    def ours(*tensors):
        operands = GemmArgs(*tensors)
        outputs = [operands.a.new_full((m, n), float("nan")) for _ in range(results)]
        assert cdna.why_unfit(operands) is None
        run(cdna.launch(targets.named(card), operands, [*outputs, None, None][:3], epilogue))
        return outputs

    operands = GemmArgs(**{name: operand(name) for name in ("a", "b", *extras.split())})
    with torch.no_grad():
        check(lambda *tensors: reference.gemm(GemmArgs(*tensors), epilogue), *operands, compiled=ours)


def interpreted(launch, path=None):
    from tests.support.cdna_model import interpret

    interpret(launch, path)


@slow
@needs_interpreter
@pytest.mark.parametrize(
    ("name", "card", "dtype", "by_column"), sample(EPILOGUES, CARDS, [F16, BF16], [False, True], every=7)
)
def test_epilogues(name, card, dtype, by_column):
    check_gemm(interpreted, card, name, dtype=dtype, by_column=by_column)


@needs_interpreter
@pytest.mark.parametrize(
    ("size", "card"), sample([(1, 8, 8), (128, 128, 64), (17, 56, 128), (1300, 8, 16), (9, 200, 328)], CARDS, every=3)
)
def test_sizes(size, card):
    check_gemm(interpreted, card, "residual", size)


FAULTS = {
    "no wait": ("gfx950", "async_copy.wait_group(0)", "pass"),
    "a short wait": ("gfx950", "wait_group(0)", "wait_group(1)"),
    "no commit": ("gfx950", "async_copy.commit_group()", "pass"),
    "no barrier after the wait": ("gfx950", "\n    barrier()\n", "\n"),
    "a copy into the slot in use": ("gfx950", "rings, following, k", "rings, slot, k"),
    "a read of the slot in flight": ("gfx950", "right = _multiply(rings, slot", "right = _multiply(rings, following"),
    "a stale last slot": ("gfx950", "return _multiply(rings, slot", "return _multiply(rings, 1 - slot"),
    "no barrier before the writes": ("gfx942", "        barrier()", "        pass"),
    "no barrier after the writes": ("gfx942", "\n    barrier()\n", "\n"),
}


@needs_interpreter
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_the_pipeline_gives_wrong_numbers(name, tmp_path):
    from vendorfuse.kernels.gluon import cdna as kernel

    (card, right, wrong), source = FAULTS[name], Path(kernel.__file__).read_text()
    assert source.count(right) == 1
    (tmp_path / "faulty.py").write_text(source.replace(right, wrong))
    with pytest.raises(AssertionError, match=r"output 0: (isnan differs|.* values are off)"):
        check_gemm(functools.partial(interpreted, path=tmp_path / "faulty.py"), card, "activation", (8, 8, 136))


@pytest.mark.parametrize("card", [pytest.param("gfx942", marks=exhaustive), pytest.param("gfx950", marks=slow)])
def test_the_twin_builds_for_sm90(card):
    from tests.support.cdna_twin import OPTIONS

    found = launches(card, "gated training")
    twins = [dataclasses.replace(launch, module="tests.support.cdna_twin", options=OPTIONS) for launch in found]
    assert len(twins) == 3
    for binary in offline.build(twins, targets.named("sm90").offline):
        assert isinstance(binary, offline.Binary), binary.reason
        assert "mma.sync" in binary.assembly
        assert ("cp.async.cg" in binary.assembly) == (card == "gfx950")


def on_the_gpu(launch):
    """The kernel itself on its own card, and its twin on NVIDIA's."""
    kernel, options = launch.kernel, launch.options
    if not torch.version.hip:
        from tests.support import cdna_twin

        kernel, options = cdna_twin.linear_cdna, cdna_twin.OPTIONS
    first_launch(kernel, *launch.grid, launch.args, launch.constants, options)


@needs_gpu
@pytest.mark.parametrize(
    ("name", "card", "dtype", "by_column"), sample(EPILOGUES, CARDS, [F16, BF16], [False, True], every=7)
)
def test_on_a_gpu(name, card, dtype, by_column):
    if torch.version.hip and targets.detect(torch.device(DEVICE)).name != card:
        pytest.skip(f"needs {card} or an NVIDIA GPU")
    for size in [(1, 8, 8), (141, 136, 200), (4100, 1032, 1096)]:
        check_gemm(on_the_gpu, card, name, size, dtype, by_column)


# What it takes


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


UNFIT = {
    "a ragged vector of K": (lambda: GemmArgs(meta(4, 16)[:, :12], meta(8, 16)[:, :12]), "multiple of 16 bytes"),
    "a ragged vector of N": (lambda: GemmArgs(meta(4, 16), meta(12, 16)), "multiple of 16 bytes"),
    "an odd pitch": (lambda: GemmArgs(meta(4, 20)[:, :16], meta(8, 16)), "multiple of 16 bytes"),
    "an odd pitch by column": (lambda: GemmArgs(meta(4, 16), meta(16, 12)[:, :8].t()), "multiple of 16 bytes"),
    "a stepped weight": (lambda: GemmArgs(meta(4, 16), meta(8, 128)[:, ::8]), "multiple of 16 bytes"),
    "an offset bias": (lambda: GemmArgs(meta(4, 16), meta(8, 16), bias=meta(9)[1:]), "multiple of 16 bytes"),
    "an offset weight": (lambda: GemmArgs(meta(4, 16), meta(8, 16), meta(8, 24)[:, 4:20]), "multiple of 16 bytes"),
    "a long pitch": (lambda: GemmArgs(meta(4, 2**23)[:, :16], meta(8, 16)), "32-bit buffer offsets"),
    "a wide result": (lambda: GemmArgs(meta(4, 16), meta(2**23, 16)), "32-bit buffer offsets"),
    "fp32": (lambda: GemmArgs(meta(4, 16, dtype=F32), meta(8, 16, dtype=F32)), "does not take float32"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_what_it_cannot_address_is_declined(name):
    operands, reason = UNFIT[name]
    assert reason in gluon.why_unfit(targets.named("gfx942"), operands())


@pytest.mark.parametrize(
    ("card", "size", "kernel"),
    [
        ("gfx942", (2**20, 8192, 4096), "linear_cdna"),  # of 16 GiB
        ("gfx942", (100, 100, 64), "linear_plain"),
        ("gfx90a", (128, 128, 64), "linear_plain"),
    ],
)
def test_the_choice_of_kernel(card, size, kernel):
    assert [launch.kernel for launch in launches(card, "activation", size=size)] == [kernel]


def test_dynamic_sizes_are_taken():
    call = Sample(LinearConfig(activation="silu"), LinearArgs(TensorSpec((300, 64), BF16), TensorSpec((256, 64), BF16)))
    (launch,) = recorded("gfx950", call, "dynamic")
    assert (launch.kernel, launch.grid, launch.arguments["M"]) == ("linear_cdna", (6,), Dynamic(300))
