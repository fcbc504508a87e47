"""DDP, FSDP2 and DTensor on two ranks, with our kernels running on each."""

import functools
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.compare import BF16, DEVICE, check, needs_gpu, rand
from tests.support.decoding import attend
from tests.support.formulas import add_rms_norm, gemma_norm, quick_gelu, rms_norm, rotate
from tests.support.observe import ROOT, fusing, launches, run_python
from tests.support.ranks import ENVIRONMENT, on_two_ranks, pair_of_ranks  # noqa: F401
from tests.support.training import WIDTH, check_training, fusing_norms, network, rest_in_aot_eager, whole
from vendorfuse import ops
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.runtime import self_check

pytestmark = pytest.mark.slow

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)


@functools.cache
def mesh(*shape):
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),))


def placed(tensor, placement):
    """Differentiably, from a tensor that is the same on all ranks. A tuple is for a mesh of 1 x 2."""
    placements, on = (placement, mesh(1, 2)) if isinstance(placement, tuple) else ([placement], mesh())
    if placement == Partial():
        return DTensor.from_local(tensor - tensor.detach() / 2, on, [placement])
    return DTensor.from_local(tensor, on, [R] * on.ndim).redistribute(on, placements)


def as_tuple(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def check_placed(fn, args, placements, grad=True):
    """On DTensors, compiled fn gives what it gives on whole tensors, and places its results as eager does."""
    ours = torch.compile(fn, backend=rest_in_aot_eager, fullgraph=True)

    def sharded(*args):
        args = list(map(placed, args, placements))
        results = as_tuple(ours(*args))
        assert [t.placements for t in results] == [t.placements for t in as_tuple(fn(*args))]
        return [whole(t).contiguous() + 0 for t in results]

    check(lambda *args: [t.contiguous() for t in as_tuple(fn(*args))], *args, grad=grad, compiled=sharded)


def tensors(*shapes):
    return [rand(*shape) for shape in shapes]


def head_norm_and_rope(x, w, cos, sin):
    return rotate(rms_norm(x, w).transpose(1, 2), cos, sin)


def joined_heads(text, image, w, w2):
    return torch.cat([rms_norm(text, w), rms_norm(image, w2)], 1)


def norm_add_norm(x, r, w):
    return add_rms_norm(gemma_norm(x, w), r, w)


def adapted(x, w, a, b):
    return F.linear(x, w) + F.linear(F.linear(x, a), b) * 2


def modulated(x, r, gate, scale, shift):
    total = r + gate * x
    return F.layer_norm(total, W) * (1 + scale) + shift, total


def added_in_place(x, r, w):
    total = x * 2
    alias = total.view(total.shape)
    y = rms_norm(total, w)
    alias += r
    return y + rms_norm(total, w)


X, W, HEADS = (2, 5, 32), (32,), (2, 4, 6, 32)  # five rows do not divide between the ranks
FUSED = {
    "sequence": ("add+rms_norm", add_rms_norm, (X, X, W), (S1, S1, R)),
    "replicas": ("add+rms_norm", add_rms_norm, (X, X, W), (R, R, R)),
    "two mesh dims": ("add+rms_norm", add_rms_norm, (X, X, W), ((S0, S1), (S0, S1), (R, R))),
    "broadcast residual": ("add+rms_norm", add_rms_norm, (X, X[1:], W), (S0, R, R)),
    "residual of a lower rank": ("add+rms_norm", add_rms_norm, (X, X[1:], W), (S1, S0, R)),
    "norm, add, norm": ("rms_norm+add+rms_norm", norm_add_norm, (X, X, W), (S1, S1, R)),
    "layer norm": ("layer_norm", lambda x, w, b: F.layer_norm(x, W, w, b), (X, W, W), (S0, R, R)),
    "gate": ("rms_norm+gate", lambda x, g, w: rms_norm(x, w) * F.silu(g), (X, X, W), (S1, S1, R)),
    "add, transpose": ("add+rms_norm", lambda x, r, w: rms_norm((x + r).transpose(0, 1), w), (X, X, W), (S1, S1, R)),
    "rope by head": ("rms_norm+rope", head_norm_and_rope, (HEADS, W, (4, 32), (4, 32)), (S2, R, R, R)),
    "rope by token": ("rms_norm+rope", head_norm_and_rope, (HEADS, W, (4, 32), (4, 32)), (S1, R, S0, S0)),
    "streams by head": ("rms_norm+rms_norm+cat", joined_heads, (HEADS, HEADS, W, W), (S2, S2, R, R)),
    "adapter": ("linear+low_rank", adapted, ((2, 20, 32), (16, 32), (4, 32), (16, 4)), (S0, R, R, R)),
    "modulation by token": ("add+layer_norm+modulation", modulated, (X, X, *[(2, 1, 32)] * 3), (S1, S1, R, R, R)),
    "quick_gelu by column": ("quick_gelu", quick_gelu, (X,), (S2,)),
    "vector norm": ("vector_norm", lambda x: torch.linalg.vector_norm(x, 2, 0), (X,), (S2,)),
}
DECLINED = {
    "columns": (rms_norm, (X, W), (S2, S0), "placed as Shard(dim=2), Shard(dim=0)"),
    "partial sums": (rms_norm, (X, W), (Partial(), R), "placed as Partial"),
    "reduced dim": (lambda x: torch.linalg.vector_norm(x, 2, 0), (X,), (S0,), "placed as Shard(dim=0)"),
}


@pytest.mark.parametrize("name", FUSED)
@on_two_ranks
def test_placements_that_fuse(name):
    patterns, fn, shapes, placements = FUSED[name]
    with fusing(patterns, backward="modulation" not in patterns):  # whose backward is no kernel of ours
        check_placed(fn, tensors(*shapes), placements, grad=(0, 1) if "rope" in patterns else True)


@pytest.mark.parametrize("name", DECLINED)
@on_two_ranks
def test_other_placements_are_declined_with_a_reason(name):
    fn, shapes, placements, reason = DECLINED[name]
    with fusing() as report:
        check_placed(fn, tensors(*shapes), placements, grad=False)
    assert reason in report.sites[0].reason


@on_two_ranks
def test_an_add_that_communicates_stays_out_of_the_kernel():
    with fusing("rms_norm", backward=True):
        check_placed(add_rms_norm, tensors((2, 4, 32), (2, 4, 32), W), (S1, Partial(), R))


@on_two_ranks
def test_a_write_through_an_alias_is_seen():
    with fusing("rms_norm"):
        check_placed(added_in_place, tensors((2, 4, 32), (2, 4, 32), W), (S1, S1, R), grad=False)


@on_two_ranks
def test_inference_mode():
    with torch.inference_mode(), fusing("add+rms_norm"):
        check_placed(add_rms_norm, tensors(X, X, W), (S1, S1, R), grad=False)


@pytest.mark.parametrize("dim", [0, 2])
@on_two_ranks
def test_the_functional_api(dim):
    def direct(x, w):
        return ops.vector_norm(ops.quick_gelu(ops.rms_norm(x, w)), dim=-1)

    def plain(x, w):
        return torch.linalg.vector_norm(quick_gelu(rms_norm(x, w)), dim=-1)

    x, w = tensors(X, W)
    with launches() as ran:
        got = whole(direct(placed(x, Shard(dim)), placed(w, R)))
    torch.testing.assert_close(got, plain(x, w))
    assert ran["rms_norm_forward"] == (dim == 0)


@on_two_ranks
def test_every_rule_of_every_op():
    """Each split that an op's example offers gives the results and gradients of the whole call."""
    for example in fused_ops.examples(targets.named("sm90")):
        sample = example.sample(6, 64, BF16)
        args = self_check.arguments(sample, torch.device(DEVICE), backward=True)
        leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]

        def outcome(args, sample=sample, leaves=leaves):
            results = [whole(result.float()) for result in self_check.caller(sample, "sm90")(*args)]
            loss = sum(result.sin().sum() for result in results)
            return [*results, *(torch.autograd.grad(loss, leaves) if leaves else ())]

        expected = outcome(args)
        for split in op_of(sample.config).splits(args, sample.config):
            placements = (R if dim is None else Shard(dim) for dim in split.dims_in(args))
            with launches() as ran:
                got = outcome([placed(a, p) if torch.is_tensor(a) else a for a, p in zip(args, placements)])
            assert ran, (example.name, split)
            for ours, theirs in zip(got, expected, strict=True):  # a wrong rule is off by far more than a rounding
                assert (ours - theirs).abs().max() <= 0.02 * theirs.abs().max(), (example.name, split)


