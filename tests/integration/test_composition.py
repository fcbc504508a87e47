"""With the rest of PyTorch: each feature works as it does under Inductor, and our kernels still run."""

import concurrent.futures
import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import vendorfuse
from tests.support.compare import DEVICE, build, check, needs_gpu, rand
from tests.support.formulas import norm_and_quick_gelu as block
from tests.support.formulas import quick_gelu, rms_norm
from tests.support.observe import fusing, launches, lowered, without_inductor
from tests.support.training import WIDTH, check_training, fusing_norms, network, rest_in_aot_eager
from vendorfuse import ops

BACKENDS = [rest_in_aot_eager, pytest.param("vendorfuse", marks=pytest.mark.exhaustive)]


def arguments():
    return rand(6, 64), rand(6, 64), rand(64)


def direct(x, r, w):
    y, total = ops.rms_norm(x, w, residual=r)
    return ops.quick_gelu(y), total


def with_aot_eager(fn, **options):
    return torch.compile(fn, backend=rest_in_aot_eager, fullgraph=True, **options)


# Grad modes and frozen weights


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_model_in_and_out_of_inference_mode(backend):
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    with torch.inference_mode():
        made_inside = arguments()
        with fusing("add+rms_norm", "quick_gelu"):
            check(block, *made_inside, compiled=compiled)
    with torch.no_grad(), launches() as ran:
        torch.testing.assert_close(compiled(*made_inside), block(*made_inside))
    assert ran["rms_norm_forward"]
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        check(block, *arguments(), grad=True, compiled=compiled)


@pytest.mark.smoke
def test_inference_mode_inside_the_graph():
    def fn(x, r, w):
        with torch.inference_mode():
            return block(x, r, w)

    with fusing("add+rms_norm", "quick_gelu"):
        check(fn, *arguments(), grad=True, compiled=with_aot_eager(fn))


@pytest.mark.parametrize("trained", ["1.up", "0.norm"])
def test_frozen_weights(trained):
    model = network().requires_grad_(False)
    model.get_submodule(trained).requires_grad_()
    with fusing_norms(backward=trained == "0.norm"):
        check_training(model, with_aot_eager)


@pytest.mark.slow
def test_inductors_freezing():
    model, x = network().eval(), rand(2, 6, WIDTH)
    with torch.no_grad(), fusing_norms(backward=False):
        torch.testing.assert_close(build(model, options={"freezing": True})(x), model(x))


@pytest.mark.slow
def test_lora_through_peft():
    peft = pytest.importorskip("peft")
    # The accuracy rule goes by rows, and those of a lower rank can all cancel.
    config = peft.LoraConfig(r=32, target_modules=["up", "down"], init_lora_weights=False)
    with fusing_norms():
        check_training(peft.get_peft_model(network(), config), build)


# Checkpointing, and compiling layer by layer


