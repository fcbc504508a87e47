"""What is known of the mask of many queries before it has values."""

import dataclasses
import functools
import math
from typing import Any, Literal

import torch

from vendorfuse.compiler.ir import constants
from vendorfuse.compiler.ir.constants import is_made_by
from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.attention.axes import Operand
from vendorfuse.compiler.patterns.attention.match import AttentionMatch
from vendorfuse.compiler.patterns.attention.runs import Runs, runs_of
from vendorfuse.lowering.config import named_dtype
from vendorfuse.lowering.ops.attention import layouts
from vendorfuse.lowering.ops.attention.config import AttentionArgs, Axes, Masking
from vendorfuse.lowering.ops.attention.live_keys import gap_of
from vendorfuse.lowering.ops.attention.reference import allowed
from vendorfuse.torch_compat.sizes import is_static, statically_known_true
from vendorfuse.torch_compat.tensors import real_tensors

Kind = Literal["causal", "all true"] | None


class Masks:
    """Those of one graph, whose layers share them."""

    def __init__(self, view: AtenView) -> None:
        self._view = view
        self._everything = set(view.values)
        self._kinds: dict[Any, Kind] = {}

    def taken_apart(self, match: AttentionMatch, is_rounded: bool) -> AttentionMatch:
        """A mask of floats that a boolean one chooses from a number and zero, or a bias, becomes those parts."""
        given = match.operands.get("mask")
        if given is None or given.value.dtype == torch.bool or "bias" in match.operands:
            return match
        chosen = match.sizes.sources(given, own=self._everything)[-1]
        # A view that is taken under no_grad claims to require grad, but passes none on.
        may_be_cut = given.value.requires_grad and any(
            chosen.value.node < barrier < given.value.node for barrier in self._view.barriers
        )
        if may_be_cut or (parts := self._parts(chosen.value)) is None:
            return match
        condition, kept, fill, inverted = parts
        operands = {"mask": match.sizes.broadcast(condition, chosen.dims)}
        if self._number(kept) != 0:
            is_bias = isinstance(kept, Value) and kept.dtype == chosen.value.dtype
            is_bias = is_bias and kept.requires_grad == given.value.requires_grad
            operands["bias"] = match.sizes.broadcast(kept, chosen.dims) if is_bias else None
        if not all(
            part and match.sizes.can_pass(part) and not self._view.writes_after(part.value)
            for part in operands.values()
        ):
            return match
        dtypes = [chosen.value.dtype, *[named_dtype(match.config.dtype, chosen.value.dtype)] * is_rounded]
        fill = functools.reduce(constants.rounded, dtypes, fill)
        if not fill < 0 or -math.inf < fill < torch.finfo(torch.float32).min:
            return match
        masking = Masking(None if fill == -math.inf else fill, inverted, added=True)
        return dataclasses.replace(match.with_operands(operands, masking=masking), restated=(given.value,))

    def _parts(self, value: Value) -> tuple[Value, Any, float, bool] | None:
        """The condition, what is kept, the fill, and whether that goes where the condition holds."""
        args = value.args
        if value.op == "masked_fill":
            choices = [(args["mask"], args["self"], args["value"], True)]
        elif value.op == "where":
            choices = [(args["condition"], args["self"], args["other"], False)]
            choices.append((args["condition"], args["other"], args["self"], True))
        else:
            return None
        for condition, kept, fill, inverted in choices:
            if condition.dtype == torch.bool and (number := self._number(fill)):
                return condition, kept, number, inverted
        return None

    def _number(self, given: Any) -> float | None:
        """If it is the same number throughout."""
        if (number := constants.scalar(given)) is not None or not isinstance(given, Value):
            return number
        if given.requires_grad:
            return None
        if given.op in ("zeros_like", "new_zeros") or is_made_by(given, torch.zeros):
            return 0.0
        found = None if given.shape else constants.evaluate(self._view, given)
        with real_tensors():
            return None if found is None else float(found)

    def runs(self, match: AttentionMatch) -> Runs | None:
        """Only if the mask alone decides which keys count."""
        mask, masking = match.operands.get("mask"), match.config.masking
        if mask is None or mask.value.dtype != torch.bool or "bias" in match.operands:
            return None
        is_hiding = masking.fill is None or masking.fill < -gap_of(match.config.dtype)
        return runs_of(self._view, mask, masking.inverted) if is_hiding else None

    def kind(self, match: AttentionMatch) -> Kind:
        """By its expression or, if that depends on no input, by its values."""
        mask, config, runs = match.operands.get("mask"), match.config, self.runs(match)
        if "bias" in match.operands or (mask and mask.value.requires_grad):
            return None
        if mask is None or (runs and runs.is_exact and runs.diagonal is None):
            return "all true"
        is_square = statically_known_true(match.sizes.of["t"] == match.sizes.of["s"])
        if runs and runs.is_exact and is_square and statically_known_true(runs.diagonal == 0):
            return "causal"
        axes = dataclasses.replace(config.axes, layouts=(("mask", ",".join(mask.dims)),))
        if (key := (mask.value, axes, config.masking, config.dtype)) not in self._kinds:
            self._kinds[key] = self._evaluated(mask, axes, config.masking, gap_of(config.dtype, mask.value))
        is_causal = self._kinds[key] == "causal"
        return None if is_causal and not (is_square and mask.has("t") and mask.has("s")) else self._kinds[key]

    def _evaluated(self, mask: Operand, axes: Axes, masking: Masking, gap: float) -> Kind:
        given = constants.evaluate(self._view, mask.value) if all(map(is_static, mask.value.shape)) else None
        if given is None:
            return None
        with real_tensors():
            given = layouts.unexpanded(layouts.standard(AttentionArgs(None, mask=given), axes).mask)
            if given.dtype == torch.bool:
                is_seen, hides = allowed(given, masking), masking.fill is None or masking.fill <= -gap
            else:
                is_seen, hides = given == 0, bool(((given == 0) | (given <= -gap)).all())
            if is_seen.all():
                return "all true"
            queries, keys = is_seen.shape[-2:]
            causal = torch.ones(queries, keys, dtype=torch.bool, device=given.device).tril()
            return "causal" if hides and queries == keys > 1 and (is_seen == causal).all() else None