@pytest.mark.parametrize("grad", [False, True])
@on_two_ranks
def test_a_column_parallel_linear_keeps_its_epilogue(grad):
    def fn(x, gate, up, bias):
        return F.silu(F.linear(x, gate, bias)) * F.linear(x, up)

    with fusing("linear"):
        check_placed(fn, tensors((2, 12, 32), (16, 32), (16, 32), (16,)), (R, *[Shard(0)] * 3), grad=grad)


@on_two_ranks
def test_a_row_parallel_linear_is_left_alone():
    def fn(x, w):
        return F.silu(F.linear(x, w))

    with fusing() as report:
        check_placed(fn, tensors((2, 12, 32), (16, 32)), (Shard(2), Shard(1)), grad=False)
    assert "communicate" in report.sites[0].reason


@on_two_ranks
def test_a_norm_with_three_consumers_adds_no_collective():
    def fn(x, w, a, b, c):
        y = rms_norm(x, w)
        return F.linear(y, a) + F.linear(y, b) + F.linear(y, c)

    def collectives(fn):
        args = map(placed, tensors(X, W, *[(8, 32)] * 3), (R, R, S0, S0, S0))
        args = [arg.detach().requires_grad_() for arg in args]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fn(*args).to_local().sum().backward()
            for arg in args[:2]:
                whole(arg.grad)
        return sum(event.name.startswith("gloo:") for event in profile.events())

    with launches() as ran:
        assert 0 < collectives(torch.compile(fn, backend=rest_in_aot_eager)) <= collectives(fn)
    assert ran["rms_norm_backward"]