@pytest.mark.parametrize("backend", [rest_in_aot_eager, pytest.param("vendorfuse", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("saved", "forwards"), [("matmuls", 2), ("everything", 1)])
def test_selective_checkpointing(saved, forwards, backend):
    def policy(context, op, *args, **kwargs):
        is_saved = saved == "everything" or op is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.MUST_RECOMPUTE

    def region(x, r, w):
        return block(x, r, w)[0] @ r.t()

    def fn(x, r, w):
        return checkpoint(region, x, r, w, use_reentrant=False, context_fn=contexts)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    args = rand(8, 64), rand(8, 64), rand(64)  # on a GPU, Inductor may pad a product of 6 columns to other strides
    with launches() as ran:
        check(region, *args, grad=True, compiled=torch.compile(fn, backend=backend, fullgraph=True))
    assert (ran["rms_norm_forward"], ran["rms_norm_backward"]) == (forwards, 1)


def test_eager_selective_checkpointing_of_functional_calls():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with launches() as ran:
        fn = functools.partial(checkpoint, direct, use_reentrant=False, context_fn=contexts)
        check(block, *arguments(), grad=True, compiled=fn)
    assert (ran["rms_norm_forward"], ran["rms_norm_backward"]) == (2, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_layer_by_layer_compiles_once(backend):
    model = network(3)
    for layer in model:
        layer.norm.eps = 1e-6

    def prepare(model):
        for layer in model:
            layer.compile(backend=backend, fullgraph=True)
        return lambda x: model(x.requires_grad_())

    with vendorfuse.record() as report, launches() as ran:
        check_training(model, prepare, [rand(2, 6, WIDTH)])
    assert sum("rms_norm" in site.patterns for site in report.sites) == 1 and ran["rms_norm_backward"] == 3


# Transforms


def loss(x, r, w, fn=block):
    return sum(t.sin().sum() for t in fn(x, r, w))


TRANSFORMS = {
    "grad": lambda fn: torch.func.grad(functools.partial(loss, fn=fn), (0, 2)),
    "vmap": lambda fn: torch.vmap(fn, (0, 0, None)),
    "jvp": lambda fn: lambda *args: torch.func.jvp(fn, args, args)[1],
    "vjp": lambda fn: lambda x, r, w: torch.func.vjp(fn, x, r, w)[1]((x, r)),
}


@pytest.mark.parametrize("fn", [block, direct])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_inside_the_graph(name, fn):
    args = arguments()
    with fusing() as report:
        got = with_aot_eager(TRANSFORMS[name](fn))(*args)
    torch.testing.assert_close(got, TRANSFORMS[name](block)(*args), rtol=1e-4, atol=1e-5)
    assert "torch.func" in report.fallbacks[0]


def test_vmap_of_the_quantising_op_inside_the_graph():
    def fn(x, w):
        found = ops.rms_norm_quant(x, w, dtype=torch.int8)
        return found.values, found.scale

    x, _, w = arguments()
    torch.testing.assert_close(without_inductor(torch.vmap(fn, (0, None)))(x, w), fn(x, w))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_around_a_compiled_function(name):
    """Whatever Dynamo makes of it under Inductor: an answer, or an error of its own."""
    args = arguments()

    def outcome(backend):
        torch.compiler.reset()
        try:
            return TRANSFORMS[name](torch.compile(block, backend=backend))(*args)
        except RuntimeError as error:
            return type(error)

    stock, ours = outcome("aot_eager"), outcome(rest_in_aot_eager)
    if isinstance(stock, type):
        assert ours is stock
    else:
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)


def test_functional_call():
    model = network(1)
    names, weights = zip(*model.named_parameters())

    def fn(x, *weights):
        return torch.func.functional_call(model, dict(zip(names, weights)), x)

    with fusing_norms():
        check(fn, rand(6, WIDTH), *weights, grad=True, compiled=with_aot_eager(fn))


def check_compiled_autograd(forward, backend):
    args, expected = [t.requires_grad_() for t in arguments()], counters["compiled_autograd"]["captures"] + 1
    with launches() as ran:
        total = loss(*args, fn=forward)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
            total.backward()
    torch.testing.assert_close([t.grad for t in args], torch.autograd.grad(loss(*args), args), rtol=1e-4, atol=1e-5)
    assert ran["rms_norm_backward"] == 1 and counters["compiled_autograd"]["captures"] == expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fn", [block, pytest.param(direct, marks=pytest.mark.slow)])
def test_compiled_autograd(fn, backend):
    check_compiled_autograd(direct if fn is direct else torch.compile(fn, backend=backend), backend)


@needs_gpu  # `offline_faults` has the rest
@pytest.mark.parametrize(("fn", "backend"), [(block, "vendorfuse"), (direct, "inductor")])
def test_compiled_autograd_on_a_cached_backward(fn, backend):
    """As in a second run, where torch's table of kernels is another."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    loss(*(t.requires_grad_() for t in arguments()), fn=torch.compile(fn, backend=backend)).backward()
    torch.compiler.reset()
    kernel_side_table.reset_table()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    forward = torch.compile(fn, backend=backend)
    forward(*(t.requires_grad_() for t in arguments()))
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    check_compiled_autograd(forward, backend)


# Settings


@contextlib.contextmanager
def deterministic():
    """It also fills new tensors with NaN, so that anything a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_deterministic_mode(backend):
    args = [t.requires_grad_() for t in (rand(7, 40), rand(7, 40), rand(40))]
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    with deterministic(), fusing("add+rms_norm", "quick_gelu", backward=True):
        check(block, *args, grad=True, compiled=compiled)
        first, second = (torch.autograd.grad(loss(*args, fn=compiled), args) for _ in range(2))
    assert all(map(torch.equal, first, second))


class SinToCos(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.nodes:
            node.target = {torch.sin: torch.cos, torch.ops.aten.sin.default: torch.ops.aten.cos.default}.get(
                node.target, node.target
            )

    def uuid(self):
        return "sin to cos"


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["pre_grad_custom_pass", "joint_custom_pre_pass", "post_grad_custom_post_pass"])
def test_the_users_own_pass_has_its_effect(hook):
    compiled = build(lambda x, r, w: torch.sin(rms_norm(x, w)))
    with torch._inductor.config.patch({hook: SinToCos()}), fusing("rms_norm"):
        check(lambda x, r, w: torch.cos(rms_norm(x, w)), *arguments(), compiled=compiled)


def test_threads_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *args, **kwargs: lambda *_: [None])
    options = {"vendorfuse.dump": tmp_path, "vendorfuse.target": "generic"}
    # With no GPU, the first thread to use fake tensors owns torch's stand-in for one. It must outlive the pool.
    vendorfuse.explain(quick_gelu)(rand(4))
    # Not `fullgraph`: torch 2.11 keeps that setting for the whole process, and threads that overlap leave it on.
    compiled = torch.compile(quick_gelu, backend="vendorfuse", options=options)
    calls = [functools.partial(compiled, rand(*[4] * rank)) for rank in (1, 2, 3, 4)]
    with vendorfuse.record() as report, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(), calls))
    assert sorted(site.kernel for site in report.sites) == ["quick_gelu"] * 4
    assert len(list(tmp_path.glob("graph_*/after.py"))) == 4


