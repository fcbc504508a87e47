"""Without a GPU, the faults of kernels that Inductor launches. A script, as `offline` is; its argument names a part."""

import contextlib
import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils.checkpoint import checkpoint
from triton.runtime.errors import OutOfResources

from tests.ops.test_opcheck import QUICK
from tests.runtime.test_fallback import one_fault
from tests.scripts import offline
from tests.support.compare import BF16, build, check
from tests.support.formulas import add_rms_norm
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.runtime import availability, backward_fallback, fallback, self_check
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.torch_compat.aot_autograd import is_traced_launch
from vendorfuse.torch_compat.patches import kernel_table
from vendorfuse.torch_compat.tensors import tree_map_only

CAUSE = "injected|TritonUnavailableError"  # newer releases give up on a CPU before they build
CPU = torch.device("cpu")
OPCHECKED = set()
EXAMPLES = {example.name: example for example in fused_ops.examples(targets.named("sm90"))}


class Checking(torch.fx.Interpreter):
    """Runs `opcheck` on the fallbacks' ops, which only a fault registers."""

    def call_function(self, op, args, kwargs):
        if str(op).endswith("_fallback.default") and op not in OPCHECKED:
            OPCHECKED.add(op)
            torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args), test_utils=QUICK)
        return super().call_function(op, args, kwargs)


def without_launches(gm, inputs):
    assert backward_fallback.has_launches(gm.graph)
    backward_fallback.replace_launches(gm.graph)
    assert not any(map(is_traced_launch, gm.graph.nodes)), gm.graph
    return make_boxed_func(Checking(gm).run)


def taken_back(
    name, rows, width, dynamic=False, around=lambda fn, *a: fn(*a), transposed=False, compiler=without_launches
):
    """Trace an op's example as for Inductor, take all its launches back, and compare with its reference."""
    sample = EXAMPLES[name].sample(rows, width, BF16)
    op, config, tag = op_of(sample.config).overload, sample.config.to_json(), compile_tag("sm90").to_json()
    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: around(lambda *a: op(*a, config, tag), *args), backend=backend)

    args = self_check.arguments(sample, CPU, backward=True)
    if transposed:
        args = args._replace(x=args.x.detach().mT.contiguous().mT.requires_grad_())
    for arg in args[: 2 * dynamic]:
        torch._dynamo.maybe_mark_dynamic(arg, 0)
    got = self_check.run(compiled, args)
    for key, wanted in self_check.run(self_check.caller(sample, "cpu"), args).items():
        torch.testing.assert_close(got[key].float(), wanted.float(), rtol=0, atol=0.02 * wanted.float().abs().max())


def every_example():
    for name in EXAMPLES:
        if not any(op in name for op in ("linear", "attention", "experts")):  # those launch their own kernels
            taken_back(name, 8, 64)
    assert len(OPCHECKED) >= 7, OPCHECKED


def other_graphs():
    taken_back("add+layer_norm", 600, 64, dynamic=True)  # the shares are summed by a second launch
    taken_back("add+rms_norm", 2, 20000)  # a first pass
    taken_back("vector_norm (p=2, dim=1)", 8, 64, transposed=True)  # the result is a permutation
    taken_back("rms_norm+rope", 8, 64, transposed=True)  # the input is copied
    taken_back("rms_norm", 8, 64, around=lambda fn, *args: checkpoint(fn, *args, use_reentrant=False))


def what_it_launches(gm):
    found = []
    for node in filter(is_traced_launch, gm.graph.nodes):
        kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
        constants = kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
        found.append((kernel.fn, [config.all_kwargs() for config in kernel.configs], constants))
        assert all(f"{name} = {node.kwargs[name]}," in gm.code for name in ("kernel_idx", "constant_args_idx"))
    return found


def a_cached_backward():
    """Compiled autograd reads it in another process, whose table holds other kernels."""
    backwards = []

    def keeping(gm, inputs):
        backwards.append(copy.deepcopy(gm))
        return without_launches(gm, inputs)

    taken_back("add+layer_norm", 600, 64, compiler=keeping)
    wanted = what_it_launches(backwards[-1])
    stored = pickle.dumps(kernel_table._serialized_graph()(backwards[-1]))
    kernel_side_table.reset_table()
    for _ in range(3):
        taken_back("rms_norm", 8, 64)
    assert what_it_launches(pickle.loads(stored).deserialize()) == wanted and len(wanted) > 1


@contextlib.contextmanager
def forward_builds():
    """With no device, the forward can only run by its fallback. The backward is left to the backend."""
    inner = compile_fx.compile_fx_inner

    def compile_graph(gm, inputs, **kwargs):
        if not kwargs.get("is_backward"):
            backward_fallback.replace_launches(gm.graph)
            gm.recompile()
        return inner(gm, inputs, **kwargs)

    with mock.patch.object(compile_fx, "compile_fx_inner", compile_graph):
        yield


def too_much_shared_memory():
    error = OutOfResources(2**20, 2**17, "injected shared memory")
    return mock.patch.object(CachingAutotuner, "_precompile_config", side_effect=error)


@contextlib.contextmanager
def backward_does_not_compile():
    """Torch meets this while it traces, and takes the kernel to write all of its arguments."""
    from vendorfuse.kernels.norm.backward import rms_norm_backward

    error = RuntimeError("injected")
    with (
        mock.patch.object(rms_norm_backward, "parse", side_effect=error),
        mock.patch.object(CachingAutotuner, "_precompile_config", side_effect=error),
    ):
        yield


def through_inductor():
    def run(grad=True, **options):
        torch.compiler.reset()
        fallback._warned.clear()
        args = torch.randn(6, 64), torch.randn(6, 64), torch.randn(64)
        compiled = build(add_rms_norm, options={"vendorfuse.target": "sm90", "vendorfuse.force": True, **options})
        for _ in range(2):
            check(add_rms_norm, *args, grad=grad, compiled=compiled)

    with too_much_shared_memory(), one_fault(CAUSE) as report:
        run()
    assert report.fallbacks

    with too_much_shared_memory(), forward_builds():
        counters.clear()
        with one_fault(CAUSE) as report:
            run()
        assert report.faults and not counters["aot_autograd"]["autograd_cache_saved"]
        with pytest.raises(Exception, match=CAUSE):
            run(**{"vendorfuse.strict": True})

    # Torch may reject those writes while it traces, with an error of its own. On 2.11 a frozen weight gets past.
    for trained in (True, (0, 1)):
        with backward_does_not_compile(), forward_builds(), one_fault(cause=""):
            run(grad=trained)


if __name__ == "__main__":
    offline.pretend_there_is_a_gpu()
    assert availability.triton_problem() is None
    for part in sys.argv[1:]:
        globals()[part]()
    print("done")
