"""The products of an adapter that read a large matrix, and how float32 adapters reach the tensor cores."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vendorfuse.lowering.args import Float
from vendorfuse.lowering.config import OpConfig, dtype_name, named_dtype
from vendorfuse.lowering.layout import cdiv
from vendorfuse.lowering.runtime.kernel_op import KernelOp
from vendorfuse.lowering.runtime.plan import Plan, launch_tiles
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.targets.plans import GemmPlan, GemmShape
from vendorfuse.torch_compat.sizes import hint


class _Args(NamedTuple):
    x: Float
    narrow: Float  # terms x depth x rank


@dataclass(frozen=True)
class NarrowProductConfig(OpConfig):
    dtype: str
    scale: float = 1.0
    parts: int = 1


def as_bfloat16(values: Tensor, count: int) -> list[Tensor]:
    """Terms that add up to float32 values: to 16 bits with two, and exactly with three.

    They are cut off by a mask, as Inductor drops a cast there and back.
    """
    terms = []
    for _ in range(count - 1):
        terms.append((values.view(torch.int32) & -(2**16)).view(torch.float32))
        values = torch.where(values.isfinite(), values - terms[-1], 0)
    return [term.bfloat16() for term in (*terms, values)]


def narrow_product(x: Tensor, narrow: Tensor, scale: float, tag: CompileTag) -> Tensor:
    """scale * x @ narrow, in the dtype of `narrow`. That is x's own, or float32 beside bfloat16."""
    terms = narrow[None] if narrow.dtype == x.dtype else torch.stack(as_bfloat16(narrow, 3))
    parts = _settings(_Args(x, terms), tag.target_on(x.device)).parts
    config = NarrowProductConfig(dtype_name(narrow.dtype if parts == 1 else torch.float32), scale, parts)
    (sums,) = PRODUCT(_Args(x, terms), config, tag)
    return sums[0] if parts == 1 else sums.sum(0).to(narrow.dtype)


def _settings(args: _Args, target: Target) -> GemmPlan:
    terms, depth, rank = map(hint, args.narrow.shape)
    return target.narrow_product(GemmShape(hint(args.x.shape[0]), rank, depth, args.x.itemsize), terms)


def _allocate(args: _Args, config: NarrowProductConfig) -> list[Tensor]:
    shape = config.parts, args.x.shape[0], args.narrow.shape[-1]
    return [args.x.new_empty(shape, dtype=named_dtype(config.dtype, args.x.dtype))]


def _plan(args: _Args, config: NarrowProductConfig, results: list[Tensor], target: Target) -> Plan:
    from vendorfuse.kernels.linear.low_rank import low_rank_product

    (x, narrow), settings = args, _settings(args, target)
    terms, rank = hint(narrow.shape[0]), hint(narrow.shape[-1])
    tiles = cdiv(x.shape[0], settings.tile.rows) * cdiv(rank, settings.tile.block) * config.parts
    return [
        launch_tiles(
            low_rank_product, tiles, settings.tile, x, narrow, *results, *x.shape, *x.stride(), *narrow.stride(),
            RANK=rank, TERMS=terms, PARTS=config.parts, SCALE=config.scale, ZERO_MASKED=not target.honours_other,
            DEPTH_BLOCK=settings.depth,
        )
    ]  # fmt: skip


def _reference(args: _Args, config: NarrowProductConfig) -> list[Tensor]:
    whole = args.x.float() @ args.narrow.float().sum(0) * config.scale
    return [torch.nn.functional.pad(whole[None], (0, 0, 0, 0, 0, config.parts - 1))]


PRODUCT = KernelOp(name="low_rank_product", args=_Args, allocate=_allocate, plan=_plan, reference=_reference)
