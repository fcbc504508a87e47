"""The blocks of diffusion transformers and of encoders whose stream is transposed."""

from tests.generated.program_blocks import claim, narrowed, norm, product, rows, viewed
from tests.support.compare import F32


def vectors(p, x):
    """A function that gives a gate, a scale or a shift for x, each for a sample or a token."""
    *leading, width = x.shape
    shape = p.pick(*[(leading[0], *[1] * (len(leading) - 1))] * 3, leading, [1] * len(leading), leading[1:])
    if p.one_in(2):
        return lambda: p.input(*shape, width)
    table, pieces = p.input(*shape, 6 * width), iter(range(6))
    return lambda: p.let(f"{table}.chunk(6, -1)[{next(pieces)}]")


def gated_add(p, x, vector):
    branch = product(p, p.input(*x.shape), vector())
    return narrowed(p, p.let(f"{x} + {branch}", f"{branch} + {x}", f"({branch} * 1).add_({x})"), odds=4)


def modulation(p, n, vector):
    scale, shift = (p.cast(v, F32) if p.one_in(6) else v for v in (vector(), vector()))
    if p.one_in(8):
        return narrowed(p, p.let(f"{n} + {n} * {scale} + {shift}", f"torch.addcmul({n}, {n}, {scale}) + {shift}"))
    gain = p.let(f"1 + {scale}", f"{scale} + 1.0", f"{scale}.add(1)")
    if p.one_in(6):
        return narrowed(p, p.let(f"torch.addcmul({shift}, {n}, {gain})"))
    y = product(p, n, gain)
    return narrowed(p, p.let(f"{y} + {shift}", f"{shift} + {y}", f"{y}.clone().add_({shift})", f"{y} - {shift}"))


def modulated_norm(p, x):
    vector = vectors(p, x)
    for _ in range(p.pick(0, 1, 1, 2)):
        x = gated_add(p, x, vector)
    if p.one_in(2):
        p.output(x)
    n = norm(p, viewed(p, x) if p.one_in(8) else x)
    vector = vector if n.shape == x.shape else vectors(p, n)
    if p.one_in(4):
        p.output(modulation(p, n, vector))
        return modulation(p, n, vector)
    # A written-out norm takes a scale that all rows share for its weight.
    with claim(p, *["modulation"] * (rows(x) > 1 and "F.layer_norm" in p.lines[-1])):
        return modulation(p, n, vector)


def transposed_stream(p, shape):
    stream = p.let(f"{p.input(*shape[:-2], shape[-1], shape[-2], plain=True)}.mT")
    for _ in range(p.pick(2, 3)):
        if p.one_in(3):
            stream = gated_add(p, stream, vectors(p, stream))
        else:
            stream = p.let(f"{stream} + {p.input(*shape)}", f"{stream} + 0.5 * {p.input(*shape)}")
        if p.one_in(4):
            stream = p.let(f"{stream}.clone()")
        y = p.let(f"F.layer_norm({stream}, {shape[-1:]})")
        p.most["layer_norm"] += 1
        p.output(modulation(p, y, vectors(p, y)) if p.one_in(3) else y)
    return stream
