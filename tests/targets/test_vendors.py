"""Every target's kernels and tiling against the accuracy rule: interpreted with poisoned lanes, or on a GPU."""

import contextlib
import dataclasses
import functools
import itertools
import random

import pytest
import torch
from torch.linalg import vector_norm

from tests.integration import test_known_traps
from tests.patterns import test_norm_family, test_quant, test_rope
from tests.support.compare import BF16, DEVICE, F16, F32, FP8, INF, NAN, build, check, rand
from tests.support.formulas import add_rms_norm, gemma_norm, quick_gelu
from tests.support.hazards import faulting_addresses, poisoned_lanes
from tests.support.observe import fusing, launches, sample, without_inductor
from vendorfuse import ops
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.runtime import padding, self_check
from vendorfuse.torch_compat.inductor import inductor_wrapper

VENDORS = ["gfx942", "ascend", "metax", "kunlunxin"]  # one for each set of launch rules
OTHERS = ["gfx90a", "gfx950", "sm80", "sm90", "sm100", "generic"]
DTYPES = [BF16, F16, F32]
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="needs the interpreter")


@pytest.fixture(autouse=True)
def lanes():
    with poisoned_lanes():
        yield


@pytest.fixture
def use(monkeypatch):
    """Choose a target. A crowded one has room for so few programs that they loop over small inputs too."""

    def choose(name, crowded=False):
        if name == "kunlunxin":
            stack.enter_context(faulting_addresses())
        if crowded:
            programs = 7 if name == "kunlunxin" else 3  # its tiles grow instead, and it declines what outgrows them
            target, name = targets.named(name), f"crowded {name}"
            kind = type("Crowded", (type(target),), {"most_programs": programs, "fitted_to": lambda self, _: self})
            fields = dataclasses.asdict(target) | {"name": name, "cores": 2}
            monkeypatch.setitem(targets.installed(), name, kind(**fields))
        monkeypatch.setenv("VENDORFUSE_TARGET", name)

    with contextlib.ExitStack() as stack:
        yield choose


def tiers(*values, default, slow):
    """CI also runs the slow ones. On a GPU, where they are quick, so does the default run."""
    if default or (slow and DEVICE == "cuda"):
        return pytest.param(*values)
    return pytest.param(*values, marks=pytest.mark.slow if slow else pytest.mark.exhaustive)


# Every pattern, in every size class


def norm(patterns, fn):
    return patterns, fn, True, test_norm_family.arguments


def rope(fn):
    def arguments(rows, width, dtype):
        return test_rope.arguments(1, rows, {384: 80, 640: 4, 1152: 128, 8192: 256}.get(width, 1024), dtype)

    return "rms_norm+rope", fn, (0, 1), arguments


def quantised(name):
    return "add+rms_norm+quant", test_quant.after_add(name), False, test_quant.arguments


def alone(pattern, fn, grad=True):
    def arguments(*shape, dtype):
        x = rand(*shape, dtype=dtype)
        return ((x + x.sign()) / 8,)  # where the steps of eager's float16 gradient do not overflow

    return pattern, fn, grad, arguments


def order(p, dim):
    return alone("vector_norm", lambda x: vector_norm(x, p, dim), grad=p != 0)


CASES = {
    "gemma": norm("rms_norm", lambda x, r, w, b: gemma_norm(x, w)),
    "add, gemma": norm("add+rms_norm", test_norm_family.added(lambda h, w, b: gemma_norm(h, w))),
    "add, llama": norm("add+rms_norm", lambda x, r, w, b: add_rms_norm(x, r, w)),
    **{name: norm(*test_norm_family.CASES[name]) for name in test_norm_family.ONE_OF_EACH},
    **{f"quant, {name}": quantised(name) for name in ("int8", "fp8", "groups")},
    "rope": rope(test_rope.qwen),
    "partial rope": rope(test_rope.partial),
    "quick gelu": alone("quick_gelu", quick_gelu),
    **{f"order {p}, dim {dim}": order(p, dim) for p, dim in [(2, None), (1, 0), (-2.1, 1), (INF, 1), (-INF, 0)]},
}
SIZES = {"whole": (5, 1152), "crowded": (67, 384), "wide": (3, 8192), "streamed": (2, 20096), "strided": (4, 640)}


