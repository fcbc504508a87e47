"""Each kernel that a target can choose, through the nearest compiler that needs no device."""

import dataclasses
import itertools
import json
import os
import re
import subprocess

import pytest
import torch

from tests.support.compare import BF16, F16, F32
from tests.support.observe import ROOT, recorded, run_python
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.runtime import offline
from vendorfuse.lowering.runtime.recording import Dynamic, Pointer
from vendorfuse.lowering.targets.nvidia import SMALL

GPUS = ["sm80", "sm90", "sm100", "gfx90a", "gfx942", "gfx950"]
FORKS = ["ascend", "metax", "kunlunxin"]
KERNELS = {
    "rms_norm_forward", "rms_norm_dots", "rms_norm_backward", "sum_rows", "rope_forward", "rope_backward",
    "rope_cat", "quick_gelu", "vector_norm_forward", "vector_norm_backward",
}  # fmt: skip
ATTENTION = {"attention_decode", "attention_join"}
FLASH_ATTENTION = {"attention_forward", "attention_backward", "attention_backward_keys"}  # on NVIDIA and AMD
# The largest tile of each size class. The widths are aligned.
SIZES = [(64, 4096), (65536, 128), (8192, 1024), (4096, 2048), (4096, 4096), (4096, 8192), (2048, 16384), (256, 65536)]
UNEVEN = [(4096, 5120), (70001, 2080), (2**20 + 1, 128)]  # in blocks that divide, with overhangs, in taller tiles
SAMPLE = {
    "add+layer_norm": (256, 65536),
    "add+layer_norm+modulation": (4096, 3072),
    "add+rms_norm+quant (fp8)": (4096, 4096),
    "rms_norm+rope": (65536, 128),
    "rms_norm+rms_norm+cat+rope": (65536, 128),
    "quick_gelu": (4096, 4096),
    "vector_norm (p=2, dim=0,1)": (4096, 4096),
}
WIDE_LOAD = r"_load_dwordx4|ld\.global\S*\.v4\.b32|cp\.async\.(cg|bulk)"

FOREIGN = ROOT / ".venv-foreign"
needs_foreign = pytest.mark.skipif(not FOREIGN.exists(), reason="`make foreign` installs the other compilers")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def launches_at(name, size_of, dtype, layout="dense"):
    """By a label, those of the examples that `size_of(index, example)` gives a size. Each is compiled once."""
    found = {}
    for index, example in enumerate(fused_ops.examples(targets.named(name))):
        if size := size_of(index, example):
            for launch in recorded(name, example.sample(size[0], min(size[1], example.max_width), dtype), layout):
                label = f"{example.name} at {size}: {launch.kernel}, backward={launch.backward}, {launch.grid}"
                found.setdefault(repr(launch), (label, launch))
    return dict(found.values())


def sampled(name, dtype=BF16):
    launches = launches_at(name, lambda _, example: SAMPLE.get(example.name), dtype)
    assert {launch.kernel for launch in launches.values()} == KERNELS
    return launches


def assert_no_faults(faults):
    assert faults
    assert not any(faults.values()), "\n".join(f"{label}: {fault}" for label, fault in faults.items() if fault)


# NVIDIA and AMD


def known_spill(name, launch):
    """In bytes, with Triton 3.6. Of these, linear_hopper's gated backward is chosen by default, and spills once a tile.
    So is attention's backward with both a cap and a bias. Any other is a fault.
    """
    arguments, constants = launch.arguments, launch.constants
    if launch.kernel == "linear_hopper":
        return 24 * (arguments["AUX_UP"] is not None)
    if launch.kernel == "attention_backward_keys":
        return 40 * (name == "sm90" and constants["CAP"] is not None and arguments["BIAS"] is not None)
    if launch.kernel == "linear_plain":
        return 24 * (name == "sm80" and arguments["B_UP"] is not None)
    if launch.kernel == "linear_decode" and name.startswith("sm") and arguments["Y0"].dtype == F32:
        if constants["ROWS"] > 1:
            return 352
        return 40 * (name == "sm100" and constants["PASSES"] > 0 and constants["K"] == 65536)
    return 0


