"""A random program, written line by line as Python source, so that a failure prints as a test.

Each line runs as it is written, which tells the next its shapes. `program_blocks.py` has the patterns.
"""

import copy
import functools
import re
from collections import Counter

import torch
import torch.nn.functional as F

from tests.support.compare import BF16, DEVICE, F16, F32, FP8, INF, NAN, _is_real, _whole_buffer

_GLOBALS = {"torch": torch, "F": F}

LAYOUTS = [
    *[lambda make, shape: make(shape)] * 6,
    lambda make, shape: make((*shape[:-1], shape[-1] + 3))[..., 1:-2],
    lambda make, shape: make((*shape[:-1], 2 * shape[-1]))[..., ::2],
    lambda make, shape: make(shape[::-1]).permute(*reversed(range(len(shape)))),
    lambda make, shape: make((*shape[1:-1], shape[0], shape[-1])).movedim(-2, 0) if shape[1:] else make(shape),
    lambda make, shape: make((1, *shape[1:])).expand(shape) if shape[1:] else make(shape),
]

EXTREMES = [  # each changes one row
    lambda row: row.zero_(),
    lambda row: row.fill_(3),
    lambda row: row.mul_(1e-4 if row.dtype == F16 else 1e-12),
    lambda row: row.mul_(40 if row.dtype == F16 else 1e9),
    lambda row: row.add_(100),
    lambda row: row[:1].fill_(200),
    lambda row: row[:1].fill_(NAN),
    lambda row: row[-1:].fill_(INF),
    lambda row: row[:1].fill_(-INF),
]

GRAD_MODES = ["grad", "grad", "grad", "no_grad", "no_grad", "detach before", "detach after"]


class Name(str):
    """A variable of the program, with its value."""

    value: torch.Tensor
    shape = property(lambda self: tuple(self.value.shape))
    dtype = property(lambda self: self.value.dtype)


