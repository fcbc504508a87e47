"""The arguments and options of a fused linear, and of each GEMM that it launches."""

from dataclasses import dataclass
from typing import NamedTuple

from vendorfuse.lowering.args import Activation, Float, Weight
from vendorfuse.lowering.config import OpConfig, named_dtype
from vendorfuse.lowering.layout import as_matrix
from vendorfuse.torch_compat.sizes import hint


class LinearArgs(NamedTuple):
    x: Float  # the BLAS would need it in memory too
    weight: Weight
    bias: Float = None
    up: Weight = None
    up_bias: Float = None
    down: Weight = None
    down_bias: Float = None
    residual: Activation = None
    up_x: Float = None  # x again, if the gradients through the gate and through `up` must meet outside, in more bits
    before: Float = None  # columns that stand before the activation's in the result. For inference


@dataclass(frozen=True)
class LinearConfig(OpConfig):
    """y = down(activation(linear(x)) * up(x)) + residual, all in `dtype`.

    It has an activation, a residual or both, and with both it has `down`. That is here for training, where
    the activation's gradient is computed in the epilogue of its backward GEMM.
    """

    dtype: str | None = None  # None for the input's
    activation: str | None = None  # one of ACTIVATIONS
    gate_half: int | None = None  # if the weight holds `up` too, which half of it is the activation's
    transposed: tuple[str, ...] = ()  # the weights that are given as [in, out]
    tf32: bool = False
    blas_if_slower: bool = False  # as a GemmConfig has them
    block_m_256: bool = False

    def matrices(self, args: LinearArgs) -> LinearArgs:
        """In one dtype, with x and the residual as matrices, and with weights of [out, in]."""
        dtype = named_dtype(self.dtype, args.x.dtype)
        found = {name: t.to(dtype) for name, t in args._asdict().items() if t is not None}
        found |= {name: found[name].t() for name in self.transposed}
        found |= {name: t.flatten() for name, t in found.items() if name.endswith("bias")}
        found |= {name: as_matrix(found[name]) for name in ("x", "up_x", "before") if name in found}
        if "residual" in found:
            last_weight = found.get("down", found["weight"])
            found["residual"] = found["residual"].reshape(found["x"].shape[0], last_weight.shape[0])
        return LinearArgs(**found)

    def unpacked(self, args: LinearArgs) -> LinearArgs:
        """With a weight and a bias that hold both the gate and `up` cut in two."""
        if self.gate_half is None:
            return args
        gate, weights = self.gate_half, args.weight.chunk(2)
        biases = (None, None) if args.bias is None else args.bias.chunk(2)
        return args._replace(weight=weights[gate], up=weights[1 - gate], bias=biases[gate], up_bias=biases[1 - gate])

    def needs_preactivation(self, args: LinearArgs) -> bool:
        """In the backward. A ReLU's result says as much as its input."""
        return self.activation != "relu" or args.up is not None


class GemmArgs(NamedTuple):
    """As `kernels/linear/gemm.py` names them."""

    a: Float
    b: Weight
    b_up: Weight = None
    bias: Float = None
    bias_up: Float = None
    aux: Activation = None  # the residual or, in a backward, the activation's input
    aux_up: Activation = None
    a2: Float = None  # more steps along K: a2 @ b2.T is added to the product
    b2: Float = None  # it lies in memory as b does
    b2_up: Float = None
    before: Float = None  # as in LinearArgs

    @property
    def margin(self) -> int:
        """The result's column at which the product starts."""
        return 0 if self.before is None else int(hint(self.before.shape[1]))

    @property
    def by_column(self) -> bool:
        """Whether b lies in memory as [in, out]."""
        return hint(self.b.stride(1)) != 1


@dataclass(frozen=True)
class GemmConfig(OpConfig):
    activation: str | None = None
    backward: bool = False
    save_preactivation: bool = False
    scale2: float = 1.0  # of the product with a2
    tf32: bool = False
    blas_if_slower: bool = False  # at sizes where our GEMM is expected to lose, the BLAS and a pass take its place
    block_m_256: bool = False  # Hopper's taller tiles at any size, as in a long launch. For checks
