"""The blocks of random programs that spell linears with quantized weights, and slips that make look-alikes of them."""

import torch

from tests.generated.linear_blocks import activated, with_residual
from tests.generated.program_blocks import ACTIVATIONS, norm
from tests.support.compare import F32, FP8

GROUP = 16
STORED = {  # with the codes in an element, and their usual size
    "int8": (torch.int8, 1, 64), "uint8": (torch.uint8, 1, 128), "e4m3": (FP8, 1, 1), "e5m2": (torch.float8_e5m2, 1, 1),
    "uint4": (torch.uint8, 2, 8), "int4": (torch.int8, 2, 4), "words": (torch.int32, 8, 8),
}  # fmt: skip


def spelled(p, true, *slips):
    """Now and then one of the slips, which may or may not be another format."""
    if p.one_in(12):
        p.has_slipped = True
        return p.let(*slips)
    return p.let(*true)


def codes(p, kind, n, k):
    dtype, count, _ = STORED[kind]
    if count == 1:
        return p.codes(n, k, dtype=dtype) if p.one_in(2) else p.let(f"{p.codes(k, n, dtype=dtype)}.t()")
    q = p.codes(n, k // count, dtype=dtype)
    if kind == "words":
        shifts = f"torch.arange(0, 32, 4, device={q}.device)"
        true = f"{q}[..., None] >> {shifts} & 15", f"({q}.unsqueeze(2).expand(-1, -1, 8) >> {shifts}.int()) % 16"
        slips = f"{q}[..., None] >> {shifts}.flip(0) & 15", f"{q}[:, None] >> {shifts}[:, None] & 15"
        return p.let(f"{spelled(p, true, *slips, f'({q}[..., None] + 1) >> {shifts} & 15')}.reshape({n}, {k})")
    if kind == "int4":
        low, high = p.let(f"({q} << 4) >> 4", f"(({q} & 15) ^ 8) - 8"), p.let(f"{q} >> 4", f"{q} // 16")
    else:
        low = spelled(p, (f"{q} & 15", f"{q} % 16", f"{q}.bitwise_and(0xF)"), f"{q} & 7", f"{q} % 15")
        high = spelled(p, (f"{q} >> 4", f"{q} // 16", f"({q} & 0xF0) >> 4"), f"{q} >> 3", f"{q}.roll(1, 1) >> 4")
    a, b = (low, high)[:: p.pick(1, -1)]
    true = f"torch.stack([{a}, {b}], -1)", f"torch.cat([{a}[..., None], {b}[..., None]], 2)"
    slips = f"torch.cat([{a}, {b}], -1)", f"torch.stack([{a}, {b}], 1)", f"torch.stack([{a}, {b}])"
    return p.let(f"{spelled(p, true, *slips)}.reshape({n}, {k})")


def by_blocks(p, w, operator, rows, groups, by_column, **options):
    """w combined with a value for each block."""
    n, k = w.shape
    values = p.input(*(rows, groups)[:: -1 if by_column else 1], dtype=w.dtype, plain=True, **options)
    values = p.let(f"{values}.t()") if by_column else values
    blocks = f"{w}.reshape({rows}, {n // rows}, {groups}, {k // groups})"
    true = (
        f"({blocks} {operator} {values}[:, None, :, None]).reshape({n}, {k})",
        f"({w}.reshape({rows}, -1, {groups}, {k // groups}) {operator} {values}.unsqueeze(1).unsqueeze(3))"
        f".reshape({n}, {k})",
    )
    return spelled(
        p, true, f"{w} {operator} {values}.repeat({n // rows}, {k // groups})",
        f"{w} {operator} {values}.repeat_interleave({n // rows}, 0).repeat_interleave({k // groups}, 1)",
        f"({blocks} {operator} {values}.t().reshape({rows}, 1, {groups}, 1)).reshape({n}, {k})",
        f"({w}.reshape(-1, {rows}, {groups}, {k // groups}) {operator} {values}[:, :, None]).reshape({n}, {k})",
        f"({w}.reshape({rows}, -1, {k // groups}, {groups}) {operator} {values}[:, None, None]).reshape({n}, {k})",
        f"({blocks} {operator} {values}[:, None, :, None]).transpose(1, 2).reshape({n}, {k})",
    )  # fmt: skip


def scheme(p):
    """A linear, as a function of its input and its width."""
    kind, zero, scale = p.pick(*STORED), p.pick(None, None, "-", "+"), p.pick("before", "before", "after")
    block_rows, is_grouped, by_column, is_wide = p.pick(1, 1, 1, 4, 0), p.one_in(2), p.one_in(4), p.one_in(3)
    offset = p.pick("", "", " - 8") if kind not in ("e4m3", "e5m2") else ""

    def linear(x, n):
        k, size = x.shape[-1], 1 / (STORED[kind][2] * x.shape[-1] ** 0.5)
        w = p.let(f"{codes(p, kind, n, k)}.to({F32 if is_wide else x.dtype}){offset}")
        if scale == "after":
            y = p.let(f"F.linear({x}, {w}.to({x}.dtype))", f"{x} @ {w}.to({x}.dtype).T")
            s = p.input(*(n,) * bool(block_rows), dtype=x.dtype, plain=True, positive=True, size=size)
            return p.let(f"{y} * {s}", f"{s} * {y}")
        layout = n // (block_rows or n), k // GROUP if is_grouped else 1, by_column
        if zero == "-":
            w = by_blocks(p, w, "-", *layout)
        w = by_blocks(p, w, "*", *layout, positive=True, size=size)
        if zero == "+":
            w = by_blocks(p, w, "+", *layout, size=k**-0.5)
        bias = f", {p.input(n, dtype=x.dtype)}" if p.one_in(3) else ""
        return p.let(f"F.linear({x}, {w}.to({x}.dtype){bias})")

    return linear


def decode_layer(p):
    p.training, p.is_last_block = False, True
    x = p.input(*p.pick((1,), (1, 1), (3, 1), (2, 5), (20,)), p.pick(32, 48, 96), dtype=p.dtype)
    x = norm(p, x) if p.one_in(2) else x
    x = p.cast(x, p.dtype)
    linear, n, start = scheme(p), p.pick(32, 40), p.mark()
    y, form = linear(x, n), p.pick("bare", "add", "activation", "gate", "halves", "beside")
    if form == "add":
        y = with_residual(p, y)
    elif form == "beside":
        p.output((linear if p.one_in(2) else scheme(p))(x, 24))
    elif form != "bare":
        name = p.pick(*ACTIVATIONS[:-1])
        p.most.update([name, "linear+gate"])
        gate, up = p.unpack(f"{y}.chunk(2, -1)") if form == "halves" else (y, form == "gate" and linear(x, n))
        y = activated(p, gate, name, up or None)
    p.output(y)
    p.least.clear()
    p.least["dequant"] += not (p.has_slipped or p.dynamic or p.mark()[:2] != start[:2])