def pattern_matrix():
    """Each case runs once by default. CI runs it on each vendor, and a few on the rest. Sizes and dtypes take turns."""
    for (i, target), (j, case), (k, size) in itertools.product(*map(enumerate, (VENDORS + OTHERS, CASES, SIZES))):
        is_turn = k == (i + j) % len(SIZES)
        turns = {"default": is_turn and i == j % 6, "slow": is_turn and (target in VENDORS or i == 6 + j % 8)}
        yield tiers(target, case, size, DTYPES[(j + k) % 3], **turns)


@pytest.mark.parametrize(("target", "case", "size", "dtype"), list(pattern_matrix()), ids=str)
def test_pattern(target, case, size, dtype, use):
    use(target, crowded=size == "crowded")
    patterns, fn, grad, arguments = CASES[case]
    x, *others = arguments(*SIZES[size], dtype=dtype)
    if size == "strided":
        x = x.repeat_interleave(2, -1)[..., ::2]
    is_split = (target, case, size) == ("kunlunxin", "quant, groups", "streamed")  # or it would take peaks in a loop
    with fusing(*(["add+rms_norm", "vector_norm"] if is_split else [patterns]), backward=bool(grad)):
        check(fn, x, *others, grad=grad, compiled=without_inductor(fn))


TRAPS = [name for name, test in vars(test_known_traps).items() if name.startswith("test_")]


def trap_matrix():
    """A look-alike or an empty input runs no kernel, so one target is as good as another."""
    for (i, target), (j, name) in itertools.product(enumerate(VENDORS + OTHERS[:2]), enumerate(TRAPS)):
        is_telling = target in VENDORS and "lookalike" not in name
        is_turn = DEVICE == "cuda" or i == j % 4  # without a GPU, Inductor takes seconds to compile C++
        yield tiers(target, name, default=False, slow=is_telling and (is_turn or target == "kunlunxin"))


@pytest.mark.parametrize(("target", "name"), list(trap_matrix()))
def test_known_trap(target, name, use):
    trap = getattr(test_known_traps, name)
    if DEVICE != "cuda" and getattr(trap, "pytestmark", None):
        pytest.skip("needs a GPU")
    use(target)
    trap()


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        tiers(target, dtype, default=(target, dtype) == ("gfx942", test_quant.FNUZ), slow=True)
        for target, dtype in itertools.product(VENDORS, [FP8, test_quant.FNUZ, test_quant.E5M2, torch.int8])
    ],
    ids=str,
)
def test_every_value_is_quantised_exactly(target, dtype, use, monkeypatch):
    use(target)
    test_quant.test_every_value_rounds_to_nearest_and_saturates(dtype, target, monkeypatch)


# The headlines


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:, 3:, 1:70], lambda t: t[..., ::2], lambda t: t.mT])
def test_metax_quick_gelu_strided_and_in_place(view, dtype, use):
    use("metax")
    with launches() as ran:
        x, out = view(rand(3, 9, 80, dtype=dtype, scale=3)), view(rand(3, 9, 80, dtype=dtype))
        check(lambda x: x.copy_(quick_gelu(x)), x, compiled=lambda x: ops.quick_gelu(x, out=x))
        check(lambda x, out: out.copy_(quick_gelu(x)), x, out, compiled=lambda x, out: ops.quick_gelu(x, out=out))
    assert ran["quick_gelu"] == 2


@pytest.mark.parametrize(("p", "dim"), sample([2, 1, 0, INF, -INF, 3, 0.5, -1, 2.7], [1, 0, None], every=2))
def test_kunlunxin_vector_norm_with_zeros_infinities_and_nan(p, dim, use):
    use("kunlunxin")
    x = rand(6, 37)
    x[1, 5], x[2, 36], x[3, 0] = 0, NAN, -INF
    with launches() as ran:
        for given in (x, x[4:]):
            check(lambda x: vector_norm(x, p, dim), given, grad=True, compiled=lambda x: ops.vector_norm(x, p, dim))
    assert ran["vector_norm_forward"] >= 2 and ran["vector_norm_backward"] == 2 * (p != 0)


def test_kunlunxin_takes_two_stages_for_a_whole_tensor_and_keeps_them_in_fp32(use):
    use("kunlunxin")
    with launches() as ran:
        assert ops.vector_norm(torch.full((256, 256), 30, dtype=F16, device=DEVICE)) == 30 * 256
    assert ran["vector_norm_forward"] == 2


# The hazards


@interpreted
def test_the_poison_finds_a_kernel_that_trusts_other(use, monkeypatch):
    use("kunlunxin")
    args = rand(3, 40), rand(40)
    run = functools.partial(check, gemma_norm, *args, compiled=ops.gemma_rms_norm)
    run()
    monkeypatch.setattr("vendorfuse.kernels.norm.forward.masked", lambda terms, mask: terms)
    with pytest.raises(AssertionError, match="isnan differs"):
        run()


