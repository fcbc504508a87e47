"""Run the source of the sm90 GEMM on a CPU, on a model of Hopper's asynchronous parts.

The three roles are coroutines that a seeded scheduler interleaves. A TMA copy or a wgmma touches memory at a
random time between its start and the wait for it, so a missing wait gives wrong numbers, and a wrong phase a
deadlock. Layouts, and the warps inside one role, are not modelled.
"""

import random
import types
from types import SimpleNamespace as Namespace

import torch
import triton.language as tl
from greenlet import getcurrent, greenlet

from vendorfuse.lowering.runtime.plan import Tiled

NAN = float("nan")


class DeadlockError(Exception):
    pass


class Registers(torch.Tensor):
    type = Namespace(layout=None)


class Shared:
    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def index(self, i):
        assert 0 <= i < self.shape[0]
        return Shared(self.data[i])

    def slice(self, start, length):
        return Shared(self.data[start : start + length])

    def permute(self, order):
        return Shared(self.data.permute(order))

    def load(self, layout):
        return self.data.clone()

    def store(self, values):
        self.data.copy_(values)


class Barrier:
    def __init__(self):
        self.phase, self.arrived, self.bytes = 0, set(), 0

    def init(self, count):
        self.count = count

    def note(self, arrivals=0, bytes=0):
        if arrivals:
            assert getcurrent() not in self.arrived and len(self.arrived) < self.count, "an arrival too many"
            self.arrived.add(getcurrent())
        self.bytes += bytes
        if len(self.arrived) == self.count and not self.bytes:
            self.phase, self.arrived = self.phase + 1, set()


class Pointer:
    def __init__(self, tensor, offsets=0):
        self.tensor, self.offsets = tensor, offsets

    def __add__(self, offsets):
        return Pointer(self.tensor, self.offsets + offsets)


def descriptor(tiled):
    matrix = tiled.tensor.t() if tiled.transposed else tiled.tensor
    assert matrix.stride(1) == 1 and matrix.stride(0) % 8 == 0
    return Namespace(matrix=matrix, block=tiled.block, dtype=matrix.dtype, layout=None)


class Program:
    """One program of the grid. Its methods stand in for Gluon's functions."""

    def __init__(self, index, count, seed):
        self.index, self.count, self.random = index, count, random.Random(seed)
        self.roles, self.in_flight = {}, {}  # each role's condition to go on; queues of unfinished work

    def warp_specialize(self, roles, *_):
        self.roles = {greenlet(lambda fn=fn, args=args: fn(*args)): lambda: True for fn, args in roles}
        haste = {}  # some seeds starve a role or a queue, which is when races show
        while self.roles:
            choices = [role for role, may_go_on in self.roles.items() if may_go_on()]
            choices += [name for name, queue in self.in_flight.items() if queue]
            if not choices:
                raise DeadlockError
            weights = [haste.setdefault(choice, self.random.choice([1, 30, 1000])) for choice in choices]
            (choice,) = self.random.choices(choices, weights)
            if choice in self.roles:
                choice.switch()
                if choice.dead:
                    del self.roles[choice]
            else:
                queue = self.in_flight[choice]
                queue.pop(self.random.randrange(len(queue)) if choice[0] == "load" else 0)()
        assert not any(self.in_flight.values()), "the program ends with a copy in flight"

    def until(self, condition=lambda: True):
        self.roles[getcurrent()] = condition
        getcurrent().parent.switch()

    def queue(self, kind):
        return self.in_flight.setdefault((kind, getcurrent()), [])

    def allocate_shared_memory(self, dtype, shape, layout):
        if dtype == torch.int64:
            return Namespace(index=[Barrier() for _ in range(shape[0])].__getitem__)
        return Shared(torch.full(shape, NAN, dtype=dtype))

    def wait(self, barrier, parity):
        self.until(lambda: barrier.phase % 2 != parity)

    def arrive(self, barrier, pred=True):
        barrier.note(arrivals=int(pred))
        self.until()

    def tma_load(self, source, origin, barrier, buffer):
        assert source.block == buffer.shape
        buffer.data.fill_(NAN)

        def land():
            part = source.matrix[origin[0] :, origin[1] :][: source.block[0], : source.block[1]]
            buffer.data.zero_()[: part.shape[0], : part.shape[1]] = part
            barrier.note(bytes=-buffer.data.nbytes)

        self.queue("load").append(land)

    def tma_store(self, target, origin, buffer):
        assert target.block == buffer.shape
        part = target.matrix[origin[0] :, origin[1] :][: target.block[0], : target.block[1]]
        self.queue("store").append(lambda: part.copy_(buffer.data[: part.shape[0], : part.shape[1]]))

    def store_wait(self, pending):
        queue = self.queue("store")
        self.until(lambda: len(queue) <= pending)

    def warpgroup_mma(self, a, b, acc, is_async):
        self.queue("mma").append(lambda: acc.addmm_(a.data.float(), b.data.float()))
        return acc

    def warpgroup_mma_wait(self, pending, accs):
        queue = self.queue("mma")
        self.until(lambda: len(queue) <= pending)
        return accs[0]

    def names(self):
        def nothing(*args, **kwargs):
            return None

        language = Namespace(
            **dict.fromkeys(("NVMMADistributedLayout", "SliceLayout", "static_assert"), nothing),
            **{name: getattr(torch, name) for name in ("float32", "int64", "exp2", "rsqrt", "abs", "where")},
            program_id=lambda _: self.index, num_programs=lambda _: self.count, static_range=range, minimum=min,
            cdiv=lambda a, b: -(-a // b), arange=lambda start, end, _: torch.arange(start, end),
            zeros=lambda shape, dtype, _: torch.zeros(shape, dtype=dtype).as_subclass(Registers),
            zeros_like=torch.zeros_like, split=lambda x: x.unbind(-1), convert_layout=lambda x, *_, **__: x,
            load=lambda at, mask, other: torch.where(mask, at.tensor[at.offsets * mask], other),
            allocate_shared_memory=self.allocate_shared_memory, warp_specialize=self.warp_specialize,
        )  # fmt: skip
        barriers = Namespace(
            MBarrierLayout=nothing, init=Barrier.init, invalidate=nothing, wait=self.wait, arrive=self.arrive,
            expect=lambda barrier, bytes: barrier.note(1, bytes),
        )  # fmt: skip
        own = ("tma_load", "tma_store", "warpgroup_mma", "warpgroup_mma_wait")
        return {name: getattr(self, name) for name in own} | {
            "gl": language, "tl": language, "mbarrier": barriers, "tma": Namespace(store_wait=self.store_wait),
            "barrier": nothing, "fence_async_shared": nothing,
        }  # fmt: skip


def as_python(kernel, names):
    """The kernel's own code, and that of the functions that it calls, with these names in place of Triton's."""

    def plain(value):
        if isinstance(value, tl.constexpr):
            return value.value
        return as_python(value, names) if hasattr(value, "fn") else value

    fn = kernel.fn
    scope = {name: plain(fn.__globals__[name]) for name in fn.__code__.co_names if name in fn.__globals__}
    return types.FunctionType(fn.__code__, scope | names)


def run(launch, seed, model=Program):
    def argument(value):
        return descriptor(value) if isinstance(value, Tiled) else Pointer(value) if torch.is_tensor(value) else value

    (programs,) = launch.grid
    for index in range(programs):
        names = model(index, programs, seed * programs + index).names()
        as_python(launch.kernel, names)(*map(argument, launch.args), **launch.constants)
