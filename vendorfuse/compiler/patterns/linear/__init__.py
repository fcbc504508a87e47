"""Linears, with what can go into their epilogue and, at a few rows, into their prologue.

    before:  y = silu(linear(x, gate)) * linear(x, up)
    after:   y = vendorfuse.linear(x, gate, up=up, activation="silu")

`matmul` reads a matrix product as a linear, `adapter` adds a low-rank adapter, and `epilogue` adds what follows.
`gemm`, `gemv` and `low_rank` make matches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.patterns.linear import adapter, epilogue, gemm, gemv, low_rank
from vendorfuse.compiler.patterns.linear.epilogue import LinearWithEpilogue
from vendorfuse.compiler.patterns.linear.matmul import Matmuls
from vendorfuse.compiler.patterns.match import Match, Miss, Priority
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.compiler.patterns.quantized import dequant
from vendorfuse.lowering.ops.gemv.config import FEW_ROWS


def _find(view: AtenView, others: Sequence[Match]) -> Iterator[Match | Miss]:
    matmuls = Matmuls(view)
    layers = list(epilogue.find(view.values, matmuls, others))
    found = [*gemm.matches(_of_many_rows(layers), matmuls), *_of_few_rows(layers, matmuls, others)]
    if adapted := adapter.with_adapters(matmuls, view.values):
        found += _with_adapters(view, adapted, others)
    yield from (match for match in found if match.is_closed)
    yield from matmuls.misses


def _with_adapters(view: AtenView, matmuls: Matmuls, others: Sequence[Match]) -> list[Match]:
    layers = list(epilogue.find(view.values, matmuls, others))
    bare = _of_many_rows([LinearWithEpilogue(matmul, matmul.result) for matmul in matmuls.by_result.values()])
    found = *low_rank.matches(_of_many_rows(layers), [b.first for b in bare]), *_of_few_rows(layers, matmuls, others)
    return [
        replace(match, priority=Priority.ADAPTED_WITH_ADD if match.priority == Priority.WITH_ADD else Priority.ADAPTED)
        for match in found
        if adapter.NAME in match.patterns
    ]


def _of_many_rows(layers: Sequence[LinearWithEpilogue]) -> list[LinearWithEpilogue]:
    floats = (layer for layer in layers if not layer.first.quantized)
    return [layer for layer in floats if layer.first.rows > FEW_ROWS or not gemv.takes_layer(layer)]


def _of_few_rows(layers: Sequence[LinearWithEpilogue], matmuls: Matmuls, others: Sequence[Match]) -> Iterator[Match]:
    norms = [match for match in others if isinstance(match, NormMatch)]
    return gemv.matches(list(filter(gemv.takes_layer, layers)), matmuls, norms)


PATTERN = Pattern(epilogue.NAME, combine=_find)
# Their matches are found with the other linears.
DEQUANT = Pattern(dequant.NAME)
LOW_RANK = Pattern(adapter.NAME)
