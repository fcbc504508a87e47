"""The Gluon GEMM of sm90: on a model of the card, through the compiler, and on the card itself."""

import concurrent.futures
import dataclasses
import functools
import re
import subprocess
import sys

import pytest
import torch
import triton

from tests.scripts.memcheck import sanitized
from tests.support import hopper_model
from tests.support.compare import BF16, DEVICE, F16, assert_matches
from tests.support.observe import launches, needs_hopper, run_python, sample
from vendorfuse.kernels.compat import VERSION
from vendorfuse.lowering import targets
from vendorfuse.lowering.ops.linear import gluon, hopper, reference
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.linear.op import LINEAR
from vendorfuse.lowering.ops.linear.plan import GEMM
from vendorfuse.lowering.runtime import offline
from vendorfuse.lowering.runtime.dispatch import load_kernels
from vendorfuse.lowering.runtime.recording import launches_of
from vendorfuse.lowering.tag import compile_tag

SM90 = targets.named("sm90")
needs_gluon = pytest.mark.skipif(VERSION < (3, 6), reason="needs Triton 3.6")

IN_CI = [pytest.mark.smoke, pytest.mark.slow]
AS_SCRIPT = "-m", "tests.ops.test_hopper"
ONLY_OURS = "--kernel-name", "kns=linear_hopper"

EPILOGUES = {
    "bias, quick_gelu": ("bias", GemmConfig("quick_gelu")),
    "gelu, kept": ("bias", GemmConfig("gelu", save_preactivation=True)),
    "gated": ("b_up", GemmConfig("silu")),
    "gated, kept": ("b_up bias bias_up", GemmConfig("gelu_tanh", save_preactivation=True)),
    "residual": ("bias aux", GemmConfig()),
    "backward": ("aux", GemmConfig("gelu", backward=True)),
    "relu backward": ("aux", GemmConfig("relu", backward=True)),
    "gated backward": ("aux aux_up", GemmConfig("silu", backward=True)),
    "after a margin": ("bias before", GemmConfig("gelu_tanh")),
    "low rank": ("a2 b2", GemmConfig()),
    "low rank, gated, kept": ("b_up a2 b2 b2_up", GemmConfig("silu", save_preactivation=True)),
    "low rank, backward": ("aux a2 b2", GemmConfig("relu", backward=True)),
}


@pytest.fixture(params=[False, True], ids=["turns", "tall"])
def tall(request):
    return request.param


def operands(name, m, n, k, dtype=BF16, device="cpu", tall=False):
    tensors, epilogue = EPILOGUES[name]
    epilogue = dataclasses.replace(epilogue, block_m_256=tall)
    shapes = GemmArgs((m, k), (n, k), (n, k), (n,), (n,), (m, n), (m, n), (m, 72), (n, 72), (n, 72), (m, 24))._asdict()
    found = {key: torch.randn(shapes[key], device=device).to(dtype) for key in ("a", "b", *tensors.split())}
    found |= {key: found[key] * found[key].shape[1] ** -0.5 for key in found.keys() & {"a", "a2"}}
    by_column = {key: found[key].t().contiguous().t() for key in found.keys() & {"b", "b2"} if epilogue.backward}
    return GemmArgs(**found | by_column), epilogue


def assert_right(results, given, epilogue):
    wide = GemmArgs(*(None if t is None else t.double() for t in given))
    for got, *references in zip(results, reference.gemm(given, epilogue), reference.gemm(wide, epilogue), strict=True):
        assert_matches("result", *(t[:, given.margin :] for t in (got, *references)))


def gemm(epilogue, *tensors):
    assert load_kernels(LINEAR)
    return GEMM(GemmArgs(*tensors), epilogue, compile_tag("sm90"))


# On the model


def modelled(name, size, seed, tall, dtype=BF16, model=hopper_model.Program):
    """With two programs, so that each team of each takes several tiles."""
    given, epilogue = operands(name, *size, dtype, tall=tall)
    assert gluon.why_unfit(SM90, given) is None
    results = [torch.full_like(result, torch.nan) for result in reference.gemm(given, epilogue)]
    launch = hopper.launch(dataclasses.replace(SM90, cores=2), given, [*results, None, None][:3], epilogue)
    hopper_model.run(launch, seed, model)
    assert_right(results, given, epilogue)


SIZES = [(300, 392, 200), (1100, 136, 8), (5, 8, 456), (130, 520, 392)]


@needs_gluon
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize(("name", "size"), sample(EPILOGUES, SIZES, every=3), ids=str)
def test_in_any_order_of_events(name, size, seeds, tall):
    for seed in seeds:
        modelled(name, size, seed, tall, (BF16, F16)[seed % 2])


class ForgetsStores(hopper_model.Program):
    def store_wait(self, pending):
        super().store_wait(pending + 2)


class ForgetsProducts(hopper_model.Program):
    def warpgroup_mma_wait(self, pending, accs):
        return super().warpgroup_mma_wait(3 * pending, accs)


class MistakesPhases(hopper_model.Program):
    def wait(self, barrier, parity):
        super().wait(barrier, 0)


@needs_gluon
@pytest.mark.parametrize("model", [ForgetsStores, ForgetsProducts, MistakesPhases])
def test_the_model_finds_a_wrong_wait(model, tall):
    with pytest.raises((AssertionError, hopper_model.DeadlockError)):
        for seed in range(10):
            modelled("gated, kept", SIZES[-1], seed, tall, model=model)


# Through the compiler


def recorded(name, *size, dtype=BF16, tall=False):
    given, epilogue = operands(name, *size, dtype, "meta", tall)
    *_, launch = launches_of(functools.partial(gemm, epilogue), *given)
    return launch


