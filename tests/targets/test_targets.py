"""Detection, other packages' targets, and launches that stay inside each device's limits."""

import functools
import itertools
import math
import random
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import vendorfuse
from tests.support.compare import BF16, F16, F32, check, rand
from tests.support.formulas import rms_norm
from tests.support.observe import ROOT, fusing, recorded, sample, without_inductor
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import tag, targets
from vendorfuse.lowering.ops.linear import hopper
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.runtime import availability, offline
from vendorfuse.lowering.targets.plans import Problem

CUDA = torch.device("cuda", 0)
NPU = SimpleNamespace(type="npu", index=0)  # torch knows the type only once torch_npu is imported


@pytest.fixture
def fresh_targets(monkeypatch):
    monkeypatch.delenv("VENDORFUSE_TARGET", raising=False)
    for cached in ("choose", "installed"):
        monkeypatch.setattr(targets, cached, functools.cache(getattr(targets, cached).__wrapped__))


@pytest.fixture
def card(fresh_targets, monkeypatch, tmp_path):
    """Make device 0 this card on this vendor's torch, and any other device an unknown one."""

    def insert(name, capability=(8, 0), arch="", module=None, version="2.9.0+cu129", **stacks):
        found = SimpleNamespace(gcnArchName=arch, multi_processor_count=77)
        other = SimpleNamespace(gcnArchName="gfx1100", multi_processor_count=5)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "other" if device.index else name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: other if device.index else found)
        monkeypatch.setattr(torch, "__version__", version)
        for stack, number in stacks.items():
            monkeypatch.setattr(torch.version, stack, number, raising=False)
        if module:
            (tmp_path / f"{module}.py").touch()
            monkeypatch.syspath_prepend(tmp_path)

    return insert


@pytest.mark.parametrize(
    ("name", "details", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", {}, "sm80"),
        ("NVIDIA L4", {"capability": (8, 9)}, "sm80"),
        ("NVIDIA H200", {"capability": (9, 0)}, "sm90"),
        ("NVIDIA B200", {"capability": (10, 0)}, "sm100"),
        ("GH200 120GB", {"capability": (9, 0)}, "sm90"),
        ("GRID A100D-40C", {}, "sm80"),
        ("Orin", {"capability": (8, 7)}, "sm80"),
        ("NVIDIA T400", {"capability": (7, 5)}, "generic"),
        ("AMD Instinct MI210", {"capability": (9, 0), "hip": "6.4", "arch": "gfx90a:sramecc+:xnack-"}, "gfx90a"),
        ("AMD Instinct MI300X", {"capability": (9, 4), "hip": "6.4", "arch": "gfx942:sramecc+:xnack-"}, "gfx942"),
        ("AMD Instinct MI355X", {"capability": (9, 5), "hip": "7.0", "arch": "gfx950"}, "gfx950"),
        ("AMD Radeon RX 7900 XTX", {"capability": (11, 0), "hip": "6.4", "arch": "gfx1100"}, "generic"),
        ("MetaX C500", {"maca": "3.0"}, "metax"),
        ("NVIDIA A100", {"version": "2.8.0+metax3.3"}, "metax"),
        ("NVIDIA A100", {"module": "torch_xmlir"}, "kunlunxin"),
        ("Iluvatar BI-V150", {"capability": (9, 0)}, "generic"),
    ],
)
def test_detection(name, details, expected, card):
    card(name, **details)
    assert targets.detect(CUDA).name == expected and targets.detect(torch.device("cpu")).name == "cpu"


@pytest.mark.parametrize(
    ("backend", "warp_size", "expected"), [("cuda", 32, "sm90"), ("cuda", 64, "generic"), ("acme", 32, "generic")]
)
def test_another_vendors_triton_gives_an_imitation_away(backend, warp_size, expected, card, monkeypatch):
    card("X1", (9, 0))
    gpu = SimpleNamespace(backend=backend, warp_size=warp_size)
    monkeypatch.setattr("vendorfuse.kernels.compat.active_gpu", lambda: gpu)
    assert targets.detect(CUDA).name == expected


@pytest.mark.parametrize(
    ("typed", "arch", "shared_kib"),
    [
        ("SM90", 90, 227),
        ("sm_90a", 90, 227),
        ("sm86", 86, 99),
        ("sm87", 87, 163),
        ("sm89", 89, 99),
        ("sm103", 103, 227),
        ("sm110", 110, 227),
        ("Sm120", 120, 99),
        ("sm121", 121, 99),
    ],
)
def test_each_nvidia_architecture_has_its_name_and_limits(typed, arch, shared_kib):
    target = targets.named(typed)
    assert (target.name, target.offline.arch, target.shared_bytes) == (f"sm{arch}", arch, shared_kib * 1024)
    assert target.proven == (arch == 90)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [89, 120])