@interpreted
@pytest.mark.parametrize(("kind", "spare_rows"), [("load", 0), ("store", 1)])
def test_a_masked_off_address_is_found_where_there_is_no_padding(kind, spare_rows, use, monkeypatch):
    use("kunlunxin")
    x = rand(3 + spare_rows, 63)[:3]  # the last tile runs one element past the result, and x or its spare row
    check(lambda x: torch.rms_norm(x, [63], eps=1e-6), x, compiled=ops.rms_norm)
    monkeypatch.setattr(padding, "_with_room", lambda tensor, *_, **__: tensor)
    with pytest.raises(Exception, match=f"a {kind} leaves its storage"):
        ops.rms_norm(x)


@pytest.mark.parametrize("width", [64, 1536, 5120])
def test_kunlunxin_needs_no_copy_at_a_usual_width(width, use, monkeypatch):
    use("kunlunxin")
    monkeypatch.setattr(padding, "_with_room", lambda *_, **__: pytest.fail("a tile has an overhang"))
    x, w = rand(3, width).requires_grad_(), rand(width).requires_grad_()
    with launches() as ran:
        for y in (ops.rms_norm(x, w), ops.quick_gelu(x), *(ops.vector_norm(x, 2, dim) for dim in (0, 1, None))):
            y.backward(torch.ones_like(y))
    assert len(ran) == 7


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:, 3:, 1:], lambda t: t[..., ::2], lambda t: t.mT])
def test_kunlunxin_writes_through_its_copies_and_nowhere_else(view, use):
    def in_place(write):
        return lambda t: (write(view(t)), t)[1]

    use("kunlunxin")
    with launches() as ran:
        wanted, ours = in_place(lambda x: x.copy_(quick_gelu(x))), in_place(lambda x: ops.quick_gelu(x, out=x))
        check(wanted, rand(3, 9, 39), compiled=ours)
    assert ran["quick_gelu"] == 1


LAYOUTS = {
    "dense": lambda t: t,
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., 1::2],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].clone().expand(t.shape),
    "two strides": lambda t: torch.stack([t, -t, t.flip(0)], 1)[:, 1:],
}


@pytest.mark.parametrize("seed", [tiers(seed, default=seed == 0, slow=seed < 3) for seed in range(12)])
def test_kunlunxin_stays_inside_the_storage_at_ragged_sizes(seed, use):
    """Every pattern. Each tensor ends where its storage does, and a crowded grid leaves a ragged last tile of rows."""
    draw = random.Random(seed)
    use("kunlunxin", crowded=True)
    for example in fused_ops.examples(targets.named("kunlunxin")):
        width = draw.randint(5, 130) * 2 if "groups" not in example.name else draw.randint(1, 9) * 32
        call = example.sample(draw.randint(2, 20), width, F32)
        lay_out = draw.choice(list(LAYOUTS.values()))
        args = self_check.arguments(call, torch.device(DEVICE), backward=True)
        args = args._make(lay_out(arg) if torch.is_tensor(arg) and arg.dim() > 1 else arg for arg in args)
        with launches() as ran:
            got = self_check.run(self_check.caller(call, "crowded kunlunxin"), args)
        assert ran[op_of(call.config).kernel], call
        for name, wanted in self_check.run(self_check.caller(call, "cpu"), args).items():
            assert not self_check.count_wrong(got[name].cpu(), wanted.cpu(), 1e-4), (call, name)


# Without Inductor


@pytest.mark.smoke
def test_without_inductor_the_rest_runs_eagerly_and_everything_fuses(use, unforced, monkeypatch):
    """Beside Inductor, the `abs` and the `flip` would be reasons to decline."""

    def fn(x, r, w):
        y, total = add_rms_norm(x.abs(), r, w)
        return quick_gelu(y).flip(0), total

    use("kunlunxin")
    monkeypatch.setattr("vendorfuse.lowering.runtime.availability.interpreting", lambda: False)
    monkeypatch.setattr("vendorfuse.lowering.runtime.availability.why_not_runnable", lambda *_: None)
    monkeypatch.setattr(type(inductor_wrapper(None, {})), "__call__", lambda *_: pytest.fail("Inductor was called"))
    compiled = build(fn, dynamic=True)
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        for rows in (5, 9):
            check(fn, rand(rows, 96), rand(rows, 96), rand(96), grad=True, compiled=compiled)