@needs_gluon
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=IN_CI if name == "residual" else pytest.mark.exhaustive) for name in EPILOGUES]
)
def test_it_compiles_without_spills(name, tall, tmp_path):
    launch = recorded(name, 4096, 4096, 1024, tall=tall)
    assert launch.constants["SHARERS"] == 1 + tall
    (binary,) = offline.build([launch], SM90.offline)
    assert isinstance(binary, offline.Binary), binary
    assert binary.spilled_bytes <= 24 * (name == "gated backward")  # six registers, once a tile
    assert binary.shared_bytes <= SM90.shared_bytes
    assert "wgmma.mma_async" in binary.assembly and "cp.async.bulk.tensor" in binary.assembly
    assert binary.assembly.count("mbarrier.init") == binary.assembly.count("mbarrier.inval") > 0
    # Some epilogues make ptxas wait for each wgmma, which costs 40% and shows only in its log.
    (tmp_path / "gemm.ptx").write_text(binary.assembly)
    command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "gemm.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "registers" in log and "serialized" not in log


@needs_gluon
@pytest.mark.parametrize(
    ("size", "teams"),
    [((8192, 14336, 4096), 2), ((32768, 8192, 2048), 2), ((8192, 8192, 2048), 1), ((384, 28672, 8192), 1)],
    ids=str,
)
def test_teams_share_a_tile_in_long_launches_that_fill_it(size, teams):
    assert recorded("gated", *size).constants["SHARERS"] == teams


@pytest.mark.smoke
def test_the_plain_kernel_stands_in_where_gluon_or_tma_cannot_serve():
    assert recorded("residual", 70, 72, 40).kernel == ("linear_hopper" if VERSION >= (3, 6) else "linear_plain")
    for launch in (
        recorded("residual", 70, 73, 40),
        recorded("residual", 70, 72, 41),
        recorded("gated", 70, 72, 40, dtype=torch.float32),
    ):
        assert launch.kernel == "linear_plain"


@needs_gluon
@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the card itself is tested")
def test_a_replay_gives_the_driver_what_triton_would():
    assert "replayed" in run_python("-m", "tests.scripts.replay")[0]


# On the card


@needs_hopper
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("size", [*SIZES, (8200, 4104, 1032)], ids=str)
def test_on_the_card(name, size, tall):
    given, epilogue = operands(name, *size, BF16 if size[0] % 100 else F16, "cuda", tall)
    with launches() as ran:
        results = gemm(epilogue, *given)
    assert ran["linear_hopper"] == 1
    assert_right(results, given, epilogue)


@needs_hopper
def test_a_thread_that_has_not_used_the_card():
    given, epilogue = operands("residual", *SIZES[0], device="cuda")
    expected = gemm(epilogue, *given)[0].clone()  # and leaves memory for the thread's result in torch's cache
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(gemm, epilogue, *given).result()[0], expected)


@needs_hopper
@pytest.mark.parametrize("name", EPILOGUES)
def test_thousands_of_launches_give_the_same_bits(name, tall):
    given, epilogue = operands(name, 4100, 2056, 328, device="cuda", tall=tall)
    expected = gemm(epilogue, *given)
    assert_right(expected, given, epilogue)
    wrong = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(5000):
        for got, wanted in zip(gemm(epilogue, *given), expected):
            wrong |= (got != wanted).any()
            got.fill_(torch.nan)  # the next launch gets this memory
    assert not wrong


@needs_hopper
@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_under_the_sanitizer(tool, tall):
    done = sanitized(tool, *AS_SCRIPT, str(tall), flags=ONLY_OURS, capture_output=True, text=True)
    assert done.returncode == 0 and "all right" in done.stdout, done.stdout[:6000] + done.stderr[-2000:]


@needs_hopper
@pytest.mark.slow
@pytest.mark.parametrize("name", EPILOGUES)
def test_racecheck_objects_only_to_tritons_own_hand_over(name, tall):
    """At the kernel's entry each worker warp reads a byte that names its role. Barrier 1 orders that read and
    Triton's writes of the byte, but racecheck reports them.
    """
    out = sanitized("racecheck", *AS_SCRIPT, str(tall), name, flags=ONLY_OURS, capture_output=True, text=True).stdout
    reads = re.findall(r"Race reported between (\w+) access at linear_hopper\+(\w+)", out)
    assert "launched" in out and f"SUMMARY: {len(reads)} hazard" in out, out[:6000]
    assert all(kind == "Read" and int(address, 16) < 0x180 for kind, address in reads), out[:6000]


def launch_alone(name, tall):
    """Racecheck ends in an internal error if torch computes the reference after it."""
    given, epilogue = operands(name, 512, 128, 320, tall=tall)
    gemm(epilogue, *(None if tensor is None else tensor.cuda() for tensor in given))
    torch.cuda.synchronize()
    print("launched")


def launch_and_compare(tall):
    for name in EPILOGUES:
        for size in SIZES[::2]:
            given, epilogue = operands(name, *size, device="cuda", tall=tall)
            assert recorded(name, *size).kernel == "linear_hopper"
            assert_right(gemm(epilogue, *given), given, epilogue)
    print("all right")


if __name__ == "__main__":  # under the sanitizer, with few programs so that each team of each takes several tiles
    _, tiling, *alone = sys.argv
    few = dataclasses.replace(SM90, cores=1 if alone else 2)
    targets.choose = lambda *_: few
    launch_alone(*alone, tiling == "True") if alone else launch_and_compare(tiling == "True")
