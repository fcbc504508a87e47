"""The same values, which Inductor must put in memory."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vendorfuse.lowering.args import Table
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.op import FusedOp
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.torch_compat.inductor import in_memory


class MaterializeArgs(NamedTuple):
    x: Table


@dataclass(frozen=True)
class MaterializeConfig(OpConfig):
    pass


def reference(args: MaterializeArgs, config: MaterializeConfig) -> list[Tensor]:
    """Inductor would drop a clone, and any before it, so that the result might alias an input."""
    return [in_memory(args.x.neg().neg())]


MATERIALIZE = register(
    FusedOp(name="materialize", kernel="copy", args=MaterializeArgs, config=MaterializeConfig, reference=reference)
)
