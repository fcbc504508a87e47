"""NVIDIA. The constants come from sweeps in bf16, on an H200 unless noted; sm80 and sm100 borrow them.

The widest tiles fill sm90's registers to the last and spill on the others, so only the `proven` target has them.
"""

import dataclasses
import math

import torch

from vendorfuse.lowering.targets import decode, flash
from vendorfuse.lowering.targets.base import Target, TritonTarget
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
    warps_for,
)

SMALL = 512 * 4096  # elements; up to here latency decides, not bandwidth
SWEPT_CORES = 132  # of an H100 SXM and an H200
_IMITATORS = ("iluvatar", "metax", "zluda")
BYTES_IN_FLIGHT = 64 * 1024  # for each SM, to fill the memory bus: 64 to 96 KiB did best at widths 128 to 8192


def _warps(elements: int, per_thread: int, most: int = 16) -> int:
    return warps_for(elements, 32, per_thread, most)


def _is_imitation(device: torch.device) -> bool:
    """Another vendor's torch may pass for NVIDIA's. Its Triton gives it away or, failing that, the card's name."""
    if any(vendor in torch.cuda.get_device_name(device).lower() for vendor in _IMITATORS):
        return True
    try:
        from vendorfuse.kernels.compat import active_gpu

        gpu = active_gpu()
    except Exception:  # Triton is not installed, or finds no driver. Whatever uses a kernel says so
        return False
    return (gpu.backend, gpu.warp_size) != ("cuda", 32)