class Program:
    def __init__(self, random, autocast=False, draw=0):
        """Another `draw` gives the same program other values."""
        self.random, self.draw = random, draw
        self.inputs, self.outputs, self.lines = {}, [], []
        self.trained = []  # the positions of the inputs that may get gradients
        self.least, self.most = Counter(), Counter()  # how often each pattern must and may be found
        self.not_in_prologue = Counter()  # of `least`, what is lost if a linear takes the norm
        self.reads = self.writes = 0  # the disturbances so far
        self.disturbed, self.insides = set(), []  # names; and claims, each with the names that must be left alone
        self.is_last_block = self.changes_grad_mode = False
        self.afterwards, self.returned = [], None  # the caller's lines, outside the graph, and what it then returns
        self.updates_an_output = self.has_slipped = False
        self.view = None  # the spelling of a view, if operands are to be read through views in mixed grad modes
        self._copies = set()  # the lines that cast
        self._early = set()  # the lines that come before all others
        self._scope = dict(_GLOBALS)
        self._generator = torch.Generator().manual_seed(random.randrange(2**16) + draw * 2**16)
        self.dtype = self.pick(BF16, F32, F16)
        self.training, self.dynamic = self.one_in(2), self.one_in(40)
        self._is_extreme, self._is_disturbed = self.one_in(4), self.one_in(2)
        self.autocast = autocast and (self.pick(BF16, F16) if self.dtype == F32 else self.dtype)

    def pick(self, *options):
        return self.random.choice(options)

    def one_in(self, count):
        return self.random.randrange(count) == count - 1

    def input(self, *shape, dtype=None, trained=True, positive=False, plain=False, depth=None, size=1):
        """With a `depth` it is a linear's weight, which keeps the size of what it multiplies."""

        def make(shape):
            values = torch.randn(shape, generator=self._generator) / (depth or 1) ** 0.5
            return (size * (values.abs() + 0.25 if positive else values)).to(DEVICE, dtype)

        dtype = dtype or self.pick(*[self.dtype] * 7, F32)
        layouts = LAYOUTS[:-1] if depth else LAYOUTS  # an expanded weight has rank one
        tensor = make(shape) if plain else self.pick(*layouts)(make, shape)
        if dtype != F32 and not all(tensor.stride()):
            tensor = tensor.contiguous()  # torch traces a sum with it to other strides than eager's, for Inductor too
        if self._is_extreme and not (plain or depth) and size == 1 and len(shape) > 1 and self.one_in(2):
            self.pick(*EXTREMES)(tensor[(0,) * (len(shape) - 1)])
        self.trained += [len(self.inputs)] * (trained and not self.one_in(8))
        return self.given(tensor)

    def codes(self, *shape, dtype):
        """A quantized weight."""
        if dtype.is_floating_point:
            return self.given(torch.randn(shape, generator=self._generator).to(DEVICE, dtype))
        size = *shape[:-1], shape[-1] * dtype.itemsize
        return self.given(torch.randint(256, size, generator=self._generator).to(DEVICE, torch.uint8).view(dtype))

    def given(self, tensor):
        name = f"a{len(self.inputs)}"
        self.inputs[name] = tensor = tensor.to(DEVICE)
        memory = torch.zeros(tensor.untyped_storage().nbytes(), dtype=tensor.dtype, device=DEVICE)
        self._scope[name] = memory.as_strided(tensor.shape, tensor.stride())
        return self._name(name)

    def let(self, *spellings):
        """Write one of the expressions. Now and then it has no gradient, or a value is read or overwritten after it."""
        expression = self.pick(*spellings)
        if self.view and "_(" not in expression:  # a view that was made without a gradient cannot be updated
            expression = re.sub(r"\b[av]\d+[ab]?\b(?!\.shape)", self._now_and_then_viewed, expression)
        name = self._write(expression)
        if self._is_disturbed and self.one_in(80):
            self.changes_grad_mode = True
            self.lines[-1] = f"with torch.no_grad(): {self.lines[-1]}"
        if self._is_disturbed and self.one_in(12):
            self._disturb(name)
        return name

    def in_grad_mode(self, x, view, mode):
        """Write a view of x, whose gradient reaches x or is cut off. In `view`, {0} stands for x."""
        self.changes_grad_mode = True
        expression = view.format(f"{x}.detach()" if mode == "detach before" else x)
        name = self._write(f"{expression}.detach()" if mode == "detach after" else expression)
        if mode == "no_grad":
            self.lines[-1] = f"with torch.no_grad(): {self.lines[-1]}"
        if name.dtype != x.dtype:
            self._copies.add(len(self.lines) - 1)
        if x in self.inputs and not self.one_in(8):  # no pattern is taken across a change of grad mode
            self._early.add(len(self.lines) - 1)
        return name

    def unpack(self, expression):
        """Write an expression that gives two tensors."""
        texts = [f"v{len(self.lines)}{part}" for part in "ab"]
        self._scope.update(zip(texts, eval(expression, self._scope), strict=True))
        self.lines.append(f"{', '.join(texts)} = {expression}")
        return [self._name(text) for text in texts]

    def update(self, x, call):
        """In place, where the caller or a view may see it. An expanded tensor cannot be written."""
        self.writes += 1
        return self.let(f"{x}.{call}" if all(x.value.stride()) else f"{x}.clone().{call}")

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return self.let(f"{x}.to({dtype})") if self.one_in(4) else x
        name = self.let(f"{x}.to({dtype})", f"{x}.{({F32: 'float', F16: 'half', BF16: 'bfloat16'})[dtype]}()")
        self._copies.add(int(name.removeprefix("v")))
        return name

    def value(self, name):
        return self._scope[name]

    def mark(self):
        return self.reads, self.writes, len(self.lines)

    def output(self, x):
        if x not in self.outputs:
            self.outputs.append(x)

    def function(self, for_float64=False):
        """In float64 a cast returns its input, and an update of the one would change the other."""
        scope = dict(_GLOBALS)
        exec(compile(self.source(self._copies if for_float64 else ()), "program.py", "exec"), scope)
        return scope["program"]

    @property
    def gradients(self):
        return tuple(self.trained) if self.training else False

    def called(self, function):
        """The function, and then what its caller does with the outputs."""
        if not self.afterwards:
            return function
        scope = dict(_GLOBALS)
        exec(compile(self._caller(), "caller.py", "exec"), scope)
        return functools.partial(scope["caller"], function)

    def reference(self, for_float64=False):
        """Eager."""
        return self.called(self.saving_copies(self.function(for_float64)))

    def saving_copies(self, function):
        """If an output is updated. It then has the true gradients where autograd would refuse."""

        def with_hooks(*args):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
                return function(*args)

        return with_hooks if self.updates_an_output else function

    def in_float32(self, cloned):
        """Its casts then do nothing. `cloned` keeps them copies, but those can change what is matched."""
        wide = copy.copy(self)
        wide.autocast = False
        wide.lines = [
            re.sub(r"torch\.b?float16", "torch.float32", line) for line in self._cloning(self._copies if cloned else ())
        ]
        wide.lines = [re.sub(r"\.(half|bfloat16)\(", ".float(", line) for line in wide.lines]
        wide.inputs = {
            name: _whole_buffer(t).float().as_strided(t.shape, t.stride(), t.storage_offset()) if _is_real(t) else t
            for name, t in self.inputs.items()
        }
        return wide

    def with_sigmoids(self):
        """The same function, without the `exp` that overflows far below zero and makes eager's gradient NaN."""
        stable = copy.copy(self)
        stable.lines = [re.sub(r"/ \(1 \+ torch\.exp\(-(\w+)\)\)", r"* torch.sigmoid(\1)", line) for line in self.lines]
        return stable

    def with_one_nan_code(self):
        """fp8 has a NaN of each sign, and IEEE 754 leaves open which an operation gives."""
        unsigned = copy.copy(self)
        unsigned.afterwards = self.afterwards + [
            f"{x}.view(torch.uint8).masked_fill_({x}.float().isnan(), 127)" for x in self.outputs if x.dtype == FP8
        ]
        return unsigned

    def source(self, cloned=()):
        numbered = sorted(enumerate(self._cloning(cloned)), key=lambda pair: pair[0] not in self._early)
        lines = [*(line for _, line in numbered), f"return {', '.join(self.outputs)},"]
        if self.autocast:
            lines = [f"with torch.autocast({DEVICE!r}, {self.autocast}):", *(f"    {line}" for line in lines)]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *lines])

    def __repr__(self):
        described = (
            f"# {name}: {t.dtype} {tuple(t.shape)}, strides {t.stride()}, from {low:.3g} to {high:.3g}"
            for name, t in self.inputs.items()
            for low, high in [t.double().aminmax()]
        )
        settings = f"# gradients of {self.trained if self.training else None}, dynamic={self.dynamic}"
        return "\n".join(["", *described, settings, self.source(), self._caller() if self.afterwards else ""])

    def _caller(self):
        returned = ", ".join(self.returned or self.outputs)
        lines = [f"{', '.join(self.outputs)}, = program(*inputs)", *self.afterwards, f"return {returned},"]
        return "\n    ".join(["def caller(program, *inputs):", *lines])

    def _now_and_then_viewed(self, found):
        x = self._name(found[0])
        is_viewed = x.value.is_floating_point() and self.one_in(2 if x in self.inputs else 8)
        return self.in_grad_mode(x, self.view, self.pick(*GRAD_MODES)) if is_viewed else x

    def _cloning(self, cloned):
        return [line + ".clone()" * (i in cloned) for i, line in enumerate(self.lines)]

    def _name(self, text):
        name = Name(text)
        name.value = self._scope[text]
        return name

    def _write(self, expression):
        text = f"v{len(self.lines)}"
        self._scope[text] = eval(expression, self._scope)
        self.lines.append(f"{text} = {expression}")
        return self._name(text)

    def _disturb(self, latest):
        recent = [text for text in self._scope if text[0] in "av"][-5:]
        x = self._name(self.pick(latest, *recent))
        if not x.value.is_floating_point() or x.dtype.itemsize == 1:
            return
        self.disturbed.add(x)
        can_write = x.shape and all(x.value.stride())
        if can_write and self.one_in(3):
            self.writes += 1
            self.lines.append(self.pick(f"{x}.mul_(1.5)", f"{x} += 0.5", f"{x}[..., :1] = 2", f"{x}[0].mul_(2)"))
        else:
            self.reads += 1
            self.output(self.pick(lambda: x, lambda: self._write(f"{x} * 2"), lambda: self._write(f"{x}[None]"))())