def test_a_relative_compiles_for_its_own_architecture_and_within_its_limits(arch):
    target = targets.named(f"sm{arch}")
    launches = recorded(target.name, next(fused_ops.examples(target)).sample(8192, 4096, BF16))
    built = offline.build(launches, target.offline)
    assert built and all(f".target sm_{arch}" in one.assembly and one.shared_bytes <= 99 * 1024 for one in built)


def test_each_device_has_its_own_target_cores_and_fp8_type(card):
    card("AMD Instinct MI300A", hip="6.4", arch="gfx942")
    found = [(vendorfuse.targets.target_of(d), vendorfuse.targets.fp8_dtype(d)) for d in ("cuda:0", "cuda:1")]
    assert [(target.name, target.cores, fp8) for target, fp8 in found] == [
        ("gfx942", 77, torch.float8_e4m3fnuz),
        ("generic", 5, torch.float8_e4m3fn),
    ]


@pytest.mark.parametrize(("name", "teams"), [("NVIDIA H100 80GB HBM3", 2), ("NVIDIA H200", 1)])
def test_a_long_gemm_has_tall_tiles_on_an_h100_but_not_on_an_h200(name, teams, card):
    pytest.importorskip("vendorfuse.kernels.gluon.hopper", exc_type=ImportError)
    x, weight, y = (torch.empty(size, device="meta") for size in ((8192, 4096), (14336, 4096), (8192, 14336)))
    card(name, (9, 0))
    launch = hopper.launch(targets.choose("", CUDA), GemmArgs(x, weight, weight), [y, None, None], GemmConfig("silu"))
    assert launch.constants["SHARERS"] == teams


def test_ascend_is_known_by_its_device_type_and_asked_for_its_vector_cores():
    with mock.patch("vendorfuse.kernels.compat.device_properties", {0: {"num_vectorcore": 48}}.get):
        target = targets.detect(NPU).fitted_to(NPU)
    assert (target.name, target.cores) == ("ascend", 48)
    assert availability.why_not_runnable(target, NPU) is None and not availability.has_inductor(target, NPU)


def test_an_unknown_kind_of_device_is_left_to_inductor():
    target = targets.detect(torch.device("xpu"))
    assert (
        availability.why_unsupported(NormArgs(torch.ones(1)), NormConfig(), target) == "the xpu target has no kernels"
    )


def test_on_another_vendors_card_a_target_keeps_its_tiling_but_not_its_instructions(card):
    card("NVIDIA H200", (9, 0))
    target = targets.choose("gfx942", CUDA)
    assert (target.cores, target.converts_to) == (304, ())
    assert availability.why_not_runnable(targets.choose("ascend", CUDA), CUDA) is None


def test_launch_options_that_the_backend_lacks_are_left_out(monkeypatch):
    from vendorfuse.lowering.runtime import eager, plan

    kernel = mock.MagicMock()
    monkeypatch.setattr(eager, "INTERPRETED", False)
    monkeypatch.setattr("vendorfuse.kernels.compat.launch_options", lambda: {"num_warps", "buffer_size_limit"})
    monkeypatch.setattr(torch, "get_device_module", mock.MagicMock())
    eager.launch(plan.launch(kernel, (1,), targets.named("kunlunxin").tile(1, 64), torch.ones(1)))
    assert kernel[1].call_args.kwargs == {"buffer_size_limit": 2048, "ROWS": 1, "BLOCK": 64}


# Other packages


