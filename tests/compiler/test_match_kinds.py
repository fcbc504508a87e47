"""A match that writes, takes an index, a mask and packed values, and is replaced by torch's own ops."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import vendorfuse
from tests.support.compare import DEVICE, build, check, rand
from tests.support.observe import lowered, without_inductor
from vendorfuse.compiler import patterns
from vendorfuse.compiler.ir.walk import walk_back
from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.lowering.args import Float, Index, Mask, Weight, Written
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.op import OPS, FusedOp
from vendorfuse.lowering.runtime.dispatch import register


class Args(NamedTuple):
    scale: Float
    quantized: Weight
    table: Written
    rows: Index
    mask: Mask


@dataclass(frozen=True)
class StoreAndSumConfig(OpConfig):
    pass


CALLS = []


def reference(args, config):
    CALLS.append(args)
    args.table[args.rows] = args.quantized * args.scale
    return [args.mask.float() @ args.table]


def match(total):
    _, product, write = walk_back(total, lambda value: value.op != "index_copy")
    table, rows, source = write.operands
    args = Args(source.operands[1], source.operands[0], table, rows, product.operands[1].operands[0])
    return Match(("store_and_sum",), StoreAndSumConfig(), args, write, total, writes=(write,))


OP = register(FusedOp(name="store_and_sum", kernel="mv", args=Args, config=StoreAndSumConfig, reference=reference))
del OPS[StoreAndSumConfig]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(OPS, StoreAndSumConfig, OP)
    monkeypatch.setattr(patterns, "PATTERNS", [Pattern("store_and_sum", anchors=("sum",), match=match)])
    CALLS.clear()


def inputs():
    quantized = torch.arange(-8, 8, dtype=torch.int8, device=DEVICE).view(2, 8)
    return rand(2, 1), quantized, rand(5, 8), torch.tensor([3, 0], device=DEVICE), rand(5) > -0.5


def plain(scale, quantized, table, rows, mask):
    table.index_copy_(0, rows, quantized * scale)
    return (table * mask[:, None]).sum(0)


def read_afterwards(scale, quantized, table, rows, mask):
    view = table[3]
    return plain(scale, quantized, table, rows, mask), table + 1, view * 2


def read_between(scale, quantized, table, rows, mask):
    table.index_copy_(0, rows, quantized * scale)
    seen = table[3] * 2
    return (table * mask[:, None]).sum(0), seen


def source_read_elsewhere(scale, quantized, table, rows, mask):
    source = quantized * scale
    table.index_copy_(0, rows, source)
    return (table * mask[:, None]).sum(0), source


def step_read_elsewhere(scale, quantized, table, rows, mask):
    table.index_copy_(0, rows, quantized * scale)
    product = table * mask[:, None]
    return product.sum(0), product


def index_changed_between(scale, quantized, table, rows, mask):
    table.index_copy_(0, rows, quantized * scale)
    rows += 1
    return (table * mask[:, None]).sum(0)


@pytest.mark.parametrize(
    ("fn", "compiler"),
    [
        (plain, without_inductor),
        (read_afterwards, without_inductor),
        (read_afterwards, build),
        (index_changed_between, without_inductor),
        (source_read_elsewhere, without_inductor),
    ],
)
def test_the_op_makes_the_write(fn, compiler):
    with vendorfuse.record() as report, torch._functorch.config.patch(enable_autograd_cache=False):
        check(fn, *inputs(), compiled=compiler(fn))
    assert lowered(report) == ["store_and_sum"] and CALLS, report


@pytest.mark.parametrize(
    ("fn", "reason"), [(read_between, "is used before the op could stand"), (step_read_elsewhere, "another reader")]
)
def test_a_write_that_cannot_move_is_declined(fn, reason):
    with vendorfuse.record() as report:
        check(fn, *inputs(), compiled=without_inductor(fn))
    assert not CALLS and reason in report.sites[0].reason, report


def test_a_write_that_autograd_must_record_is_declined():
    def fn(scale, quantized, table, rows, mask):
        return plain(scale, quantized, table.clone(), rows, mask)

    with vendorfuse.record() as report:
        check(fn, *inputs(), grad=(0,), compiled=without_inductor(fn))
    assert not CALLS and "autograd" in report.sites[0].reason, report
