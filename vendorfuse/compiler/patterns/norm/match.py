"""A match of the row norm, which other patterns extend at either end."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.norm import consumers
from vendorfuse.compiler.patterns.pattern import Earlier
from vendorfuse.lowering.config import Roundings, dtype_name
from vendorfuse.lowering.layout import dim_order, is_transposed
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

    @property
    def main_results(self) -> tuple[Value, ...]:
        has_second = self.config.modulation and self.config.modulation.second_dtype
        return (self.result, self.side_results[bool(self.config.scale_dtype)]) if has_second else (self.result,)

    def order_for(self, result: Value) -> tuple[int, ...] | None:
        """The op's dim order, for a result that is its own or a reshape of it."""
        return dim_order(result.tensor) if same_shape(result.shape, self.args.x.shape) else self.config.order

    def config_with(self, more_roundings: Roundings = (), **fields: Any) -> NormConfig:
        roundings = tuple(sorted({*self.config.roundings, *more_roundings}))
        return dataclasses.replace(self.config, roundings=roundings, **fields)

    def with_consumers(self, view: AtenView) -> Match:
        return self._with_row_major_sum()._for_linears(view)._for_linears_of_second(view)

    def _with_row_major_sum(self) -> "NormMatch":
        """A stream that starts transposed stays so in eager. Between our norms it need not."""
        config, args, result = self.config, self.args, self.result
        terms = [term for term in (args.x, args.residual, args.x2) if term]
        is_simple = args.residual and config.dims == 1 and not (config.branch or args.branch_weight or config.quant)
        if not (is_simple and all(v.is_idle_copy for v in self.views) and all(v.subclass is None for v in terms)):
            return self
        if is_transposed(result.tensor) or not any(is_transposed(term.tensor) for term in terms):
            return self
        if not same_shape(result.shape, torch.broadcast_shapes(*(term.shape for term in terms))):
            return self
        config = self.config_with(order=dim_order(result.tensor), untransposes=True)
        return dataclasses.replace(self, config=config, views=(), untransposes=True)

    def _for_linears(self, view: AtenView) -> "NormMatch":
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

    def _for_linears_of_second(self, view: AtenView) -> "NormMatch":
        """Only the cast, along with the first result's, and only if no gradients would then meet in 16 bits."""
        second = self.main_results[-1]
        if second is self.result or not (self.config.modulation and self.folds_cast):
            return self
        uses, cast = consumers.matmul_uses(second), consumers.shared_cast(second)
        if not (uses and cast) or view.writes_after(second) or (second.requires_grad and uses > 1):
            return dataclasses.replace(self, folds_cast=False)
        modulation = dataclasses.replace(self.config.modulation, second_dtype=dtype_name(cast))
        return dataclasses.replace(self, config=self.config_with(modulation=modulation))


def of_norms(extend: Callable[[NormMatch, Earlier], Iterable[Match]]) -> Callable[[Match, Earlier], Iterable[Match]]:
    """An extension for norms over the last dims only."""
    return lambda match, earlier: (
        extend(match, earlier) if isinstance(match, NormMatch) and not match.config.axes else ()
    )