@pytest.fixture
def install(fresh_targets, tmp_path, monkeypatch):
    """A package of one module, with the entry point that the docs show."""
    docs = (ROOT / "docs/targets.md").read_text()
    group, name, value = re.search(r'entry-points\."(.*)"]\n(\w+) = "(.*)"', docs).groups()

    def package(source=None):
        (tmp_path / "acme-1.0.dist-info").mkdir()
        (tmp_path / "acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
        (tmp_path / "acme-1.0.dist-info/entry_points.txt").write_text(f"[{group}]\n{name} = {value}\n")
        (tmp_path / "acme_target.py").write_text(source or re.search(r"# acme_target.py\n(.*?)```", docs, re.DOTALL)[1])
        monkeypatch.syspath_prepend(tmp_path)

    yield package
    sys.modules.pop("acme_target", None)


def test_a_package_adds_a_target_that_compiles_with_its_own_tiling(install, monkeypatch):
    install()
    monkeypatch.setenv("VENDORFUSE_TARGET", "acme")
    with fusing("rms_norm", backward=True):
        check(rms_norm, rand(5, 2500), rand(2500), grad=True, compiled=without_inductor(rms_norm))
    forward, *_ = recorded("acme", next(fused_ops.examples(targets.named("acme"))).sample(999, 2500, F32))
    assert (forward.grid, forward.constants["BLOCK"]) == ((16,), 2048)


def test_the_tags_version_follows_the_source_of_a_packages_target(install, tmp_path, monkeypatch):
    monkeypatch.setattr(tag, "_digest", tag._digest.__wrapped__)  # as each new process computes it
    install()
    source, before = tmp_path / "acme_target.py", tag.compile_tag("acme").version
    assert tag.compile_tag("acme").version == before
    source.write_text(source.read_text() + "# edited\n")
    assert tag.compile_tag("acme").version != before


def test_a_packages_target_is_detected(install, card):
    install()
    card("Acme X1")
    assert targets.detect(CUDA).name == "acme"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import acme_driver", "No module named 'acme_driver'"),
        ("ACME = 1", "expected an instance of Target"),
        ("from vendorfuse.targets import Target; ACME = Target('sm90')", "named 'sm90' already"),
    ],
)
def test_a_broken_package_costs_one_warning(source, cause, install):
    install(source)
    with pytest.warns(UserWarning, match=f"ignores the target acme_target:ACME: .*{cause}"):
        assert targets.installed() == targets.TARGETS


# Limits. They are written out again here, so that a target cannot move its own.

# The most programs in a grid, warps in a program, and elements in a tile.
LIMITS = {
    **dict.fromkeys(["sm80", "sm90", "sm100", "generic"], (2**31 - 1, 32, 32768)),
    **dict.fromkeys(["gfx90a", "gfx942", "gfx950"], (65535 * 304, 16, 16384)),
    "ascend": (65535, None, 4096),
    "metax": (65536, 8, 8192),
    "kunlunxin": (65536, None, 8192),
}


def any_size(draw, most):
    """Powers of two and their neighbours, where the size classes meet, as often as all others."""
    size = 2 ** draw.uniform(0, math.log2(most))
    return max(round(size) if draw.random() < 0.5 else 2 ** int(math.log2(size)) + draw.choice([-1, 0, 1]), 1)


