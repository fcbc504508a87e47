"""Quantization after a norm: a smoothing, a scale that is given or is a row's or group's amax, and a cast to 8 bits."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from vendorfuse.compiler.ir.value import FLOATS, Value, reduced_dims, same_shape, spans_columns
from vendorfuse.compiler.ir.walk import subgraph, uncast, walk_back
from vendorfuse.compiler.patterns.match import kept_for_others, roundings_at
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.norm.steps import is_step, steps_along, steps_of
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.norm.quant import DTYPES, GROUP_SIZES, MAX_STEPS, QuantConfig
from vendorfuse.torch_compat.sizes import hint, is_static, statically_known_true

NAME = "quant"
MAX_SEARCH = 40  # values looked at after the norm
MAX_QUANTIZED = torch.finfo(torch.float8_e5m2).max  # any other factor may be there to keep a step in range


class _NoRecipeError(Exception):
    pass


def extend(norm: NormMatch, earlier: Earlier) -> Iterator[NormMatch]:
    if norm.config.groups == 1 and all(view.is_reshape for view in norm.views):
        for quantized in _quantizing_casts(norm.result):
            try:
                yield _Reader(norm, quantized).match()
            except _NoRecipeError:
                continue


def _quantizing_casts(y: Value) -> Iterator[Value]:
    values = [y]
    for value in values:
        for user in value.users:
            if user.op in ("_to_copy", "convert_element_type") and user.dtype in DTYPES:
                yield user
            elif (is_step(user) or user.op in ("mul", "div")) and user not in values and len(values) < MAX_SEARCH:
                values.append(user)


def _require(condition: Any) -> None:
    if not condition:
        raise _NoRecipeError


class _Reader:
    """Reads the recipe backwards, from the quantized values to the norm's result."""

    def __init__(self, norm: NormMatch, quantized: Value) -> None:
        self.norm, self.y, self.quantized = norm, norm.result, quantized
        self.args, self.roundings, self.assumed = norm.args, roundings_at("result", norm.result), norm.assumed_sizes
        self.scales: list[Value] = []  # from the amax to the factor

        _require(quantized.tensor.device == self.y.tensor.device)
        *steps, scaled = walk_back(quantized.operands[0], lambda v: v is not self.y and is_step(v))
        self.quant = QuantConfig(dtype_name(quantized.dtype), steps_along(steps[::-1]), divides=False)
        if not self._read_smoothing(scaled):
            self._read_scaling(scaled)

    def match(self) -> NormMatch:
        interior = subgraph(
            [*(arg for arg in self.args if isinstance(arg, Value)), *self.norm.input_aliases], self.quantized
        )
        scale = next(filter(None, (kept_for_others(value, interior, is_step) for value in self.scales)), None)
        if scale:
            steps = steps_along(walk_back(scale, lambda v: v is not self.scales[0])[-2::-1])
            self._set(scale_steps=steps, scale_dtype=dtype_name(scale.dtype))
        copies = sorted((value for value in interior if self._source(value) is self.y), key=lambda value: value.index)
        kept = next(filter(None, (kept_for_others(v, interior, lambda v: v.is_narrowing_cast) for v in copies)), None)
        self._set(keep_unquantized=kept is not None)

        quant, norm = self.quant, self.norm
        _require(max(map(len, (quant.value_steps, quant.factor_steps, quant.scale_steps))) <= MAX_STEPS)
        _require(not (quant.dtype == "float8_e5m2" and quant.may_overflow))  # to inf, which no GPU's cast gives
        order = norm.order_for(self.quantized)
        return dataclasses.replace(
            norm, patterns=(*norm.patterns, NAME), args=self.args, result=self.quantized, views=(),
            config=norm.config_with(self.roundings, quant=quant, order=order, dtype=dtype_name((kept or self.y).dtype)),
            side_results=(*filter(None, (scale, kept)), *norm.side_results), assumed_sizes=self.assumed,
        )  # fmt: skip

    def _set(self, **fields: Any) -> None:
        self.quant = dataclasses.replace(self.quant, **fields)

    def _source(self, value: Value) -> Value:
        return walk_back(value, lambda v: v is not self.y and steps_of(v) == ())[-1]

    def _operands(self, value: Value) -> Iterator[tuple[Value, Value]]:
        """(the tensor, what divides or multiplies it), in each order that the op allows."""
        is_binary = value.op in ("mul", "div") and len(value.operands) == 2 and not value.args.get("rounding_mode")
        if is_binary and all(v.dtype in FLOATS and v.tensor.device == value.tensor.device for v in value.operands):
            pairs = [value.operands, value.operands[::-1]] if value.op == "mul" else [value.operands]
            yield from ((a, b) for a, b in pairs if same_shape(a.shape, value.shape))

    def _read_smoothing(self, value: Value) -> bool:
        """Whether this is the norm's result, as it is or smoothed."""
        *casts, product = walk_back(value, lambda v: v is not self.y and (v.is_cast or v.is_reshape))
        if product is self.y:
            return self._source(value) is self.y
        for a, smooth in self._operands(product):
            is_per_column = spans_columns(smooth, product) and statically_known_true(
                smooth.tensor.numel() == self.norm.span
            )
            if self._source(a) is self.y and is_per_column:
                self.args = self.args._replace(smooth=uncast(smooth))
                self.roundings += roundings_at("smoothed", product, *casts)
                self._set(smooth_divides=product.op == "div")
                return True
        return False

    def _read_scaling(self, scaled: Value) -> None:
        for a, factor in self._operands(scaled):
            # In fp32, y * 127 / amax is y / amax * 127 as nearly as matters, unless it is truncated.
            is_premultiplied = a is not self.y and a.op == "mul" and a.dtype == torch.float32 and is_step(a)
            is_premultiplied &= self.quantized.dtype != torch.int8 or "round" in dict(self.quant.value_steps)
            is_premultiplied = is_premultiplied and 1 <= abs(steps_along([a])[0][1]) <= MAX_QUANTIZED
            tensor = a.operands[0] if is_premultiplied else a
            if self._read_smoothing(tensor):
                rounding = [(dtype_name(scaled.dtype), 0)] if scaled.dtype.itemsize == 2 else []
                steps = (*steps_along([a] if is_premultiplied else []), *rounding, *self.quant.value_steps)
                self._set(value_steps=steps, divides=scaled.op == "div")
                return self._read_factor(factor, tensor)
        raise _NoRecipeError

    def _read_factor(self, factor: Value, tensor: Value) -> None:
        factor = walk_back(factor, lambda v: v.op == "expand")[-1]
        path = walk_back(factor, is_step)[::-1]
        if (measured := self._measured(path[0])) and self._source(measured) is self._source(tensor):
            width = measured.shape[-1]
            _require(
                statically_known_true(tensor.shape[-1] == width) and same_shape(factor.shape, (*tensor.shape[:-1], 1))
            )
            if not statically_known_true(width == self.norm.span):
                group = hint(width)
                _require(group in GROUP_SIZES and hint(self.norm.span) % group == 0)
                self.assumed += () if is_static(width) else (width,)
                self.assumed += () if statically_known_true(self.norm.span % group == 0) else (self.norm.span % group,)
                self._set(group=group)
            self.scales = path
        else:
            _require(statically_known_true(factor.tensor.numel() == 1))
            self.args = self.args._replace(static_scale=path[0])
        self._set(dynamic=bool(self.scales), shares_ties=path[0].op != "max", factor_steps=steps_along(path[1:]))

    def _measured(self, amax: Value) -> Value | None:
        """The tensor, if this is its largest magnitude along the last dim."""
        if amax.op == "linalg_vector_norm" and hint(amax.args["ord"]) == math.inf:
            measured = amax.operands[0]
        elif amax.op == "amax" or (amax.op == "max" and "dim" in amax.args):
            magnitude = self._source(amax.operands[0])
            if magnitude.op != "abs" or not same_shape(magnitude.shape, amax.operands[0].shape):
                return None
            measured = magnitude.operands[0]
        else:
            return None
        return measured if reduced_dims(amax) == (len(measured.shape) - 1,) else None


PATTERN = Pattern(NAME, extend=of_norms(extend))
