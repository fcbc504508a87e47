"""Triton's private names and the differences between its releases."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.runtime.jit import JITFunction


@triton.jit
def _probe():
    pass


VERSION = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
INTERPRETED = tl.constexpr(not isinstance(_probe, JITFunction))

# Triton's own library is interpreted or compiled according to the variable when it was imported.
IMPORTED_IN_ANOTHER_MODE = isinstance(tl.cdiv, JITFunction) != isinstance(_probe, JITFunction)


# Programmatic dependent launch, on sm90 and later. Triton has these only among NVIDIA's extras, which forks lack.


@triton.jit
def wait_for_earlier():
    """Until the kernels before this one have ended, and what they wrote can be read."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_start():
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_to_l2(pointers):
    addresses = pointers.to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def bytes_into(stored, FLIP: tl.constexpr, SHIFT: tl.constexpr, MASK: tl.constexpr, BITS: tl.constexpr):
    """The float32 whose bits are BITS, with `(stored ^ FLIP) >> SHIFT & MASK` as its lowest byte. For NVIDIA.

    It takes four bytes at a time. Triton's own code would spend two or three instructions on each.
    """
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 t; xor.b32 t, $4, {FLIP * 0x01010101}; shr.u32 t, t, {SHIFT}; "
        f"and.b32 t, t, {MASK * 0x01010101}; prmt.b32 $0, t, {BITS}, 0x7650; prmt.b32 $1, t, {BITS}, 0x7651; "
        f"prmt.b32 $2, t, {BITS}, 0x7652; prmt.b32 $3, t, {BITS}, 0x7653; }}",
        "=r,=r,=r,=r,r", [stored], tl.float32, is_pure=True, pack=4,
    )  # fmt: skip


def _as_index(scalar):
    """For the interpreter's loops. Up to 3.6 its own way is `int` of an array, which NumPy 2.4 refuses."""
    return int(scalar.handle.data.item())


@contextlib.contextmanager
def interpreted_launch():
    """For one launch. NaN and overflow are results there, not warnings.

    Most of the interpreter's time would go into patching the language anew at each call of a helper,
    where once for each module does the same, and into overflow checks that it reads only when debugging.
    """
    import numpy
    from triton.runtime import interpreter

    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, {}
    options = builder.options

    def once(fn):
        if fn.__module__ not in patched:
            patched[fn.__module__] = patch(fn)
            tl.tensor.__index__ = _as_index
        return patched[fn.__module__]

    interpreter._patch_lang = once
    if getattr(options, "sanitize_overflow", False) and not options.debug:
        builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        with numpy.errstate(all="ignore"):
            yield
    finally:
        interpreter._patch_lang, builder.options = patch, options


def build_and_load(kernel, arguments, constants, options):
    """All of a first launch but the launch, in any thread. A dtype stands for an aligned tensor."""
    if VERSION >= (3, 6):  # before, two threads may not hash one kernel
        _ = kernel.warmup(*arguments, grid=(1,), **constants, **options).run


def first_launch(kernel, programs, arguments, constants, options):
    """Launch, and return a function that launches again. That takes a tensor for each tensor or descriptor among the
    arguments, like it in all but the address, and keeps none.
    """

    def launch(arguments):
        with interpreted_launch() if INTERPRETED else contextlib.nullcontext():
            return kernel[(programs,)](*arguments, **constants, **options)

    compiled = launch(arguments)
    if not INTERPRETED and VERSION >= (3, 5):  # an older binary takes other arguments than its source
        rest = [constants[name] for name in kernel.arg_names[len(arguments) :]]
        return _by_address(compiled, programs, [*arguments, *rest])
    fixed = [... if hasattr(argument, "data_ptr") else argument for argument in arguments]

    def again(*tensors):
        given = iter(tensors)
        launch([next(given) if argument is ... else argument for argument in fixed])

    return again


def _by_address(compiled, programs, arguments):
    """Straight to the launcher, as Inductor goes. Triton's own way there takes several times as long."""
    run, encoded = compiled.run, None
    if VERSION == (3, 6) and (layouts := getattr(compiled.metadata, "tensordesc_meta", None)):
        # Below the layer that would encode each descriptor at each launch.
        run, encoded = copy.copy(run), iter(layouts)
        run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]

    fixed, slots = [], []
    for argument in arguments:
        if hasattr(argument, "data_ptr"):
            slots.append((len(fixed), int))
            fixed.append(None)
        elif hasattr(argument, "block_shape"):
            slots.append((len(fixed), _descriptor_at(argument, next(encoded) if encoded else None)))
            fixed += [None, *argument.shape, *argument.strides] if encoded else [None]
        else:
            fixed.append(argument)
    driver = triton.runtime.driver.active
    device, stream = driver.get_current_device(), driver.get_current_stream

    def again(*tensors):
        filled = fixed.copy()
        for (place, convert), tensor in zip(slots, tensors):
            filled[place] = convert(tensor.data_ptr())
        run(programs, 1, 1, stream(device), compiled.function, compiled.packed_metadata, None, None, None, *filled)

    return again


def descriptor(tensor, block):
    """For TMA, which asks for an aligned stride even of a dim of size 1."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    strides = [stride if size > 1 else 16 for size, stride in zip(tensor.shape[:-1], tensor.stride())]
    return TensorDescriptor(tensor, list(tensor.shape), [*strides, 1], list(block))


def _descriptor_at(like, layout):
    """A function from an address to a TMA descriptor: with a layout, the one that the driver takes."""
    like = copy.copy(like)
    like.base = None

    @functools.lru_cache(256)  # a model's layers come round at the same addresses
    def at(address):
        descriptor = copy.copy(like)
        descriptor.base = SimpleNamespace(data_ptr=lambda: address)
        if layout is None:
            return descriptor
        from triton.backends.nvidia.driver import make_tensordesc_arg

        return make_tensordesc_arg(descriptor, layout)[0]

    return at


@functools.cache
def launch_options():
    """The names of those that this machine's backend knows."""
    from triton.compiler.compiler import make_backend

    return frozenset(vars(make_backend(active_gpu()).parse_options({})))


def accepted_options(options):
    """Triton raises on a launch option that its backend lacks, as another vendor's or an older one does."""
    return {name: value for name, value in options.items() if name == "num_warps" or name in launch_options()}


def active_gpu():
    return triton.runtime.driver.active.get_current_target()


def device_properties(index):
    driver = triton.runtime.driver.active
    return driver.utils.get_device_properties(driver.get_current_device() if index is None else index)


# Compiling without a device. The vendors' forks lack these names, so they are imported late.


def type_of(argument):
    from triton.runtime.jit import mangle_type

    return mangle_type(argument)


def pointer_type(dtype):
    from triton.runtime.jit import MockTensor

    return type_of(MockTensor(dtype))


def compile_for(gpu, kernel, types, constants, hints, options):
    from triton.backends.compiler import GPUTarget

    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source
    return triton.compile(Source(kernel, types, constants, hints), target=GPUTarget(*gpu), options=options)


def resource_usage(cubin):
    """cuobjdump's account of a binary's registers and stack."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
