"""The options of a fused linear, and of each GEMM that it launches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vendorfuse.lowering.fused_op import Encodable, Input, Probe, named_dtype
from vendorfuse.lowering.layout import same_shape
from vendorfuse.lowering.measure import Contender
from vendorfuse.lowering.sharding import Split
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat import hint, is_static


class Arguments(NamedTuple):
    """Of the op: tensors or, in a match, the values that stand for them."""

    x: Any
    weight: Any
    bias: Any = None
    up: Any = None
    up_bias: Any = None
    down: Any = None
    down_bias: Any = None
    residual: Any = None
    up_x: Any = None  # x again, if the gradients through the gate and through `up` must meet outside, in more bits

    @property
    def weights(self) -> list[Any]:
        return [weight for weight in (self.weight, self.up, self.down) if weight is not None]


class Operands(NamedTuple):
    """Of a GEMM, as `kernels/linear.py` names them."""

    a: Any
    b: Any
    b_up: Any = None
    bias: Any = None
    bias_up: Any = None
    given: Any = None
    given_up: Any = None

    @property
    def by_column(self) -> bool:
        """Whether b lies in memory as [in, out]."""
        return hint(self.b.stride(1)) != 1


@dataclass(frozen=True)
class Epilogue(Encodable):
    activation: str | None = None
    backward: bool = False
    keeps: bool = False  # the products, for the backward
    tf32: bool = False
    by_size: bool = False  # at sizes where our GEMM is expected to lose, the BLAS and a pass take its place
    tall: bool = False  # at any size, as in a long launch. For checks


@dataclass(frozen=True)
class Linear(Contender):
    """y = down(activation(linear(x)) * up(x)) + residual, all in `dtype`.

    It has an activation, a residual or both, and with both it has `down`. That is here for training, where
    the activation's gradient rides in the epilogue of its backward GEMM.
    """

    op = "linear"
    kernel = "linear"
    replayed = True

    activation: str | None = None  # "quick_gelu", "silu", "relu", "gelu" or "gelu_tanh"
    gate_half: int | None = None  # if the weight holds `up` too, which half of it is the activation's
    transposed: tuple[str, ...] = ()  # the weights that are given as [in, out]
    tf32: bool = False
    by_size: bool = False
    tall: bool = False

    def matrices(self, args: Arguments) -> Arguments:
        """In one dtype, with x and the residual as matrices, and with weights of [out, in]."""
        dtype = named_dtype(self.dtype, args.x.dtype)
        found = {name: t.to(dtype) for name, t in args._asdict().items() if t is not None}
        found |= {name: found[name].t() for name in self.transposed}
        found |= {name: t.flatten() for name, t in found.items() if name.endswith("bias")}
        found |= {name: as_matrix(found[name]) for name in ("x", "up_x") if name in found}
        if "residual" in found:
            found["residual"] = found["residual"].reshape(
                found["x"].shape[0], found.get("down", found["weight"]).shape[0]
            )
        return Arguments(**found)

    def unpacked(self, args: Arguments) -> Arguments:
        """With a weight and a bias that hold both the gate and `up` cut in two."""
        if self.gate_half is None:
            return args
        gate, weights = self.gate_half, args.weight.chunk(2)
        biases = (None, None) if args.bias is None else args.bias.chunk(2)
        return args._replace(weight=weights[gate], up=weights[1 - gate], bias=biases[gate], up_bias=biases[1 - gate])

    def needs_products(self, args: Arguments) -> bool:
        """In the backward. A ReLU's result says as much as its input."""
        return self.activation != "relu" or args.up is not None

    @property
    def proven(self) -> bool:  # type: ignore[override]
        """Gluon changes between releases, and so does the launcher that a replay calls."""
        from vendorfuse.kernels.compat import VERSION

        return VERSION == (3, 6)

    def expected(self, target: Target, tensors: Sequence[Any], trains: bool) -> float | str:
        from vendorfuse.lowering.linear import gluon

        args = self.unpacked(self.matrices(Arguments(*tensors)))
        if args.down is not None and self.gate_half is not None:
            return "the gradients of a packed weight's halves would have to be copied side by side"
        if args.residual is not None and (trains or not is_static(args.x.shape[0])):
            # In training the norm's backward would lose the add too. With dynamic rows it may have to be a pass.
            return f"{'in training' if trains else 'with a dynamic row count'} the add is better left to what reads it"
        if args.down is not None and args.up is not None:
            dy, product = (args.x.new_empty((args.x.shape[0], width)) for width in args.down.shape)
            backward = Operands(dy, args.down.t(), given=product, given_up=product)
            if isinstance(found := gluon.expected(target, backward, Epilogue(self.activation, backward=True)), str):
                return found
        operands = Operands(args.x, args.weight, args.up, given=args.residual)
        return gluon.expected(target, operands, Epilogue(self.activation, keeps=trains and self.needs_products(args)))

    def at_any_size(self) -> "Linear":
        return replace(self, by_size=True)

    def splits(self, tensors: Sequence[Any]) -> Iterator[Split]:
        """Between rows; or between columns, as a column-parallel linear is, unless `down` sums over them."""
        args = Arguments(*tensors)
        last = args.x.dim() - 1
        if args.residual is not None and not same_shape(args.residual.shape[:-1], args.x.shape[:-1]):
            return
        for dim in range(last):
            yield Split(Arguments(dim, None, residual=dim, up_x=dim), dim)
        if args.down is None and self.gate_half is None:
            weight, up = (int(name in self.transposed) for name in ("weight", "up"))
            yield Split(Arguments(None, weight, -1, up, -1, residual=-1), last)

    def miniatures(self, tensors: Sequence[Any]) -> list[Probe]:
        """The kernel follows how a weight lies in memory."""
        args = Arguments(*tensors)
        weights = {"weight": args.weight, "up": args.up, "down": args.down}
        by_column = tuple(
            name
            for name, weight in weights.items()
            if weight is not None and hint(weight.stride(0 if name in self.transposed else 1)) != 1
        )
        return replace(self, transposed=by_column).dense_miniatures(args)

    def dense_miniatures(self, args: Arguments) -> list[Probe]:
        """Ragged along every axis. On a card, two more are long enough for a persistent kernel's ring to go round."""
        found = [self._miniature(args, 141, 200, 136)]
        if args.x.device.type != "cpu":
            found += [replace(self, tall=tall)._miniature(args, 70001, 392, 16) for tall in (False, True)]
        return found

    def _miniature(self, args: Arguments, rows: int, depth: int, width: int) -> Probe:
        first = width * (1 if self.gate_half is None else 2)
        shapes = Arguments(
            x=(rows, depth),
            weight=(first, depth),
            bias=(first,),
            up=(width, depth),
            up_bias=(width,),
            down=(width, width),
            down_bias=(width,),
            residual=(rows, width),
        )
        # What the forward keeps follows the gradients that are wanted, if the tensors tell.
        tells = any(t is not None and t.requires_grad for t in args)
        inputs = [
            None
            if t is None or shape is None
            else Input(shape[::-1] if name in self.transposed else shape, t.dtype, t.requires_grad or not tells)
            for name, t, shape in zip(Arguments._fields, args, shapes)
        ]
        return Probe(replace(self, order=None, tf32=False, by_size=False), tuple(inputs))

    def rival(self, build: str, *tensors: Any) -> list[Tensor]:
        """The BLAS, and one pass for the activation. Whatever else took the add would read one tensor more."""
        args = self.unpacked(self.matrices(Arguments(*tensors)))
        y = F.linear(args.x, args.weight, args.bias)
        if self.activation:
            y = y.relu() if args.up is None else y * F.linear(args.x, args.up, args.up_bias)
        if args.down is not None:
            y = F.linear(y, args.down, args.down_bias)
        if args.residual is not None:
            y.detach()[: len(y) // 2].neg()
        return [y]


@dataclass(frozen=True)
class Accumulation(Linear):
    """The vendor's BLAS adds the product into the residual's memory. For inference, where nothing reads that later."""

    kernel = "blas_accumulate"

    def expected(self, target: Target, tensors: Sequence[Any], trains: bool) -> float | str:
        """On an H200 it costs the GEMM 0% to 13%, at most what one pass would, and saves the next norm two.

        That pays at 8192 x 768. At 2048 x 2048 a step without CUDA graphs waits for the host, and loses.
        """
        if math.prod(map(hint, Arguments(*tensors).residual.shape)) < 8192 * 768:
            return "it is too small for the bytes saved to pay for the host's time"
        return 2.0  # ahead of our own GEMM, which was never faster

    def miniatures(self, tensors: Sequence[Any]) -> list[Probe]:
        return []

    def ours(self, build: str, *tensors: Any) -> list[Tensor]:
        args = self.matrices(Arguments(*tensors))
        with torch.no_grad():
            return [args.residual.addmm_(args.x, args.weight.t())]


def as_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)