def is_too_small_for_wide_loads(launch):
    constants = launch.constants
    if launch.kernel == "rope_forward":  # latency decides, and 64-bit loads are a fifth faster
        return launch.arguments["rows"] * constants["WIDTH"] <= SMALL
    if launch.kernel == "rope_pair":  # likewise
        return constants["WIDTH"] <= 256
    if launch.kernel in ("attention_join", "linear_join", "experts_route"):  # a few partial results, or logits
        return True
    if launch.kernel == "linear_decode":  # a thread's share of a step of the weights
        step_bytes = constants["BLOCK"] * constants["DEPTH_BLOCK"] * launch.arguments["W0"].dtype.itemsize
        return step_bytes < 16 * 32 * launch.options["num_warps"]
    return bool(constants.get("OF_TOTALS"))  # a few partial sums


def gpu_faults(name, launches):
    target = targets.named(name)

    def fault(launch, binary):
        if isinstance(binary, offline.Failure):
            return binary.reason
        if binary.spilled_bytes > known_spill(name, launch) or binary.shared_bytes > target.shared_bytes:
            return f"{binary.spilled_bytes} bytes spilled, {binary.shared_bytes} shared"
        is_excused = is_too_small_for_wide_loads(launch)
        return None if is_excused or re.search(WIDE_LOAD, binary.assembly) else "no 128-bit load"

    binaries = offline.build(list(launches.values()), target.offline)
    return dict(zip(launches, map(fault, launches.values(), binaries), strict=True))


@slow
@pytest.mark.parametrize("name", GPUS)
def test_gpu_sample(name):
    assert_no_faults(gpu_faults(name, sampled(name)))


@slow
@pytest.mark.parametrize("name", GPUS)
def test_gpu_sample_of_linears(name):
    launches = launches_at(name, lambda _, example: re.search("linear|q and k", example.name) and (4096, 4096), BF16)
    gemm = f"linear_{targets.named(name).gluon or 'plain'}"
    wanted = {gemm, "linear_decode", "linear_join", "rope_pair", "low_rank_product", "copy_columns", "rms_norm_forward"}
    with_adapters = {"linear_plain"} if gemm == "linear_cdna" else set()
    assert {launch.kernel for launch in launches.values()} == wanted | with_adapters
    assert_no_faults(gpu_faults(name, launches))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=slow if (name, kind) == ("gfx942", "linear") else exhaustive)
        for name in (*GPUS, "sm89")
        for kind in ("linear", "experts")
    ],
)
def test_every_candidate_of_a_decode_op_fits_the_card(name, kind):
    target, launches = targets.named(name), {}
    for example in (example for example in fused_ops.examples(target) if example.timed and kind in example.name):
        for fields in op_of(example.timed.config).autotuning.search.candidates(example.timed, target):
            tuned = dataclasses.replace(example.timed, config=dataclasses.replace(example.timed.config, **fields))
            launches |= {f"{example.name}, {fields}: {launch.kernel}": launch for launch in recorded(name, tuned)}
    assert_no_faults(gpu_faults(name, launches))


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow if name == "sm90" else exhaustive) for name in GPUS])
def test_gpu_sample_of_experts(name):
    launches = launches_at(name, lambda _, example: "experts" in example.name and (2, 2048), BF16)
    assert {launch.kernel for launch in launches.values()} == {"experts_route", "experts_decode", "linear_join"}
    assert_no_faults(gpu_faults(name, launches))


@slow
@pytest.mark.parametrize("name", GPUS)
def test_gpu_sample_of_attention(name):
    launches = launches_at(name, lambda _, example: "attention" in example.name and (4096, 128), BF16)
    assert {launch.kernel for launch in launches.values()} == ATTENTION | FLASH_ATTENTION
    assert_no_faults(gpu_faults(name, launches))


@slow
def test_inductors_triton_for_the_masks_builds():
    out, _ = run_python("-m", "tests.scripts.offline_inductor")
    assert "built" in out


@exhaustive
@pytest.mark.parametrize(("name", "size", "dtype"), list(itertools.product(GPUS, SIZES, [BF16, F32])), ids=str)
def test_gpu_size_class(name, size, dtype):
    assert_no_faults(gpu_faults(name, launches_at(name, lambda *_: size, dtype)))


