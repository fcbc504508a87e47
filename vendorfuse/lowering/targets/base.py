"""A target turns a problem's size into launch settings. This one is `generic`: modest and portable."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from vendorfuse.lowering.targets import decode, experts, flash, low_rank
from vendorfuse.lowering.targets.plans import (
    AttentionPlan,
    AttentionShape,
    BackwardPlan,
    GemmPlan,
    GemmShape,
    Problem,
    ReductionPlan,
    Tile,
    power_of_two,
    reduction_plan,
    reduction_tile,
)
from vendorfuse.torch_compat.sizes import Size


class TritonTarget(NamedTuple):
    backend: str  # "cuda" or "hip"
    arch: int | str
    warp_size: int


@dataclass(frozen=True)
class Target:
    name: str
    device_type: str | None = "cuda"  # None if there are no kernels
    cores: int = 64
    shared_bytes: int = 64 * 1024
    offline: TritonTarget | None = None  # if upstream Triton compiles for it without the device
    converts_to: tuple[str, ...] = ()  # the fp8 types that it has an instruction for
    fp8: torch.dtype = torch.float8_e4m3fn  # the flavour of e4m3 that its matmuls take
    proven: bool = False  # it has run on its own hardware; else each kernel is checked before its first use
    gluon: str | None = None  # the module of `lowering/ops/linear` that launches a GEMM of its own
    chains_launches: bool = False  # it has programmatic dependent launch
    family: str | None = None  # the name that detection gives its device, if that is not its own
    l2_bytes: int = 64 * 2**20
    has_tma: bool = False  # plain Triton's loads of whole tiles through descriptors are faster on it
    honours_other: bool = False  # a masked-off load is known to give its `other`; else the kernels zero it again
    has_tf32: ClassVar[bool] = False
    runs_ptx: ClassVar[bool] = False  # NVIDIA's assembly
    widest_row: ClassVar[int] = 4096  # that a program keeps in registers
    most_warps: ClassVar[int] = 32
    most_programs: ClassVar[int] = 2**31 - 1
    byte_run: ClassVar[int] = 0  # if set, the most columns that it casts to int8 at once
    divides_unsigned: ClassVar[bool] = True
    norms_strided_rows: ClassVar[bool] = True  # else rows whose elements lie apart are copied first
    masks_safely: ClassVar[bool] = True  # a masked-off address never faults
    has_inductor: ClassVar[bool] = True
    fuses_attention: ClassVar[bool] = False  # by default
    times_decode: ClassVar[bool] = False  # its decode linears are timed on the card by default, as CUDA graphs

    @property
    def is_swept(self) -> bool:
        """Whether its rules for linears were measured on a card like this one."""
        return self.proven

    def owns(self, device: torch.device) -> bool:
        """Whether this is the target for that accelerator."""
        return False

    def fitted_to(self, device: torch.device) -> "Target":
        """With the limits of this device, which is the vendor's own."""
        if device.type != "cuda" or not torch.cuda.is_available():
            return self
        found = torch.cuda.get_device_properties(device)
        shared_bytes = min(self.shared_bytes, getattr(found, "shared_memory_per_block_optin", self.shared_bytes))
        l2_bytes = getattr(found, "L2_cache_size", self.l2_bytes)
        return dataclasses.replace(
            self, cores=found.multi_processor_count, shared_bytes=shared_bytes, l2_bytes=l2_bytes
        )

    def why_too_many(self, rows: Size, groups: int = 1, held: Size = 1) -> str | None:
        """Why it cannot reduce this many rows in each group, where a tile must hold `held` columns at once."""
        return None

    def holds_whole(self, problem: Problem) -> bool:
        """Whether a program keeps whole rows in registers, at every size that the problem may take."""
        return problem.fixed_width and problem.width <= self.widest_row

    def reduction(self, problem: Problem, by_columns: bool) -> ReductionPlan:
        """One number from each row. `by_columns` says that neighbours in memory belong to different rows."""
        tile = reduction_tile(problem, by_columns, 2048, 64 if by_columns else 2048, 4)
        return reduction_plan(problem, tile, 1, 4 * self.cores)

    def reduction_backward(self, problem: Problem, by_columns: bool) -> Tile:
        return reduction_tile(problem, by_columns, 2048, 128 if by_columns else 2048, 4)

    def pointwise(self, problem: Problem) -> Tile:
        block = min(power_of_two(problem.width), 1024)
        return Tile(1024 // block, block, 4)

    def norm_forward(self, problem: Problem) -> Tile:
        block = min(power_of_two(problem.width), self.widest_row)
        return Tile(max(1024 // block, 1), block, 4 if block <= 2048 else 8)

    def norm_backward(self, problem: Problem) -> BackwardPlan:
        tile = self.norm_forward(problem)
        return BackwardPlan(tile, 2 * self.cores, dots=None if self.holds_whole(problem) else tile)

    def rope_forward(self, problem: Problem) -> Tile:
        """For heads of this width. A tile holds them whole, as its block is for one half of each."""
        block = power_of_two(problem.width)
        return Tile(max(1024 // block, 1), block // 2, 4)

    def rope_repeats(self, problem: Problem) -> int:
        """The most heads that a program turns, one after another, with one load of their tables."""
        return 1

    def rope_backward(self, problem: Problem) -> BackwardPlan:
        return BackwardPlan(self.rope_forward(problem), 4 * self.cores)

    def matmul(self, product: GemmShape) -> GemmPlan:
        """For the plain GEMM."""
        return GemmPlan(Tile(64, 64, 4), 128 // product.itemsize)

    def few_rows(self, product: GemmShape) -> GemmPlan:
        """For 1 to 64 rows. One row is multiplied elementwise, and more as a matrix of at least 16."""
        if product.rows > 1:
            return GemmPlan(Tile(max(power_of_two(product.rows), 16), 16, 4), 128 if product.rows <= 16 else 64)
        if product.by_column:
            return GemmPlan(Tile(1, 16, 4), min(power_of_two(product.depth), 64))
        step = 256 if product.bits else 512  # a gated int4 tile of 512 overflows Ascend's buffer
        return GemmPlan(Tile(1, 4, 4), min(power_of_two(product.depth), step))

    def repeats_norm(self, product: GemmShape) -> bool:
        """Whether each program of `few_rows` computes the norm for itself. If not, that has a launch of its own."""
        return product.rows <= 16

    def decode_candidates(self, product: GemmShape) -> list[GemmPlan]:
        """The settings of `few_rows`, and then those that are worth timing against them. Each costs a build."""
        if product.bits and self.times_decode:
            return decode.quantized(product, self.cores, self.shared_bytes)
        is_apart = bool(product.passes) and not self.repeats_norm(product)
        first = self.few_rows(dataclasses.replace(product, passes=0) if is_apart else product)
        if first.tile.rows < product.rows:  # an override that was written for 16 rows would lose the others
            first = dataclasses.replace(first, tile=dataclasses.replace(first.tile, rows=power_of_two(product.rows)))
        others = decode.alternatives(product, self.cores, self.shared_bytes)
        others.sort(key=lambda plan: plan.norm_apart == is_apart)  # the other place for the norm differs most
        return list(dict.fromkeys([dataclasses.replace(first, norm_apart=is_apart), *others]))

    def decodes_by_rule(self, product: GemmShape) -> bool:
        """Whether the first candidate has been measured to beat the vendor's BLAS, on this card and at such a shape."""
        return False

    def why_few_rows_lose(self, product: GemmShape) -> str | None:
        """To the vendor's BLAS. Asked only of a proven target."""
        return "its kernel has not been timed"

    def attention(self, shape: AttentionShape) -> AttentionPlan:
        """For a few new tokens."""
        rows = 16 if shape.width > 128 else min(max(power_of_two(shape.rows), 16), 32)
        tile = Tile(rows, min(shape.slots_in(16384), 64), 4, options=(("num_stages", 2),))
        splits = 1 if shape.is_short else shape.splits_for(2 * self.cores, rows)
        return AttentionPlan(tile, splits, Tile(power_of_two(splits), 32, 4))

    def has_tuned_flash(self, shape: flash.FlashShape) -> bool:
        """Whether `flash_forward` and `flash_backward` were measured on this card for such heads."""
        return False

    def flash_forward(self, shape: flash.FlashShape) -> Tile:
        """For attention of many queries: queries by keys."""
        return flash.modest_forward(shape)

    def flash_backward(self, shape: flash.FlashShape) -> tuple[Tile, Tile]:
        """Queries by keys for the gradient of q, and keys by queries for the others."""
        return flash.modest_backward(shape)

    def experts_router(self, choices: int) -> Tile:
        """With one warp, its reductions need no barrier."""
        tile = self.pointwise(Problem(1, choices, True, True, loads=4))
        return dataclasses.replace(tile, rows=1, block=power_of_two(choices), warps=tile.warps and 1)

    def experts_product(self, product: GemmShape, candidate: int) -> GemmPlan:
        """For one pair of a token and an expert. The block is even, as the columns of a gate may come in twos."""
        if self.times_decode:
            return experts.product(product, candidate)
        plan = self.few_rows(product)
        return GemmPlan(dataclasses.replace(plan.tile, block=max(plan.tile.block, 2)), max(plan.depth, 2))

    def narrow_product(self, product: GemmShape, terms: int) -> GemmPlan:
        """For a large matrix times an adapter's, which is split into so many bfloat16 terms."""
        if self.times_decode:  # only such cards time adapters by default
            return low_rank.product(product, terms, self.cores, self.shared_bytes)
        plan, block = self.matmul(product), min(max(power_of_two(product.width), 16), 32)
        return dataclasses.replace(plan, tile=dataclasses.replace(plan.tile, rows=32, block=block))

    def column_sums(self, problem: Problem) -> Tile:
        rows = min(power_of_two(problem.rows), 64)
        return Tile(rows, 2048 // rows, 4)
