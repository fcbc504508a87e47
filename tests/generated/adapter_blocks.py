"""Linears with low-rank adapters, and their look-alikes."""

from tests.generated.linear_blocks import activated
from tests.generated.program_blocks import ACTIVATIONS
from tests.support.compare import F32


def scheme(p):
    """An adapted linear, as a function of its input and its width."""
    rank, scale, is_wide = p.pick(4, 8, 12), p.pick(2, 0.5, 1.5, 1), p.one_in(2)
    slip = p.pick(*[None] * 8, "relu", "minus", "dropout", "bias", "kept")

    def linear(x, n):
        k, dtype = x.shape[-1], F32 if is_wide else x.dtype
        w = p.input(n, k, dtype=x.dtype, depth=k, trained=p.one_in(3))
        a, b = p.input(rank, k, dtype=dtype, depth=k), p.input(n, rank, dtype=dtype, depth=rank * scale**2)
        bias = f", {p.input(n, dtype=x.dtype)}" if p.one_in(3) else ""
        y, own = p.let(f"F.linear({x}, {w}{bias})"), p.let(f"{x}.to({a}.dtype)")
        own = p.let(f"{own} * ({own} > -1) / 0.9") if slip == "dropout" else own
        h = p.let(f"F.linear({own}, {a})", f"{own} @ {a}.T")
        if slip == "relu":
            h = p.let(f"{h}.relu()")
            p.most.update(["linear+relu"])
        term = p.let(f"F.linear({h}, {b}{f', {b}[:, 0]' if slip == 'bias' else ''})")
        if slip == "kept":
            p.output(p.pick(y, h, term))
        if slip == "minus":
            return p.let(f"({y} - {term} * {scale}).to({y}.dtype)")
        total = p.let(
            f"{y} + {term} * {scale}", f"{term} / {1 / scale} + {y}", f"torch.add({y}, {term}, alpha={scale})"
        )
        return p.let(f"{total}.to({y}.dtype)")

    return linear


def adapted_layer(p):
    p.is_last_block = True
    x = p.input(*p.pick((1,), (3, 1), (2, 5), (2, 35), (70,)), p.pick(32, 48), dtype=p.dtype)
    x = p.let(f"F.rms_norm({x}, ({x.shape[-1]},), eps=1e-5)") if p.one_in(2) else x
    p.most.update(["rms_norm"])
    linear, n = scheme(p), p.pick(32, 40)
    y, form = linear(x, n), p.pick("bare", "add", "activation", "gate", "beside")
    other = linear if p.one_in(2) else scheme(p)
    if form == "add":
        y = p.let(f"{p.input(*y.shape, dtype=y.dtype)} + {y}")
    elif form == "beside":
        p.output(other(x, 24))
    elif form != "bare":
        name = p.pick(*ACTIVATIONS[:-1])
        p.most.update([name, "linear+gate"])
        y = activated(p, y, name, other(x, n) if form == "gate" else None)
    p.output(y)
    p.least.clear()
