"""A match of the row norm, which other patterns extend at either end."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.norm import consumers
from vendorfuse.compiler.patterns.pattern import Earlier
from vendorfuse.lowering.config import Roundings, dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.torch_compat.sizes import Size


@dataclass(frozen=True)
class NormMatch(Match):
    config: NormConfig
    args: NormArgs

    @property
    def span(self) -> Size:
        """The length of a row, with all its groups."""
        return math.prod(self.args.x.shape[-self.config.dims :])

    def order_for(self, result: Value) -> tuple[int, ...] | None:
        """The op's dim order, for a result that is its own or a reshape of it."""
        return dim_order(result.tensor) if same_shape(result.shape, self.args.x.shape) else self.config.order

    def config_with(self, more_roundings: Roundings = (), **fields: Any) -> NormConfig:
        roundings = tuple(sorted({*self.config.roundings, *more_roundings}))
        return dataclasses.replace(self.config, roundings=roundings, **fields)

    def with_consumers(self, view: AtenView) -> Match:
        """It does, for the linears that read it, what Inductor would have fused into it.

        That is autocast's cast of their input in the forward, and the sum of their gradients in the backward.
        """
        result, config = self.result, self.config
        uses = consumers.matmul_uses(result)
        # Ranks would reduce each of a DTensor's gradients apart, and in 16 bits.
        trains_dtensor = result.requires_grad and result.subclass is not None
        if not uses or config.quant or self.views or view.writes_after(result) or trains_dtensor:
            return self
        cast = consumers.shared_cast(result)
        config = dataclasses.replace(
            config, consumers=uses if result.requires_grad else 1, dtype=dtype_name(cast) if cast else config.dtype
        )
        return dataclasses.replace(self, config=config, folds_cast=cast is not None)


def of_norms(extend: Callable[[NormMatch, Earlier], Iterable[Match]]) -> Callable[[Match, Earlier], Iterable[Match]]:
    """An extension for norms over the last dims only."""
    return lambda match, earlier: (
        extend(match, earlier) if isinstance(match, NormMatch) and not match.config.axes else ()
    )