@on_two_ranks
def test_the_gradients_of_two_linears_meet_in_fp32_under_autocast():
    def fn(x, w, a, b):
        with torch.autocast(DEVICE, dtype=torch.float16):
            y = rms_norm(x, w)
            return F.linear(y, a), F.linear(y, b)

    def gradient(call):
        leaf, eye = x.clone().requires_grad_(), torch.eye(32, device=DEVICE)
        ys = call(placed(leaf, S0), *(placed(t, R) for t in (torch.ones_like(x[0]), eye, eye)))
        torch.autograd.backward([y.to_local() for y in ys], [torch.full_like(y.to_local(), 4e4) for y in ys])
        return leaf.grad

    x = rand(4, 32, scale=100)
    with fusing("rms_norm", backward=True):
        torch.testing.assert_close(gradient(torch.compile(fn, backend=rest_in_aot_eager)), gradient(fn))


# Training

BUCKET_BYTES = 2**14  # about one block's weights


def own_batches():
    torch.manual_seed(1 + dist.get_rank())
    return tensors(*[(2, 6, WIDTH)] * 2)


def compiled(model, **options):
    return torch.compile(model, backend="vendorfuse", **options)


def layer_by_layer(model):
    for block in model:
        block.compile(backend="vendorfuse")
    return model


def with_ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=BUCKET_BYTES / 2**20)


def with_fsdp(model):
    for module in (*model, model):
        fully_shard(module, mesh=mesh())
    return model


def with_tensor_parallelism(model, local):
    """Between the styles stand plain tensors, or DTensors. Each rank gives its own part of the sequence."""
    for block in model:
        styles = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=S1, use_local_output=local),
            "down": RowwiseParallel(output_layouts=S1, use_local_output=local),
        }
        parallelize_module(block, mesh(), styles)
    if not local:
        model.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], mesh(), [S1]))
    return model


def check_parallel(wrap, prepare=compiled):
    with fusing_norms() as report, mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", BUCKET_BYTES):
        check_training(network(), prepare, own_batches(), wrap)
    return report


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@on_two_ranks
def test_ddp_with_its_graph_splitting(dynamic):
    """When it is dynamic, the pieces have symbolic floats."""
    report = check_parallel(with_ddp, functools.partial(compiled, dynamic=dynamic))
    assert any("DDPOptimizer" in cause.reason for cause in report.graph_breaks)


@on_two_ranks
def test_fsdp2():
    check_parallel(with_fsdp, layer_by_layer)


@pytest.mark.parametrize("local", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@on_two_ranks
def test_tensor_and_sequence_parallelism(local):
    report = check_parallel(functools.partial(with_tensor_parallelism, local=local))
    assert any("add" in site.patterns for site in report.sites) or local


@needs_gpu
@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp, functools.partial(with_tensor_parallelism, local=False)])
def test_one_nccl_rank(wrap, tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        check_parallel(wrap, compiled if wrap is with_ddp else layer_by_layer)
    finally:
        mesh.cache_clear()
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["tp", *(pytest.param(k, marks=pytest.mark.exhaustive) for k in ("ddp", "fsdp"))])
def test_the_torchrun_example_with_a_shared_cache_and_dump(kind, tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    environment = {name: ENVIRONMENT[name] for name in ENVIRONMENT.keys() - {"TRITON_INTERPRET", "VENDORFUSE_TARGET"}}
    environment |= {"VENDORFUSE_STRICT": "1", "VENDORFUSE_DUMP": str(tmp_path), "VENDORFUSE_TARGET": "generic"}
    out, _ = run_python(*torchrun, *rendezvous, ROOT / "examples/distributed.py", kind, **environment)
    assert "The losses match eager" in out
    for rank in range(2):
        sites = json.loads((tmp_path / f"rank_{rank}/report.json").read_text())["sites"]
        assert any("rms_norm" in site["patterns"] and site["kernel"] for site in sites)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (4, -1)).transpose(1, 2).split([2, 1, 1], 1)
        return x + attend(q, k, v, mask).transpose(1, 2).flatten(2)


class Attending(torch.nn.Sequential):
    def forward(self, x):
        at = torch.arange(x.shape[1], device=x.device)
        mask = (at <= at[:, None]) & ((x[:, None, None, :, 0] > -1) | (at == 0))
        for layer in self:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
@on_two_ranks
def test_masked_attention_trains(sharded):
    """DDP splits the graph between the layers, so the second is given its mask."""

    def wrap(model):
        return fully_shard(model, mesh=mesh()) if sharded else DistributedDataParallel(model, bucket_cap_mb=2**-8)

    model = Attending(Attention(), Attention()).to(DEVICE)
    with launches() as ran, mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 2**12):
        check_training(model, compiled, own_batches(), wrap)
    assert ran["attention_forward"] == ran["attention_backward_keys"] == 4
