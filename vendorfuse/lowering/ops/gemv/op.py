"""`torch.ops.vendorfuse.decode`: layout around the kernel."""

from typing import Any

import torch
from torch import Tensor

from vendorfuse.lowering.availability import kernels_apply
from vendorfuse.lowering.decode import definition
from vendorfuse.lowering.decode.definition import SCHEMA, Arguments, Decode
from vendorfuse.lowering.fused_op import composite_op
from vendorfuse.lowering.linear.op import without_autocast
from vendorfuse.lowering.linear.variant import as_matrix
from vendorfuse.torch_compat import known


@composite_op("decode", SCHEMA)
def decode(*inputs: Any) -> list[Tensor]:
    given, (encoded, build) = Arguments(*inputs[:-2]), inputs[-2:]
    variant = Decode.decode(encoded)
    args = _laid_out(variant.with_up(given))
    needs_gradient = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given[:-2])
    with without_autocast(given.x.device):
        if not needs_gradient and kernels_apply(variant, build, *given[:-1]):
            results = torch.ops.vendorfuse.decode_kernel(*args, encoded, build)
        else:
            results = definition.forward(args, variant, build)
    return [result.view(*given.x.shape[:-1], result.shape[-1]) for result in results]


def _laid_out(args: Arguments) -> Arguments:
    """Matrices with a last stride of 1, and contiguous vectors."""
    found = {name: t for name, t in args._asdict().items() if torch.is_tensor(t) and name != "after"}
    rows, depth = as_matrix(args.x).shape
    for name, tensor in found.items():
        if name == "addend":
            found[name] = tensor.reshape(rows, args.weight0.shape[0]).contiguous()
        elif name in ("x", "residual", "weight0", "weight1", "weight2", "up"):
            found[name] = as_matrix(tensor if known(tensor.stride(-1) == 1) else tensor.contiguous())
        else:
            found[name] = tensor.flatten().expand(-1 if "bias" in name and "norm" not in name else depth).contiguous()
    return args._replace(**found)
