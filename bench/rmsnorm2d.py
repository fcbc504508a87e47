"""Composable Kernel's rmsnorm2d example, with its flags and defaults, on our row kernel.

Unlike that example, int8 rounds to nearest, fp8 is e4m3fn, and rows of any length take every option.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).parents[1])

from bench import timing
from vendorfuse.compiler.options import parse
from vendorfuse.lowering import targets
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.ops.norm import quant
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.ops.norm.plan import forward_launch
from vendorfuse.lowering.runtime import availability

SCHEMA_VERSION = 1
FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
SWITCH = (0, 1)
FLAGS = {
    "m": (3328, None, "rows"),
    "n": (4096, None, "columns"),
    "x_stride": (-1, None, "row stride of x; -1 for n"),
    "xr_stride": (-1, None, "of the residual"),
    "y_stride": (-1, None, "of the result"),
    "yr_stride": (-1, None, "of the stored sum"),
    "e": (1e-5, None, "eps"),
    "save_rms": (0, SWITCH, "store each row's inverse rms"),
    "save_unquant": (0, SWITCH, "store the result before smoothing and quantising"),
    "v": (1, SWITCH, "validate against float64"),
    "kname": (1, SWITCH, "print the kernel's name"),
    "prec_i": ("fp16", FLOATS, "type of the inputs"),
    "prec_o": ("auto", ["auto", *FLOATS, *CODES], "of the result; auto for the inputs'"),
    "prec_sm": ("auto", ["auto", *FLOATS], "of the smoothing scales; auto for fp32"),
    "prec_sy": ("auto", ["auto", *FLOATS], "of the rows' scales; auto for fp32"),
    "fadd": (0, (0, 1, 2), "1: add the residual and store the sum; 2: only add it"),
    "fquant": (0, (0, 1, 2), "1: smooth, then quantise each row; 2: only quantise"),
    "warmup": (5, None, "untimed launches"),
    "repeat": (20, None, "timed launches"),
    "s": (0, SWITCH, "round before the weight, as T5 does"),
    "json": (0, SWITCH, "write the results to -jsonfile"),
    "jsonfile": ("rmsnorm2d_fwd.json", None, "where"),
}
PADDING = 7  # between the rows of a result; it must stay


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.rmsnorm2d", description=__doc__, allow_abbrev=False)
    for name, (default, choices, text) in FLAGS.items():
        parser.add_argument(
            f"-{name}", type=type(default), default=default, choices=choices, help=f"{text} ({default})"
        )
    flags = parser.parse_args(argv)
    if min(flags.m, flags.n, flags.repeat) < 1:
        parser.error("-m, -n and -repeat must be at least 1")
    for name in ("x_stride", "xr_stride", "y_stride", "yr_stride"):
        if getattr(flags, name) < 0:
            setattr(flags, name, flags.n)
        elif getattr(flags, name) < flags.n:
            parser.error(f"-{name} {getattr(flags, name)} is less than -n {flags.n}")
    if bool(flags.fquant) != (flags.prec_o in CODES):
        parser.error("-fquant and a -prec_o of int8 or fp8 go together")
    if flags.save_unquant and not flags.fquant:
        parser.error("-save_unquant needs -fquant")
    flags.target = targets.choose(parse(None).target, _device())
    if reason := availability.why_not_runnable(flags.target, _device()) or (
        not flags.target.device_type and "no target"
    ):
        parser.error(f"it needs a GPU, or TRITON_INTERPRET=1 with VENDORFUSE_TARGET=sm90: {reason}")
    return flags


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _problem(flags: argparse.Namespace) -> tuple[dict[str, Tensor], NormArgs, NormConfig]:
    """The outputs, with their padding, the arguments and the config."""
    dtype, m, n, device = FLOATS[flags.prec_i], flags.m, flags.n, _device()

    def uniform(*shape: int, limit: float = 0.5, dtype: torch.dtype = dtype) -> Tensor:
        return ((torch.rand(shape, device=device) * 2 - 1) * limit).to(dtype)[..., :n]

    args = NormArgs(
        uniform(m, flags.x_stride), uniform(m, flags.xr_stride) if flags.fadd else None, weight=uniform(n), eps=flags.e,
        smooth=uniform(n, limit=1, dtype=FLOATS.get(flags.prec_sm, torch.float32)) if flags.fquant == 1 else None,
    )  # fmt: skip
    points = [point for point, wanted in (("sum", flags.fadd), ("partial", flags.s)) if wanted and dtype.itemsize == 2]
    config = NormConfig(
        dtype_name(FLOATS.get(flags.prec_o, dtype)), roundings=tuple((point, dtype_name(dtype)) for point in points),
        sum_dtype=dtype_name(dtype) if flags.fadd == 1 else None,
        scale_dtype=dtype_name(dtype) if flags.save_rms else None,
        quant=quant.to_nearest(CODES[flags.prec_o], True, 0, bool(flags.save_unquant)) if flags.fquant else None,
    )  # fmt: skip
    layouts = {
        "y": (flags.y_stride, FLOATS.get(flags.prec_o, dtype)), "sum": (flags.yr_stride, dtype), "scale": (1, dtype),
        "quantized": (flags.y_stride, torch.int8), "quant_scale": (1, FLOATS.get(flags.prec_sy, torch.float32)),
    }  # fmt: skip
    outputs = {k: torch.full((m, layouts[k][0]), PADDING, dtype=layouts[k][1], device=device) for k in config.results}
    return outputs, args, config


def _wrong(outputs: dict[str, Tensor], args: NormArgs, flags: argparse.Namespace) -> list[str]:
    """The outputs that miss float64 by more than their roundings explain, or whose padding was written."""
    dtype, h = args.x.dtype, args.x.double()
    h = (h + args.residual).to(dtype).double() if flags.fadd else h
    scale = (h.square().mean(-1, keepdim=True) + flags.e).rsqrt()
    y = h * scale * args.weight
    exact = {"y": y, "sum": h, "scale": scale}
    relative = 1e-5 + flags.s * torch.finfo(dtype).eps / 2
    if flags.fquant:
        smoothed, codes = y if args.smooth is None else y * args.smooth, CODES[flags.prec_o]
        exact["quant_scale"] = smoothed.abs().amax(-1, keepdim=True) / quant.saturation(codes)[1][1]
        exact["quantized"] = smoothed / exact["quant_scale"]

    def is_right(name: str, output: Tensor) -> bool:
        got = output[:, : flags.n].view(codes if name == "quantized" else output.dtype)
        info = torch.finfo(got.dtype) if got.is_floating_point() else None
        ulp = info.eps * exact[name].abs().clamp(min=info.tiny) if info else 1
        allowed = 0.51 * ulp + 2 * relative * exact[name].abs() + flags.s * torch.finfo(dtype).tiny
        return bool(((got.double() - exact[name]).abs() <= allowed).all() and (output[:, flags.n :] == PADDING).all())

    return [name for name, output in outputs.items() if not is_right(name, output)]


def _time_us(launch: Callable[[], None], flags: argparse.Namespace) -> float:
    """As the example does: back to back on one set of buffers, which the cache may hold. Host time is left out."""
    for _ in range(flags.warmup):
        launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(flags.repeat):
            launch()
    return statistics.median(timing.replay_us(graph, replays=1) for _ in range(timing.ROUNDS)) / flags.repeat


def main(argv: list[str] | None = None) -> int:
    flags = _parse(argv)
    outputs, args, config = _problem(flags)

    from vendorfuse.lowering.runtime import eager  # needs Triton, which `_parse` has checked

    def launch() -> None:
        eager.launch(forward_launch(args, config, outputs, flags.target, flags.y_stride, flags.yr_stride))

    launch()
    wrong = _wrong(outputs, args, flags) if flags.v else None
    tensors = [arg for arg in args if isinstance(arg, Tensor)] + [output[:, : flags.n] for output in outputs.values()]
    time_us = _time_us(launch, flags) if args.x.is_cuda and not availability.interpreting() else None
    gb_per_s = time_us and sum(tensor.nbytes for tensor in tensors) / time_us / 1e3

    parts = [f"[{flags.prec_i}] m:{flags.m}, n:{flags.n}"]
    if flags.kname:
        parts.append(f"{op_of(config).kernel} for {flags.target.name}")
    parts += [f"{time_us:.2f} us, {gb_per_s:.0f} GB/s" if time_us else "not timed under the interpreter"]
    if wrong is not None:
        parts.append(f"valid: n ({', '.join(wrong)})" if wrong else "valid: y")
    print(", ".join(parts))
    if flags.json:
        results = {"time_us": time_us, "gb_per_s": gb_per_s, "valid": None if wrong is None else not wrong}
        fields = {"schema_version": SCHEMA_VERSION, **vars(flags), "target": flags.target.name, **results}
        Path(flags.jsonfile).write_text(json.dumps(fields, indent=1) + "\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
