"""Torch's private names and the differences between its releases.

Dynamo and Inductor are imported inside the functions: importing them changes global state.
"""

import collections
import contextlib
import copy
import functools
import hashlib
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Size = int | torch.SymInt
Function = TypeVar("Function", bound=Callable[..., Any])
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
current_device_index = torch._C._accelerator_getDeviceIndex
copy_all = torch._foreach_copy_  # in one launch

# Symbolic numbers


def known(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds at every size. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def may_hold(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds, with a guard on the answer. True if that depends on data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    return guard_or_true(condition)


def hint(number: Any) -> Any:
    """A symbolic number's value in the example. Adds no guard.

    A size that depends on data is taken to be 4096, and such a float to be NaN.
    """
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    if number.node.hint is not None or isinstance(number, torch.SymFloat):
        return math.nan if number.node.hint is None else number.node.hint
    shape_env, size = number.node.shape_env, expression(number)
    examples = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return int(size.subs({symbol: examples.get(symbol, 4096) for symbol in size.free_symbols}))


def depends_on_data(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def guard(number: torch.SymInt | torch.SymFloat) -> None:
    """Make Dynamo recompile when the number changes."""
    (float if isinstance(number, torch.SymFloat) else int)(number)


def expression(number: torch.SymInt | torch.SymFloat) -> Any:
    return number.node.expr


def is_static(size: Size) -> bool:
    return isinstance(size, int) or bool(expression(size).is_number)


# Tensors and ops


def is_plain(tensor: torch.Tensor) -> bool:
    """Neither a subclass, nor sparse or nested, nor wrapped by a transform."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold a subclass's data, however deeply they are wrapped. For any other tensor, itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, torch.Tensor) for inner in inner_tensors(part)]


def dtensors() -> Any:
    """`torch.distributed.tensor`, if the program has imported it. That takes a second, and some builds lack it."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(dtensors(), "DTensor", ()))


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor, outside autograd. For any other tensor, itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def inside_transform() -> bool:
    """Under torch.func or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def viewable(value: Any) -> Any:
    """AOTAutograd fails on a view, in inference mode, of a tensor from before the graph entered that mode.

    So such a tensor is copied, and Inductor drops the copy.
    """
    is_older = isinstance(value, FunctionalTensor) and "_inference_mode_base" not in vars(value)
    return value.clone() if is_older and torch.is_inference_mode_enabled() else value


def without_dynamo(fn: Function) -> Function:
    """Dynamo leaves alone any function with fn's code, and all that it calls. Unlike `disable`, this costs no time."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return fn


def constant_when_compiled(fn: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Takes sizes, strides and a dtype. For CUDA it is Inductor's faster one, which uses the current device."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def schema(op: OpOverload) -> Any:
    return op._schema


def is_functional_op(target: Any) -> bool:
    """Whether this is a registered op whose schema says that it mutates nothing, or only counts a use."""
    if target is torch._C._log_api_usage_once:  # wherever a forward builds a module, as `ACT2FN[name]` does
        return True
    if isinstance(target, OpOverloadPacket):
        return all(is_functional_op(getattr(target, name)) for name in target.overloads())
    return isinstance(target, OpOverload) and not schema(target).is_mutable


@functools.cache
def cast_saturates(dtype: torch.dtype) -> bool:
    """Whether a value too large for this fp8 type becomes its largest. On older releases it becomes NaN."""
    with unset_fake_temporarily():
        return bool(torch.tensor(1e9, device="cpu").to(dtype).float().isfinite())


def decomposition(op: OpOverload) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


@contextlib.contextmanager
def fake_mode_of(values: Any) -> Iterator[None]:
    """Run ops on these fake tensors as Dynamo does, but outside autograd."""
    from torch._dispatch.python import enable_python_dispatcher

    modes = [v.fake_mode for v in tree_leaves(values) if isinstance(v, FakeTensor)]
    with modes[0], enable_python_dispatcher(), torch.no_grad():
        yield


@contextlib.contextmanager
def rehearsing(values: Any) -> Iterator[None]:
    """Run ops on these fake or meta tensors, with autograd but not the user's hooks, and add no guard."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    with _disable_saved_tensors_hooks_during_tracing(), contextlib.ExitStack() as stack:
        if mode := next((v.fake_mode for v in tree_leaves(values) if isinstance(v, FakeTensor)), None):
            stack.enter_context(mode)
            stack.enter_context(enable_python_dispatcher())
            if mode.shape_env:
                stack.enter_context(mode.shape_env.suppress_guards())
        yield


def without_data() -> contextlib.AbstractContextManager[Any]:
    """Tensors made inside the block have a device and a shape, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def needs_data(error: BaseException) -> bool:
    """Whether code failed because it asked a fake tensor for its values."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

    return isinstance(error, (DataDependentOutputException, DynamicOutputShapeException))


# Dynamo's graphs

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast


def transforms_floats(nodes: Iterable[Node]) -> bool:
    """Whether the nodes use torch.func or forward-mode AD, or call autograd.

    A vmap that touches no floats does not count: transformers builds attention masks so.
    """
    vmaps = 0
    for node in nodes:
        name = getattr(node.target, "__name__", "")
        if name in ("_vmap_increment_nesting", "_vmap_decrement_nesting"):
            vmaps += 1 if "increment" in name else -1
        elif node.target is torch.autograd.grad or name.endswith(("_increment_nesting", "_enter_dual_level")):
            return True
        elif vmaps:
            touched = tree_leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
            if any(torch.is_tensor(value) and value.is_floating_point() for value in touched):
                return True
    return False


def unseen_subclass(node: Node) -> type | None:
    """The class of an input that Dynamo traces as a plain tensor, having inlined its `__torch_function__`.

    The compiled graph is handed the subclass, on which a custom op then fails.
    """
    if not isinstance(node.meta.get("example_value"), FakeTensor) or "grapharg" not in node.meta:
        return None
    given = node.meta["grapharg"].example
    is_seen = not isinstance(given, torch.Tensor) or isinstance(given, (torch.nn.Parameter, FakeTensor))
    return None if is_seen or type(given) is torch.Tensor else type(given)


def converts_dtensor(node: Node) -> bool:
    """Whether the node makes, unwraps or redistributes one. Older releases hide these calls in closures."""
    name = re.sub("^prim[ _]", "", str(getattr(node.target, "__name__", node.target)))
    if name not in ("from_local", "to_local", "redistribute") or not node.op.startswith("call"):
        return False
    return any(is_dtensor(end.meta.get("example_value")) for end in (node, *node.all_input_nodes))


def checkpointed_region(node: Node) -> GraphModule | None:
    if getattr(node.target, "__name__", "") in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
        body = node.args[0]
        assert isinstance(body, Node) and node.graph.owning_module is not None
        return getattr(node.graph.owning_module, str(body.target))
    return None


def saves_only_matmuls(graph: torch.fx.Graph) -> bool:
    """Whether a checkpoint's policy or a memory budget says what to compute again. Both know matmuls by name."""
    from torch._functorch import config

    return "_checkpoint_context_fn" in getattr(graph.owning_module, "meta", ()) or config.activation_memory_budget < 1


def snapshot(gm: GraphModule) -> Callable[[], None]:
    """Return a function that undoes any edit to the graphs of gm and of its subgraphs."""
    saved = [(module, copy.deepcopy(module.graph)) for module in gm.modules() if isinstance(module, GraphModule)]
    for module, graph in saved:
        for old, new in zip(module.graph.nodes, graph.nodes):
            if hasattr(old, "_dynamo_source"):
                new._dynamo_source = old._dynamo_source

    def restore() -> None:
        for module, graph in saved:
            module.graph = graph

    return restore


def is_dynamo_signal(error: BaseException) -> bool:
    """Dynamo steers itself with these exceptions: they are not failures."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, (RestartAnalysis, SkipFrame))


def forget_specialised_floats() -> None:
    """Dynamo would otherwise make a float that one compile guarded on a constant in all later ones.

    Not between the pieces into which DDP splits a graph: each would restart the compile for the others' floats.
    """
    from torch._dynamo.symbolic_convert import TensorifyState

    if not torch.nn.parallel.DistributedDataParallel._get_active_ddp_module():
        TensorifyState.clear()


def is_recompiling_often() -> bool:
    """Whether the code being compiled has used half of its recompiles."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    count = compile_id.frame_compile_id if compile_id else None
    return (count or 0) >= torch._dynamo.config.recompile_limit // 2


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module or function that `torch.compile` was given, if it was."""
    return getattr(model, "_orig_mod", getattr(model, "_torchdynamo_orig_callable", model))


@contextlib.contextmanager
def throwaway_compiles() -> Iterator[None]:
    """Compiles inside the block leave nothing to the user's: no cache entries, and no sizes seen."""
    from torch._dynamo import config, convert_frame, eval_frame, pgo

    def entries() -> dict[int, tuple[Any, int]]:
        codes = filter(None, (seen() for seen in convert_frame.input_codes.seen))
        return {id(code): (code, len(eval_frame._debug_get_cache_entry_list(code))) for code in codes}

    before = entries()
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for key, (code, count) in entries().items():
            if count > before.get(key, (code, 0))[1]:
                eval_frame.reset_code(code)


# AOTAutograd's graphs


def graph_behind(tensor: torch.Tensor) -> torch.fx.Graph | None:
    """The graph into which AOTAutograd is tracing the ops on this tensor, if it is."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode() if isinstance(tensor, FunctionalTensor) else None
    return mode.tracer.graph if mode else None


def node_of(tensor: Any) -> Any:
    """In that graph. A constant has none, and is returned."""
    from torch.fx.experimental import proxy_tensor

    mode: Any = proxy_tensor.get_proxy_mode()
    inner = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
    slot = proxy_tensor.get_proxy_slot(inner, mode.tracer, None)
    return tensor if slot is None else slot.proxy.node


def is_hosted_launch(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "triton_kernel_wrapper_functional"


# Dynamo's logs


def break_after(gm: GraphModule) -> list[tuple[str, str]]:
    """(Dynamo's message, file:line) of the graph break that ended this graph, if one did."""
    cause: Any = getattr(gm, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return []
    return [(cause.reason, f"{frame.filename}:{frame.lineno}") for frame in cause.user_stack[-1:]]


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """The same for every break inside the block. Only the log has those that leave no graph, as in a loop."""
    from torch._dynamo.symbolic_convert import graph_break_log as log

    found: list[tuple[str, str]] = []
    level = log.level
    shown_from = log.getEffectiveLevel()

    def note(record: logging.LogRecord) -> bool:
        if parts := re.search(r"in user code at (.*)\n(?:Graph Break )?Reason: ((?s:.*))", record.getMessage()):
            found.append((parts[2], parts[1]))
        return record.levelno >= shown_from

    log.addFilter(note)
    log.setLevel(logging.DEBUG)
    try:
        yield found
    finally:
        log.setLevel(level)
        log.removeFilter(note)


def is_tracing_to_file() -> bool:
    """Whether TORCH_TRACE is being written."""
    from torch._logging._internal import LazyTraceHandler, trace_log

    return any(isinstance(handler, LazyTraceHandler) for handler in trace_log.handlers)


def trace_artifact(name: str, encoding: str, payload: Callable[[], str]) -> None:
    """A file of its own in tlparse's page for the current compile."""
    torch._logging.trace_structured("artifact", lambda: {"name": name, "encoding": encoding}, payload_fn=payload)


# Inductor


def inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The callable that `torch.compile` uses for this mode and these options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


_SHORTCUTS: list[OpOverload] = []


def offer_shortcut(op: OpOverload, at: Callable[[str], Callable[..., Any]]) -> None:
    """After `take_shortcuts`, Inductor's code calls `at(site)` for the op. The dispatcher costs half a launch.

    Calls with one `site` differ only in their tensors' addresses. It is "" if their sizes may differ too.
    """
    vars(op)["at"] = at
    _SHORTCUTS.append(op)


def take_shortcuts() -> None:
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        results = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        call: Any = next(call for call in reversed(V.graph.operations) if getattr(call, "op_overload", None) is op)
        tensors = [(t.get_device(), t.get_dtype(), *t.get_size(), *t.get_stride()) for t in call.inputs]
        others = [isinstance(arg, ir.IRNode) or arg for arg in (*args, *kwargs.values())]
        is_symbolic = any(getattr(leaf, "free_symbols", None) for leaf in tree_leaves([tensors, others]))
        site = "" if is_symbolic else hashlib.sha256(repr([tensors, others]).encode()).hexdigest()[:16]
        if not V.graph.cpp_wrapper:
            call.python_kernel_name = f'torch.ops.{op}.at("{site}")'
        return results

    while _SHORTCUTS:
        op = _SHORTCUTS.pop()
        lowering.needs_realized_inputs.add(op)
        lowering.lowerings[op] = functools.partial(lower, op)


def inductor_through(wrapper: Any, each_graph: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper`, but AOTAutograd's graphs go to `each_graph(build, gm, is_backward)`, where `build()` compiles gm."""
    from torch._inductor import compile_fx

    def inner(gm: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        return each_graph(lambda: compile_fx.compile_fx_inner(gm, inputs, **kwargs), gm, kwargs.get("is_backward"))

    return functools.partial(compile_fx.compile_fx, inner_compile=inner, config_patches=wrapper.config)


@contextlib.contextmanager
def reading_each_kernel_once() -> Iterator[None]:
    """To learn what a launch writes, torch builds the kernel's IR: three or four times a launch, at 0.1 s each.

    Inside the block it does so once for each form of a kernel of ours. Torch's compile lock must be held.
    """
    from torch._higher_order_ops import triton_kernel_wrap

    generate, built = triton_kernel_wrap.generate_ttir, {}

    def once(kernel: Any, kwargs: dict[str, Any], *rest: Any, **named: Any) -> Any:
        if not kernel.fn.__module__.startswith("vendorfuse."):
            return generate(kernel, kwargs, *rest, **named)
        # A launch with options arrives in an autotuner of its own, which has one config.
        given = kwargs | next((config.kwargs for config in getattr(kernel, "configs", ())), {})
        form = sorted((name, getattr(value, "dtype", value)) for name, value in given.items())
        key = repr((kernel.fn.__module__, kernel.fn.__name__, form, rest, named))
        if key not in built:
            built[key] = generate(kernel, kwargs, *rest, **named)
        return built[key]

    triton_kernel_wrap.generate_ttir = once
    try:
        yield
    finally:
        triton_kernel_wrap.generate_ttir = generate


def uncached() -> contextlib.AbstractContextManager[None]:
    """Neither Inductor nor AOTAutograd stores a graph that is compiled inside the block."""
    from torch._inductor import config

    return config.patch(fx_graph_cache=False, fx_graph_remote_cache=False)


def mode_options(mode: str) -> dict[str, Any]:
    """What a mode means, for use beside other options, which `torch.compile` does not allow."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


def cold_caches(folder: str) -> contextlib.AbstractContextManager[None]:
    """Inductor and Triton start with nothing inside the block. What they build stays in the folder."""
    from torch._inductor.utils import fresh_cache

    return fresh_cache(dir=folder, delete=False)


@contextlib.contextmanager
def spare_caches(folder: str) -> Iterator[None]:
    """`cold_caches`, with a backward built at once rather than at its first use, when the block has ended."""
    from torch._functorch import config as autograd
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Precompiled headers lie in the default folder, whichever is chosen.
    is_default = os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir())
    headers = config.patch(cpp_cache_precompile_headers=config.cpp_cache_precompile_headers and not is_default)
    with headers, cold_caches(folder), autograd.patch(force_non_lazy_backward_lowering=True):
        yield


def room_for_backends(count: int) -> contextlib.AbstractContextManager[None]:
    """Dynamo counts the compiles of a function by all backends against one limit."""
    config = torch._dynamo.config
    return config.patch(recompile_limit=count * config.recompile_limit)


def aot_eager(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """AOTAutograd's graphs, run op by op. Our Triton ops stay whole: taken apart, they copy each result."""
    from torch._dynamo.backends.debugging import aot_eager
    from torch._functorch import config

    with config.patch(decompose_custom_triton_ops=False):
        return aot_eager(gm, list(inputs))


def inductor_knows(device: torch.device) -> bool:
    """Whether a backend is registered for the device. Ascend's is once `torch_npu._inductor` is imported."""
    from torch._inductor.codegen.common import get_scheduling_for_device, init_backend_registration

    init_backend_registration()
    return get_scheduling_for_device(device.type) is not None


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def autotunes_gemms(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return any(options.get(name, getattr(config, name)) for name in ("max_autotune", "max_autotune_gemm"))


def allows_tf32() -> bool:
    """For fp32 products on a GPU. Asking by the older name raises once the newer one has been set."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def emulates_precision_casts(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(options.get("emulate_precision_casts", config.emulate_precision_casts))