def may_outgrow_kunlunxin(example, call):
    *leading, width = call.args[0].shape
    if "groups" in example.name or "rope" in example.name:
        return width > 8192 or math.prod(leading) * width > 2**28
    return math.prod(leading) * getattr(call.config, "groups", 1) > 2**28


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), sample(LIMITS, range(40), every=40))
def test_any_launch_stays_inside_the_limits(name, seed):
    most_programs, most_warps, most_elements = LIMITS[name]
    draw = random.Random(seed)
    for example in list(fused_ops.examples(targets.named(name))) * 2:
        width = any_size(draw, min(example.max_width - 1, 2**24))
        width = -(-width // 32) * 32 if re.search("groups|^gate", example.name) else max(width, 2)
        layout = draw.choice(["dense", "dense", "stepped", "dynamic"])
        call = example.sample(any_size(draw, min(2**33 // width, 2**30)) + 1, width, draw.choice([BF16, F16, F32]))
        launches = recorded(name, call, layout)
        assert launches or (name == "kunlunxin" and may_outgrow_kunlunxin(example, call)), call
        for launch in (launch for launch in launches if ".gluon." not in launch.module):  # those have fixed tiles
            rows, block, warps = launch.constants["ROWS"], launch.constants["BLOCK"], launch.options.get("num_warps")
            assert min(launch.grid) >= 1 and math.prod(launch.grid) <= most_programs, launch
            assert math.prod(launch.grid[1:]) <= 65535, launch
            assert (rows * block).bit_count() == 1 and rows * block <= most_elements, launch
            assert warps is None if most_warps is None else warps.bit_count() == 1 and warps <= most_warps, launch
            assert block >= launch.constants.get("PEAK_GROUP", 0), launch
            if name == "kunlunxin" and launch.kernel not in ("quick_gelu", "vector_norm_backward"):
                assert layout == "dynamic" or not launch.constants.get("PERSISTENT"), (
                    launch
                )  # it would reduce in that loop


@pytest.mark.parametrize(("name", "programs"), [("gfx942", 304), ("ascend", 40), ("kunlunxin", 50000)])
def test_the_grid_of_a_large_norm(name, programs):
    forward, *_ = recorded(name, next(fused_ops.examples(targets.named(name))).sample(50000, 4096, BF16))
    assert (forward.grid, forward.constants["PERSISTENT"]) == ((programs,), programs < 50000)


def test_a_row_that_no_grid_covers_is_declined():
    call = next(fused_ops.examples(targets.named("ascend"))).sample(1, 2**27, BF16)
    assert recorded("sm90", call) and not recorded("ascend", call)
    report = vendorfuse.explain(rms_norm, "ascend")(*(torch.empty(2**27, device="meta") for _ in range(2)))
    assert "more than 65535 programs" in report.sites[0].reason


@pytest.mark.parametrize(
    ("pattern", "taken", "declined"),
    [
        ("rms_norm", (2**28, 64), (2**28 + 1, 64)),
        ("gate+rms_norm", (2**27 - 1, 64), (2**27 + 1, 64)),
        ("vector_norm (p=2, dim=1)", (2**28 - 1, 4096), (2**28 + 1, 4096)),
        ("rms_norm+rope", (2**28 // 65, 65), (2**21 + 1, 128)),
        ("rms_norm+quant (fp8, groups)", (2**28 // 4128, 4128), (2**16 + 1, 4096)),
        ("rms_norm+quant (fp8, groups)", (2, 8192), (2, 8224)),
    ],
    ids=str,
)
def test_kunlunxin_declines_what_it_could_reduce_only_in_a_loop(pattern, taken, declined):
    example = next(example for example in fused_ops.examples(targets.named("kunlunxin")) if example.name == pattern)
    forward, *_ = recorded("kunlunxin", example.sample(*taken, BF16))
    assert not forward.constants["PERSISTENT"] and not recorded("kunlunxin", example.sample(*declined, BF16))


def test_kunlunxin_decides_again_when_dynamic_rows_outgrow_its_grid(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "kunlunxin")
    monkeypatch.setattr(type(targets.named("kunlunxin")), "most_programs", 1)
    compiled = without_inductor(rms_norm, dynamic=True)
    with vendorfuse.record() as report:
        for rows in (5, 4096, 4097):
            check(rms_norm, rand(rows, 2), rand(2), compiled=compiled)
    taken, declined = report.sites
    assert taken.kernel and "reduce inside a loop" in declined.reason


def test_kunlunxin_declines_a_row_count_that_depends_on_data_and_has_no_bound(monkeypatch):
    def fn(x, w):
        return rms_norm(x.repeat_interleave((x[:, 0] > 0) + 1, 0), w)

    monkeypatch.setenv("VENDORFUSE_TARGET", "kunlunxin")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), fusing() as report:
        check(fn, rand(9, 64), rand(64), compiled=without_inductor(fn))
    assert "may need more than 65536 programs" in report.sites[0].reason


@pytest.mark.parametrize("name", ["sm80", "sm90", "sm100", "generic"])
def test_settings_cover_the_row_and_fit_the_device(name):
    target = targets.named(name)
    widths = [2**power + step for power in range(19) for step in (0, 1)]
    for sizes in itertools.product([1, 64, 513, 10**6], widths, [True, False], [True, False], [2, 6, 20]):
        problem = Problem(*sizes)
        forward, backward = target.norm_forward(problem), target.norm_backward(problem)
        if target.holds_whole(problem):
            assert problem.width <= forward.block <= target.widest_row
            assert backward.dots or problem.width <= backward.tile.block <= target.widest_row
        else:
            assert backward.dots
        assert (backward.stages - 1) * backward.tile.rows * backward.tile.block * problem.loads <= target.shared_bytes
        others = backward.dots, backward.dw, target.pointwise(problem), target.column_sums(problem)
        for tile in filter(None, (forward, backward.tile, *others)):
            assert tile.warps <= 32 and all(size.bit_count() == 1 for size in (tile.rows, tile.block, tile.warps))


def test_row_counts_fall_into_a_few_size_classes():
    problems = [Problem(rows, 4096, True, True, 4) for rows in range(1, 20000, 7)]
    assert len(set(map(targets.named("sm90").norm_forward, problems))) <= 3
