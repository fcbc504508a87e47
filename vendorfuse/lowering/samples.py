"""Calls of an op that are described without their values, for checking and timing its kernels."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Role, names_with
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trained: bool = True  # it gets a gradient, if the call has a backward
    limit: int | None = None  # an index's values are below this, and distinct if they can be
    banded: bool = False  # a boolean mask is a band along the diagonal, without a few keys of its first sequence
    spread: float = 1.0  # a float's usual size

    def random(self, generator: torch.Generator) -> Tensor:
        """On the generator's device."""
        drawn: dict[str, Any] = {"generator": generator, "device": generator.device}
        if self.limit is not None:
            count = math.prod(self.shape)
            indices = torch.randperm(max(self.limit, count), **drawn)[:count] % self.limit
            return indices.view(self.shape).to(self.dtype)
        if self.dtype == torch.bool and self.banded:
            # No row or column is short. Its gradients, and their errors, would be far above the others'.
            band = torch.ones(self.shape, dtype=torch.bool, device=generator.device)
            band = band.tril(self.shape[-1] // 4).triu(-self.shape[-1] * 3 // 4)
            band[0, ..., 1::29] = False
            return band
        if self.dtype == torch.bool:
            return torch.randint(2, self.shape, **drawn).bool()
        if not self.dtype.is_floating_point:
            limits = torch.iinfo(self.dtype)
            return torch.randint(limits.min, limits.max + 1, self.shape, dtype=self.dtype, **drawn)
        if self.dtype.itemsize == 1:  # with no wider copy, and between about 1/64 and 2 in every fp8 type
            return (torch.randint(256, self.shape, dtype=torch.uint8, **drawn) & 0xBF | 0x28).view(self.dtype)
        values = torch.randn(self.shape, dtype=torch.float32, **drawn)
        away_from_zero = values + values.sign() / 4 if self.shape else values.abs() / 50 + 0.05  # they may divide
        return (away_from_zero * self.spread).to(self.dtype)


@dataclass(frozen=True)
class Sample:
    config: OpConfig
    args: Any  # the op's, with a TensorSpec for each tensor

    def tensors(self, make: Callable[[TensorSpec], Tensor], backward: bool) -> Any:
        def made(spec: TensorSpec) -> Tensor:
            return make(spec).requires_grad_(backward and spec.trained and spec.dtype.is_floating_point)

        return self.args._make(made(arg) if isinstance(arg, TensorSpec) else arg for arg in self.args)

    def untrained(self) -> "Sample":
        args = (arg._replace(trained=False) if isinstance(arg, TensorSpec) else arg for arg in self.args)
        return Sample(self.config, self.args._make(args))


class Example(NamedTuple):
    """A use of an op at any size. Together, an op's examples reach each branch of its kernels."""

    name: str
    sample: Callable[[int, int, torch.dtype], Sample]  # for these rows, this width and this dtype
    width: int = 4096  # a usual one
    max_width: int = 2**31
    timed: Sample | None = None  # a call of a model's size, if the others are too small to time


def with_shapes(args: Any, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    """A sample's arguments: for each of a call's tensors, its dtype and the shape of its name. A number is an eps."""
    numbers = dict.fromkeys(names_with(type(args), Role.NUMBER), 1e-6)
    specs = {name: TensorSpec(shapes[name], t.dtype) for name, t in args._asdict().items() if isinstance(t, Tensor)}
    return args._replace(**numbers, **specs)


def shrunk(args: Any, config: OpConfig, target: Target) -> list[Sample]:
    """The same call with short leading dims. That suits an op whose tensors broadcast against each other."""
    shapes = {
        name: (*(min(hint(size), 3) for size in arg.shape[:-1]), *(min(hint(size), 2**15) for size in arg.shape[-1:]))
        for name, arg in args._asdict().items()
        if isinstance(arg, Tensor)
    }
    return [Sample(config, with_shapes(args, shapes))]


def few_rows(width: int) -> int:
    """For a sample of this width. Odd, so that the last tile is not full."""
    return max(2**13 // width, 2) | 1