@dataclasses.dataclass(frozen=True)
class Nvidia(Target):
    tall_tiles: bool = True  # the Gluon GEMM takes them in a long launch
    widest_row = 16384  # the backward spills past it
    has_tf32 = True
    runs_ptx = True
    fuses_attention = True
    times_decode = True

    @property
    def is_swept(self) -> bool:
        """An H100 PCIe, an H20 and a partition of a card have fewer SMs, and other rates."""
        return self.proven and self.cores == SWEPT_CORES

    def owns(self, device: torch.device) -> bool:
        """Asked after the other vendors that call their devices `cuda`. An Orin's name does not say NVIDIA."""
        if device.type != "cuda" or torch.version.hip:
            return False
        major, _ = torch.cuda.get_device_capability(device)
        family = _family(major)
        return family is not None and self.name == family.name and not _is_imitation(device)

    def fitted_to(self, device: torch.device) -> Target:
        """At 8192x14336x4096, tall tiles save 7% on an H100 and cost 6% on an H200. A GH200 is taken for one."""
        is_h200 = device.type == "cuda" and torch.cuda.is_available() and "H200" in torch.cuda.get_device_name(device)
        return Target.fitted_to(dataclasses.replace(self, tall_tiles=not is_h200), device)

    def reduction(self, problem: Problem, by_columns: bool) -> ReductionPlan:
        """A thread has one vector of accumulators and loads four vectors a step."""
        if by_columns and problem.width >= 64 and not problem.is_at_most(SMALL):
            # One warp needs no barrier, and ptxas batches its loads: 97% at 16384x4096, against 78% with four.
            return reduction_plan(problem, reduction_tile(problem, True, 256, 64, 1), 8, 4096)
        if problem.rows <= 64 and problem.width >= 2**20:  # 8x8388608: 2% more than with four times the splits
            return reduction_plan(problem, Tile(1, 4096, 16, "evict_first"), 2, 512)
        run = 128 if by_columns else 1024
        tile = reduction_tile(problem, by_columns, 1024, run, 4)
        unroll = min(power_of_two(-(-problem.width // tile.block)), 4)
        if unroll < 4 and not problem.is_at_most(SMALL):  # short rows: take more of them instead
            tile = reduction_tile(problem, by_columns, 4096 // unroll, run * 4 // unroll if by_columns else run, 8)
        return reduction_plan(problem, tile, unroll, 16 * self.cores)

    def holds_whole(self, problem: Problem) -> bool:
        spills = problem.width > self.widest_row // 2 and not problem.plain and problem.loads > 4
        return super().holds_whole(problem) and not spills and not self._rereads(problem)

    def _rereads(self, problem: Problem) -> bool:
        """At 16384x8192, a bare forward is 2.5% faster in two passes, the second from the cache."""
        return self.proven and problem.plain and (problem.width, problem.loads) == (8192, 2) and problem.rows >= 4096

    def pointwise(self, problem: Problem) -> Tile:
        elements, warps = 2048, 4 if problem.loads <= 2 else 8
        if problem.is_at_most(SMALL):  # reach every SM
            elements = min(max(power_of_two(problem.rows * problem.width // self.cores), 256), 2048)
            warps = 8 if elements == 2048 else 4
        block = min(power_of_two(problem.width), elements)
        return Tile(elements // block, block, warps, evict=self._evict(problem))

    def norm_forward(self, problem: Problem) -> Tile:
        block = power_of_two(problem.width)
        if block >= 2048 and not self.holds_whole(problem) and not self.proven:
            return Tile(1, 2048, 8)
        if block > self.widest_row and problem.plain:
            # 1024x65536: 2% to 3% more than with half the block, which two fp32 inputs need so as not to spill.
            return Tile(1, 32768 if problem.loads <= 4 else 16384, 32, "evict_first")
        if self._rereads(problem):
            return Tile(1, 4096, 16)
        if not self.holds_whole(problem):
            block = min(block, 8192 if problem.loads <= 24 else 4096)  # or a modulation in fp32 spills
        rows = max(1024 // block, 1)
        # Masked lanes hold registers, so a block that is far from full gives each thread more of it.
        # So do the options: a gate at 262144x128 reaches 94% with 32 values a thread, against 90% with 16.
        per_thread = 16 if (problem.plain and problem.width >= 0.7 * block) or problem.width > block else 32
        # Quantising at 4096x16384: 83% with 32 warps, against 80%.
        warps = 32 if block == self.widest_row and problem.quantises else _warps(rows * block, per_thread)
        if problem.is_at_most(SMALL):
            warps = max(warps, _warps(rows * block, 8, most=8))
        return Tile(rows, block, warps, self._evict(problem))

    def norm_backward(self, problem: Problem) -> BackwardPlan:
        block = power_of_two(problem.width)
        # Past these, a whole row spills.
        is_light = problem.plain and problem.loads <= 10 and self.proven
        widest = 4096 if problem.gated else self.widest_row if is_light else 8192
        if not self.holds_whole(problem) or block > widest:
            return self._backward_in_two_passes(problem)
        if problem.is_at_most(SMALL) and problem.rows <= 512:
            tile = Tile(max(512 // block, 1), block, _warps(max(block, 2048), 16))
            dw_rows = min(power_of_two(problem.rows), 128)
            dw = Tile(dw_rows, min(4096 // dw_rows, 512), tile.warps)
            return BackwardPlan(tile, problem.rows, dw=dw)
        if 512 <= block <= 2048:  # several programs an SM hide the reductions: 89% at 16384x1152, against 72%
            tile, sharing = Tile(2048 // block, block, 4), 4 if problem.loads <= 4 else 3
            return BackwardPlan(tile, sharing * self.cores, min(self._stages(tile, problem, sharing), 4))
        tile = Tile(max(4096 // block, 1), block, 8 if block <= 8192 else 16)
        stages = 1 if block == self.widest_row else self._stages(tile, problem)
        return BackwardPlan(tile, self.cores, stages)

    def rope_forward(self, problem: Problem) -> Tile:
        """88% at 8x1024x16x128; at 1x128x16x128, 8 values a thread are a fifth faster."""
        block = power_of_two(problem.width)
        if not problem.plain:  # it keeps its tables in registers for several heads. Not tuned
            return Tile(1024 // block, block // 2, 4)
        elements, warps = (1024, 4) if problem.is_at_most(SMALL) and block <= 256 else (2048, 2)
        return Tile(elements // block, block // 2, warps)

    def rope_repeats(self, problem: Problem) -> int:
        """As many as leave each SM four programs. Not tuned."""
        return min(max(problem.rows * problem.width // (4 * 1024 * self.cores), 1), 8)

    def rope_backward(self, problem: Problem) -> BackwardPlan:
        """With the forward, 92% at 8x1024x16x128 and 68% at 8x1024x4x256."""
        block = power_of_two(problem.width)
        sharing = 2 if block <= 128 else 1
        whole = Tile(4096 // sharing // block, block, 8 // sharing)
        stages = min(1 + self._room(whole, problem, sharing), 4)
        return BackwardPlan(dataclasses.replace(whole, block=block // 2), sharing * self.cores, stages)

    def matmul(self, product: GemmShape) -> GemmPlan:
        """Not tuned."""
        if product.itemsize == 4:
            return super().matmul(product)
        return GemmPlan(Tile(128, 64 if product.gated else 128, 8, options=(("num_stages", 3),)), 64)

    def few_rows(self, product: GemmShape) -> GemmPlan:
        """Swept over the suite's linears at 1, 8 and 16 rows; and on an H100 over `bench.decode`'s, at up to 64."""
        if product.rows > 16:
            return decode.wide(product, decode.parts_for(product, self.cores), self.cores, self.shared_bytes)
        if product.rows > 1:
            return self._several_rows(product)
        return decode.by_column(product) if product.by_column else self._one_row(product)

    def _one_row(self, product: GemmShape) -> GemmPlan:
        """A thread asks for 128 bytes at once, and a program for whole rows of the weights."""
        whole, weights = power_of_two(product.depth), 1 + product.gated
        if product.passes == 1 and whole > 2048 and (plan := decode.whole_rows(product)):
            return plan  # 9216x3072: 20.4 us with four warps, against 24.6 with eight
        if product.depth < 0.85 * whole and not product.passes:  # shorter steps leave fewer lanes masked off
            if whole > 2048:  # 1152x6912: 5.4 us, against 6.1
                step = min(whole // 4, 2048)
                return GemmPlan(Tile(1, 2048 // step, 4), step)
            if product.width > 16 * self.cores:  # 262144x1152: 135 us, against 165
                return GemmPlan(Tile(1, 16 // weights, 4), min(whole, 128))
        step = min(whole, 32768 // product.itemsize // weights)
        warps = 4 if step * product.itemsize <= 4096 and product.passes <= 1 else 8
        columns = warps * 4096 // product.itemsize // weights // step
        return GemmPlan(Tile(1, max(min(columns, power_of_two(product.width // self.cores), 16), 1), warps), step)

    def _several_rows(self, product: GemmShape) -> GemmPlan:
        """As many columns as leave each SM a program."""
        if product.width >= 48 * self.cores:
            columns, step_bytes, splits, stages = 64, 256, 1, 4
        elif product.width > 16 * self.cores or product.gated:
            columns, step_bytes, splits, stages = 32, 512, 4, 3 if product.gated else 4
        else:
            columns, step_bytes, splits, stages = 16, 1024, 4, 4
        if self.shared_bytes < 160 * 1024:
            step_bytes, stages = step_bytes // 2, 3
        tile = Tile(max(power_of_two(product.rows), 8), columns, 4, options=(("num_stages", stages),))
        return GemmPlan(tile, min(step_bytes // product.itemsize, max(power_of_two(product.depth), 64)), splits)

    def repeats_norm(self, product: GemmShape) -> bool:
        """A launch for the norm takes 2 us. Repeating Gemma3-1B's took 7 us at 8 rows, and 9 in its MLP at one."""
        work = power_of_two(product.depth) * product.passes  # for each row, with the lanes that are masked off
        if product.rows > 1:
            return (
                max(power_of_two(product.rows), 8) * work <= 8192
                and product.width < 48 * self.cores
                and product.rows <= 16
            )
        if product.by_column:
            return not decode.by_column(product).norm_apart
        if product.depth > 2048:  # Gemma2-2B's two norms: 10 us apart, against 13
            return product.passes == 1 and decode.whole_rows(product) is not None
        return work <= 1.5 * product.depth or product.width <= 16 * self.cores

    def decode_candidates(self, product: GemmShape) -> list[GemmPlan]:
        """In the sweeps a third seldom gained 3%."""
        return super().decode_candidates(product)[: 3 if product.bits else 2]

    def decodes_by_rule(self, product: GemmShape) -> bool:
        """From 9 rows on, the best settings change from one shape to the next, and the BLAS is close."""
        is_usual = product.rows <= 8 and product.itemsize == 2 and product.depth % 16 == 0 and not product.by_column
        has_short_wave = product.rows > 1 and not product.gated and 32 < product.width / self.cores < 44  # level
        is_measured = self.is_swept and is_usual and not product.bits
        return is_measured and not has_short_wave and not self.why_few_rows_lose(product)

    def why_few_rows_lose(self, product: GemmShape) -> str | None:
        """A program reads its rows of the weight by itself, where the BLAS would split them among the idle SMs."""
        if product.rows == 1:
            loses = product.depth * (1 - product.width / self.cores) > 16384
        else:  # 1152x6912 is level at 8 rows, and 30% behind at 16
            loses = product.depth * ((1 if product.rows <= 8 else 1.35) - product.width / (16 * self.cores)) > 3700
        return "its weight has too few rows, and too long ones, to keep the card busy" if loses else None

    def attention(self, shape: AttentionShape) -> AttentionPlan:
        """Swept at widths of 64 to 256, alone and inside Llama-3.2-1B, Llama-3.1-8B and Qwen3-0.6B."""
        plan = super().attention(shape)
        if shape.itemsize == 4:
            return plan
        step_bytes, warps, stages, splits = self._attention_steps(shape, plan.tile.rows)
        if self.shared_bytes < 160 * 1024:
            step_bytes = min(step_bytes, 16384)
        block = min(shape.slots_in(step_bytes), 128 if stages > 1 else 32)
        options = {"num_stages": stages}
        if 3 * self.cores < shape.heads <= 4 * self.cores and warps == 4 and shape.rows <= 16 and shape.width <= 128:
            options = {"num_stages": 2, "maxnreg": 128}  # four to an SM are one wave: 68 us at 448 heads, against 83
        tile = Tile(plan.tile.rows, block, warps, options=tuple(options.items()))
        return AttentionPlan(tile, splits, Tile(power_of_two(splits), 16, 1), prefetch=block)

    def _attention_steps(self, shape: AttentionShape, rows: int) -> tuple[int, int, int, int]:
        """The bytes of a step, the warps, the stages and the splits."""
        if shape.tokens == 1:
            # Shared memory comes out of the L1 cache, which the one-row linears around it need for their loads.
            # With two buffers in place of one, Llama-3.1-8B at 1024 keys took 20 us more for each layer.
            splits = min(shape.splits_for(2 * self.cores, rows), 8 if shape.is_short else 32)
            return 32768, 4, 1 if shape.is_short else 2, splits
        if shape.is_short:  # 768 heads of 200 keys: 25 us with small programs, against 30
            return (16384, 2, 2, 1) if shape.heads > 3 * self.cores and rows == 16 else (32768, 4, 3, 1)
        splits = shape.splits_for(self.cores, rows)
        if 0.7 * self.cores <= shape.heads * splits <= self.cores:  # Qwen3-0.6B at batch 8: 4 us a layer faster
            return 65536, 4, 3, splits
        return 32768, 4, 3, shape.splits_for(3 * self.cores, rows)

    def has_tuned_flash(self, shape: flash.FlashShape) -> bool:
        return self.proven and shape.itemsize == 2 and (shape.width <= 128 or not shape.has_terms)

    def flash_forward(self, shape: flash.FlashShape) -> Tile:
        return flash.hopper_forward(shape) if self.has_tuned_flash(shape) else super().flash_forward(shape)

    def flash_backward(self, shape: flash.FlashShape) -> tuple[Tile, Tile]:
        return flash.hopper_backward(shape) if self.has_tuned_flash(shape) else super().flash_backward(shape)

    def column_sums(self, problem: Problem) -> Tile:
        is_squat = problem.width > 4096 or problem.rows <= 64
        return super().column_sums(problem) if is_squat else Tile(256, 8, 4)

    def _backward_in_two_passes(self, problem: Problem) -> BackwardPlan:
        block = min(power_of_two(problem.width), 4096)
        tile = Tile(4096 // block, block, 8)
        programs = max(self.cores // -(-problem.width // block), 1)
        return BackwardPlan(tile, programs, self._stages(tile, problem), dots=Tile(tile.rows, block, 16))

    def _stages(self, tile: Tile, problem: Problem, sharing: int = 1) -> int:
        """All stages but one are tiles on their way into shared memory, for each of the programs sharing an SM."""
        wanted = math.ceil(BYTES_IN_FLIGHT / (sharing * tile.rows * min(tile.block, problem.width) * problem.loads))
        return 1 + min(max(wanted, 2), 4, self._room(tile, problem, sharing))

    def _room(self, tile: Tile, problem: Problem, sharing: int) -> int:
        """How many tiles fit in a program's part of shared memory."""
        scratch = 4 * tile.rows * tile.block  # for the scales, the reduction and a change of layout
        return max((self.shared_bytes // sharing - scratch) // (tile.rows * (tile.block * problem.loads + 8)), 0)

    def _evict(self, problem: Problem) -> str:
        """evict_first gains 3% at 64x4096, and loses 1% at 1x4096 and 3% at 16384x4096."""
        return "evict_first" if problem.is_at_most(SMALL // 2) and not problem.is_at_most(SMALL // 64) else ""


_FP8 = ("float8_e4m3fn", "float8_e5m2")
SM80 = Nvidia("sm80", cores=108, shared_bytes=163 * 1024, offline=TritonTarget("cuda", 80, 32))
SM90 = Nvidia(
    "sm90", cores=132, shared_bytes=227 * 1024, offline=TritonTarget("cuda", 90, 32), converts_to=_FP8, proven=True,
    gluon="hopper", chains_launches=True, has_tma=True, honours_other=True,
)  # fmt: skip
SM100 = Nvidia(
    "sm100", cores=148, shared_bytes=227 * 1024, offline=TritonTarget("cuda", 100, 32), converts_to=_FP8,
    chains_launches=True,
)  # fmt: skip
TARGETS = (SM80, SM90, SM100)


def _family(major: int) -> Nvidia | None:
    """The target whose settings a card of this compute capability takes."""
    return None if major < 8 else {9: SM90, 10: SM100}.get(major, SM80)


def _relative(capability: int, cores: int, shared_kib: int) -> Target:
    """What detection gives on such a card, under a name that stands for the card where there is none to ask."""
    family = _family(capability // 10) or Target("generic")
    offline = TritonTarget("cuda", capability, 32)
    return dataclasses.replace(
        family, name=f"sm{capability}", family=family.name, offline=offline, cores=cores, shared_bytes=shared_kib * 1024
    )


RELATIVES = (
    _relative(70, cores=80, shared_kib=96),  # V100
    _relative(75, cores=40, shared_kib=64),  # T4
    _relative(86, cores=84, shared_kib=99),  # A40
    _relative(87, cores=16, shared_kib=163),  # AGX Orin
    _relative(89, cores=142, shared_kib=99),  # L40S
    _relative(103, cores=148, shared_kib=227),  # B300
    _relative(110, cores=20, shared_kib=227),  # Thor
    _relative(120, cores=170, shared_kib=99),  # RTX 5090
    _relative(121, cores=48, shared_kib=99),  # GB10
)