# The forks of Triton


def foreign(compiler, launches):
    """By label, the result of `foreign_triton.py`."""
    names = {BF16: "bf16", F16: "fp16", F32: "fp32", torch.int8: "i8", torch.bool: "i1"}
    names |= {torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64"}

    def plain(launch):
        pointers = {name: names[arg.dtype] for name, arg in launch.arguments.items() if isinstance(arg, Pointer)}
        values = {name: arg for name, arg in launch.arguments.items() if not isinstance(arg, Pointer)}
        values |= {name: arg.example for name, arg in values.items() if isinstance(arg, Dynamic)}
        return {
            "module": launch.module,
            "kernel": launch.kernel,
            "pointers": pointers,
            "values": values | launch.constants,
        }

    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = str(FOREIGN / compiler)  # Triton 3.0 lies beside the environment's own
    command = [FOREIGN / "bin/python", ROOT / "tests/scripts/foreign_triton.py", compiler]
    given = json.dumps(list(map(plain, launches.values())))
    done = subprocess.run(command, input=given, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(launches, map(json.loads, re.findall(r"^result (.*)", done.stdout, re.MULTILINE)), strict=True))


def errors(compiler, launches):
    return {label: result.get("error") for label, result in foreign(compiler, launches).items()}


def in_turn(index, _):
    return SIZES[index % len(SIZES)]


@slow
@needs_foreign
def test_ascend_sample():
    launches = launches_at("ascend", in_turn, BF16)
    others = {"linear_plain", "linear_decode", "linear_join", "rope_pair", "experts_decode", "experts_route"}
    others |= {"low_rank_product", "copy_columns", "rope_cat"}
    assert {launch.kernel for launch in launches.values()} == KERNELS | ATTENTION | others
    assert_no_faults(errors("ascend", launches))


@exhaustive
@needs_foreign
@pytest.mark.parametrize(
    ("size", "dtype", "layout"),
    [
        *itertools.product([(4096, 32), *SIZES[1:5], SIZES[-1]], [BF16, F32], ["dense"]),
        *itertools.product([(4096, 96), (4096, 4000)], [F16, F32], ["stepped", "heads"]),
        ((4096, 4096), BF16, "dynamic"),
    ],
    ids=str,
)
def test_ascend_size_class(size, dtype, layout):
    def size_of(_, example):
        has_weights = re.search("linear|experts", example.name)  # which have no heads
        return None if layout == "heads" and has_weights else size

    assert_no_faults(errors("ascend", launches_at("ascend", size_of, dtype, layout)))


@slow
@needs_foreign
def test_an_overflow_of_ascends_buffer_is_found():
    example = next(fused_ops.examples(targets.named("ascend")))
    fits, *_ = recorded("ascend", example.sample(4096, 4096, F32))
    too_tall = dataclasses.replace(fits, constants=fits.constants | {"ROWS": 16})
    found = errors("ascend", {"fits": fits, "too tall": too_tall})
    assert found["fits"] is None and "ub overflow" in found["too tall"]


def reduces_in_a_loop(ir):
    """In Triton's IR, where a loop's body is indented."""
    loops = re.finditer(r"^( *)[^\n]*\bscf\.for\b[^\n]*\n(.*?)^\1\}", ir, re.MULTILINE | re.DOTALL)
    return any("tt.reduce" in loop[2] for loop in loops)


@needs_foreign
@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(pytest.param(name, size, marks=exhaustive if size else slow) for name in FORKS for size in [None, *SIZES]),
        *(pytest.param("kunlunxin", size, marks=exhaustive) for size in UNEVEN),
    ],
    ids=str,
)
def test_triton_3_0_takes_the_kernels_and_only_kunlunxins_never_reduce_in_a_loop(name, size):
    results = foreign("triton-3.0", launches_at(name, (lambda *_: size) if size else in_turn, BF16))
    assert_no_faults({label: result.get("error") for label, result in results.items()})
    looping = [label for label, result in results.items() if reduces_in_a_loop(result["ir"])]
    assert bool(looping) == (name != "kunlunxin"), looping
