"""Linears, with what can go into their epilogue and, at a few rows, into their prologue.

    before:  y = silu(linear(x, gate)) * linear(x, up)
    after:   y = vendorfuse.linear(x, gate, up=up, activation="silu")

`matmul` reads a matrix product as a linear, `dequant` reads its weight if that is quantized, and `epilogue` adds what
follows it. `gemm` and `gemv` make matches.
"""

from collections.abc import Iterator, Sequence

from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.linear import dequant, epilogue, gemm, gemv
from vendorfuse.compiler.patterns.linear.matmul import Matmuls
from vendorfuse.compiler.patterns.match import Match, Miss
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.lowering.ops.gemv.config import FEW_ROWS


def _find(view: AtenView, others: Sequence[Match]) -> Iterator[Match | Miss]:
    matmuls = Matmuls(view)
    layers = list(epilogue.find(view.values, matmuls, others))
    norms = [match for match in others if isinstance(match, NormMatch)]
    few = [layer for layer in layers if gemv.takes_layer(layer)]
    floats = [layer for layer in layers if not layer.first.quantized]
    many = [layer for layer in floats if layer.first.rows > FEW_ROWS or not gemv.takes_layer(layer)]
    found = *gemm.matches(many, matmuls), *gemv.matches(few, matmuls, norms)
    yield from (match for match in found if match.is_closed)
    yield from matmuls.misses


PATTERN = Pattern(epilogue.NAME, combine=_find)
DEQUANT = Pattern(dequant.NAME)  # its matches are found with the other linears
