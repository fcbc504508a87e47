"""The record of the experts of a few tokens, and the layout around their kernels."""

from torch import Tensor

from vendorfuse.lowering.layout import as_matrix, with_dense_rows
from vendorfuse.lowering.op import Autotuning, FusedOp, Search
from vendorfuse.lowering.ops.experts import baseline, plan, samples
from vendorfuse.lowering.ops.experts.config import ExpertsArgs, ExpertsConfig, reference
from vendorfuse.lowering.ops.gemv.config import MAX_ROWS
from vendorfuse.lowering.ops.linear.op import why_tiles_do_not_fit
from vendorfuse.lowering.ops.quantization import as_bytes
from vendorfuse.lowering.runtime.dispatch import register
from vendorfuse.lowering.tag import CompileTag
from vendorfuse.lowering.targets import experts
from vendorfuse.lowering.targets.base import Target
from vendorfuse.torch_compat.sizes import hint

MAX_TOP_K = 32  # the router's loop and the sum are unrolled


def _implementation(args: ExpertsArgs, config: ExpertsConfig, tag: CompileTag) -> list[Tensor]:
    """The weights are never copied."""
    found = {
        name: t.contiguous() for name, t in args._asdict().items() if t is not None and name not in ("x", *args.names)
    }
    found |= {name: as_bytes(getattr(args, name)) for name in args.names if config.quantization_of(name)}
    (y,) = plan.EXPERTS(args._replace(x=as_matrix(with_dense_rows(args.x)), **found), config, tag)
    return [y.view(args.x.shape)]


def _why_unsupported(args: ExpertsArgs, config: ExpertsConfig, target: Target) -> str | None:
    if args.tokens > MAX_ROWS or config.top_k(args) > MAX_TOP_K:
        return f"its kernels are for at most {MAX_ROWS} tokens, with at most {MAX_TOP_K} experts each"
    if any(1 not in map(hint, getattr(args, name).stride()[1:]) for name in args.names):
        return "neither the rows nor the columns of its weights are dense"
    if any(
        config.quantization_of(n) and getattr(args, n).itemsize > 1 and config.shape(args, n).by_column
        for n in args.names
    ):
        return "the words that hold its codes do not lie along its weights' rows"
    if config.shape(args, "down").width != hint(args.x.shape[-1]):
        return "its result is not as wide as its input"
    if args.up is not None and config.shape(args, "up") != config.shape(args, "gate"):
        return "its gate and its up projection differ in size or in layout"
    return why_tiles_do_not_fit(args, config, target)


def _why_never(args: ExpertsArgs, config: ExpertsConfig) -> str | None:
    """A timing's sample has fewer experts than the model, and dense weights."""
    if config.grouped and args.tokens * config.top_k(args) > args.choices:
        return "its tokens choose each expert more than once, and a grouped GEMM reads it only once"
    weights = [getattr(args, name) for name in args.names]
    starts = [hint(n) * w.itemsize for w in weights for n in (w.storage_offset(), *w.stride()) if hint(n) != 1]
    if any(start % 16 for start in starts):
        return "its weights' rows do not start at multiples of 16 bytes, so its loads would be narrow"
    return None


EXPERTS = register(
    FusedOp(
        name="experts",
        kernel="experts_decode",
        args=ExpertsArgs,
        config=ExpertsConfig,
        reference=reference,
        implementation=_implementation,
        kernel_ops=(plan.EXPERTS,),
        why_unsupported=_why_unsupported,
        estimate=lambda args, config, target, trains: "its kernels must first win a timing on the card",
        autotuning=Autotuning(
            baseline.by_inductor,
            on_proven_targets=False,
            search=Search(
                _why_never,
                has_rule=lambda args, config, target: False,
                sample=samples.for_timing,
                candidates=lambda sample, target: [{"candidate": i} for i in range(experts.CANDIDATES)],
                by_vectors=True,
            ),
        ),
        self_check_samples=samples.for_self_check,
        examples=samples.examples,
    )
)