# Subclasses


def test_a_wrapper_subclass_is_declined_with_a_reason():
    x, r, w = arguments()
    with fusing() as report:
        got = with_aot_eager(rms_norm)(TwoTensor(x, r), w)
    torch.testing.assert_close((got.a, got.b), (rms_norm(x, w), rms_norm(r, w)))
    assert [site.reason for site in report.sites] == ["no kernel takes a TwoTensor"]


def test_a_torch_function_subclass_keeps_its_meaning():
    class Tanh(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(torch.tanh if func is torch.sigmoid else func, types, args, kwargs)

    x, r, w = arguments()
    with fusing() as report:
        got, expected = (fn(x.as_subclass(Tanh), r, w)[0] for fn in (without_inductor(block), block))
    assert type(got) is Tanh and "is a Tanh" in report.fallbacks[0]
    torch.testing.assert_close(got.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))


def test_a_jagged_tensor_is_left_alone():
    x = torch.nested.nested_tensor([rand(2, 8), rand(3, 8)], layout=torch.jagged)
    with fusing():
        torch.testing.assert_close(with_aot_eager(quick_gelu)(x).values(), quick_gelu(x.values()))


@pytest.fixture
def rank_of_four(request):
    """A process group that communicates nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=request.param, world_size=4)
    yield init_device_mesh(DEVICE, (4,))
    dist.destroy_process_group()


@pytest.mark.smoke
@pytest.mark.parametrize(("rank_of_four", "rows"), [(2, 1), (3, 0)], indirect=["rank_of_four"])
def test_a_dtensors_short_and_empty_shards(rank_of_four, rows):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x, w = rand(rows, 64).requires_grad_(), rand(64).requires_grad_()
    args = (
        DTensor.from_local(x.detach(), rank_of_four, [Shard(0)], shape=(5, 64), stride=(64, 1)).requires_grad_(),
        DTensor.from_local(w.detach(), rank_of_four, [Replicate()]).requires_grad_(),
    )
    with vendorfuse.record() as report, launches() as ran:
        y = with_aot_eager(rms_norm)(*args)
        got = y, *torch.autograd.grad(y, args, y.detach())
    assert lowered(report) == ["rms_norm"] and ran["rms_norm_backward"] == rows
    assert y.shape == (5, 64) and [t.placements[0] for t in got] == [Shard(0), Shard(0), Partial()]
    expected = rms_norm(x, w)
    torch.testing.assert_close(
        [t.to_local() for t in got], [expected, *torch.autograd.grad(expected, (x, w), expected)]
    )


@pytest.mark.smoke
@pytest.mark.parametrize("rank_of_four", [0], indirect=True)
def test_profit_sees_through_from_local_and_to_local(rank_of_four, unforced):
    from torch.distributed.tensor import DTensor, Shard

    def fn(x):
        sharded = DTensor.from_local(x.sin(), rank_of_four, [Shard(0)])
        return F.rms_norm(sharded, (64,)), quick_gelu(DTensor.from_local(x, rank_of_four, [Shard(0)])).to_local().cos()

    reasons = [site.reason for site in vendorfuse.explain(fn, "sm90")(rand(6, 64)).sites]
    assert "`sin` before" in reasons[0] and "`cos` after" in reasons[1]


# Devices and streams


@needs_gpu
@pytest.mark.parametrize("fn", [block, direct])
def test_a_side_stream(fn):
    """The inputs are written late on that stream, so a launch on any other would read zeros."""
    call, values, stream = direct if fn is direct else build(fn), arguments(), torch.cuda.Stream()
    args = [torch.zeros_like(value, requires_grad=True) for value in values]
    torch.autograd.grad(loss(*args, fn=call), args)  # compiles
    stream.wait_stream(torch.cuda.current_stream())
    with launches() as ran, torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        with torch.no_grad():
            torch._foreach_copy_(args, values)
        got = torch.autograd.grad(loss(*args, fn=call), args)
    torch.testing.assert_close(got, torch.autograd.grad(loss(*args), args), rtol=1e-4, atol=1e-5)
    assert ran["rms_norm_backward"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("fn", [block, direct])
def test_a_gpu_that_is_not_the_current_one(fn):
    with launches() as ran:
        check(block, *(t.to("cuda:1") for t in arguments()), grad=True, compiled=direct if fn is direct else build(fn))
        torch.cuda.synchronize(1)
    assert ran["rms_norm_backward"] and torch.cuda.current_device() == 0
