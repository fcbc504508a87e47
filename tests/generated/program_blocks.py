"""The blocks of random programs: functions from a tensor to a tensor. Those of linears are in `linear_blocks.py`.

A block picks among spellings with `p.let`, and says with `claim` what the matcher must find in it.
"""

import contextlib
import math

from tests.support.compare import F32

# Besides the patterns, a block may claim these parts of a `linear` site. `test_generated.parts` reads them off a match.
ACTIVATIONS = ("linear+silu", "linear+gelu", "linear+gelu_tanh", "linear+relu", "linear+quick_gelu")
LINEAR_PARTS = (*ACTIVATIONS, "linear+gate", "linear+down", "linear+add", "norm+linear")

# These give way to a reader, and to the next match.
EXTENSIONS = ("add", "gate", "rope", "cat", "quant", "modulation", *LINEAR_PARTS)
WIDTHS = (32, 64, 48, 37)


@contextlib.contextmanager
def claim(p, *patterns, since=None):
    """The block spells these patterns. They must be found, unless something is overwritten on the way."""
    reads, writes, start = since or p.mark()
    yield
    inside = {f"v{line}{part}" for line in range(start, len(p.lines) - 1) for part in ("", "a", "b")}
    for pattern in patterns:
        p.most[pattern] += 1
        is_whole = p.writes == writes and (pattern not in EXTENSIONS or p.reads == reads)
        p.least[pattern] += is_whole
        p.insides += [(pattern, inside)] * (is_whole and pattern in EXTENSIONS)


def widened(p, x):
    """A statistic in 16 bits moves its whole row by chance, and a later block could magnify that past the rule."""
    return x if p.is_last_block and p.one_in(3) else p.cast(x, F32)


def narrowed(p, x, odds=2):
    return p.cast(x, p.dtype) if p.one_in(odds) else x


def product(p, a, b):
    return p.let(f"{a} * {b}", f"{b} * {a}", f"torch.mul({a}, {b})")


def weight(p, x):
    w = p.input(x.shape[-1], positive=p.one_in(2))
    # Beside a dim of length one, torch traces a product with an expanded tensor to other strides than eager's.
    return p.let(f"{w}[None]", *[f"{w}.expand({x}.shape)"] * (1 not in x.shape)) if p.one_in(8) else w


def mean(p, x):
    n = p.pick(x.shape[-1], f"{x}.shape[-1]")
    return p.let(
        f"{x}.mean(-1, keepdim=True)", f"torch.mean({x}, [{len(x.shape) - 1}], True)", f"{x}.mean(-1)[..., None]",
        f"{x}.sum(-1, True) / {n}", f"{x}.sum(-1).unsqueeze(-1) * (1 / {n})",
    )  # fmt: skip


def squares(p, x):
    return p.let(f"{x}.pow(2)", f"{x} * {x}", f"{x}.square()", f"{x} ** 2.0", f"{x}.abs().pow(2)")


def divided_by_root(p, x, variance):
    if p.one_in(3):
        root = p.let(f"{variance}.sqrt()", f"{variance} ** 0.5")
        return p.let(f"{x} / {root}", f"torch.div({x}, {root}.expand_as({x}))")
    scale = p.let(
        f"torch.rsqrt({variance})", f"{variance} ** -0.5", f"1 / {variance}.sqrt()", f"{variance}.sqrt().reciprocal()"
    )
    return product(p, x, narrowed(p, scale, odds=6))


def plus_eps(p, x):
    eps = p.pick(1e-6, 1e-5, 1e-2, 0.5)
    return p.let(f"{x} + {eps}", f"{eps} + {x}", f"({x} * 1).add_({eps})")


def gained(p, x):
    w = weight(p, x)
    w = p.cast(w, x.dtype) if p.one_in(2) else w
    w = p.let(f"1 + {w}", f"{w} - 0.5") if p.one_in(4) else w
    return p.update(x, f"mul_({w})") if p.one_in(12) else p.let(f"{w} * {x}", f"{x} * {w}", f"{x}.clone().mul_({w})")


def rms_norm(p, x):
    with claim(p, "rms_norm"):
        if p.one_in(8):
            w = p.input(x.shape[-1], dtype=x.dtype)
            return p.let(f"F.rms_norm({x}, {x.shape[-1:]}, {p.pick(w, None)}, {p.pick(1e-6, 0.1)})")
        wide = widened(p, x)
        if p.one_in(8):
            statistic = p.let(f"{wide}.norm(2, -1, True) ** 2 / {x.shape[-1]}")
        else:
            statistic = mean(p, squares(p, wide))
        variance, scaled = plus_eps(p, statistic), p.pick(wide, wide, x)
        if p.one_in(8):
            return narrowed(p, divided_by_root(p, gained(p, scaled), variance))
        y = narrowed(p, divided_by_root(p, scaled, variance))
        return y if p.one_in(5) else narrowed(p, gained(p, y))


def layer_norm(p, x):
    with claim(p, "layer_norm"):
        if p.one_in(3):
            w, b = (p.pick(p.input(x.shape[-1], dtype=x.dtype), None) for _ in "wb")
            return p.let(f"F.layer_norm({x}, {x.shape[-1:]}, {w}, {b})")
        wide = widened(p, x)
        centre = mean(p, wide)
        centred = p.let(f"{wide} - {centre}", f"torch.sub({wide}, {centre})")
        if p.one_in(3):
            statistic = p.let(f"{wide}.var(-1, False, True)", f"{wide}.std(-1, correction=0, keepdim=True) ** 2")
        else:
            statistic = mean(p, squares(p, p.let(f"{wide} - {centre}") if p.one_in(3) else centred))
        y = narrowed(p, divided_by_root(p, centred, plus_eps(p, statistic)))
        y = y if p.one_in(4) else gained(p, y)
        return narrowed(p, y if p.one_in(3) else p.let(f"{y} + {weight(p, y)}"))


def norm(p, x):
    return p.pick(rms_norm, rms_norm, layer_norm)(p, x)


def grouped_norm(p, x):
    if x.shape[-1] % 2:
        return rms_norm(p, x)
    with claim(p, "rms_norm"):
        groups = widened(p, p.let(f"{x}.unflatten(-1, (2, -1))", f"{x}.reshape(*{x}.shape[:-1], 2, -1)"))
        y = divided_by_root(p, groups, plus_eps(p, mean(p, squares(p, groups))))
        return gained(p, narrowed(p, p.let(f"{y}.flatten(-2)", f"{y}.reshape({x}.shape)")))


def nearly_a_norm(p, x):
    x = widened(p, x)
    terms, other, n = squares(p, x), p.input(*x.shape), x.shape[-1]
    statistic = f"{terms}.mean(-1, True)"
    spellings = [
        f"{x} * torch.rsqrt({terms}.sum(-1, True) / {n - 1} + 1e-6)",
        f"{x} / ({statistic}.sqrt() + 1e-3)",
        f"{x} * {statistic}.clamp(min=0.9).rsqrt()",
        f"{x} * torch.rsqrt({terms}.mean(-2, True) + 1e-2)",
        f"{other} * torch.rsqrt({statistic} + 1e-6)",
        f"{x} * torch.rsqrt({statistic}.detach() + 1e-6)",
        f"{x} * torch.rsqrt({statistic} + {other}[..., :1].abs())",
        f"{x} / ({statistic} + 0.1)",
        f"{x} * torch.rsqrt(({x} * {other}).mean(-1, True).abs() + 0.1)",
        f"{x} * torch.rsqrt({x}.var(-1, keepdim=True) + 1e-6)",
        f"{x} * torch.rsqrt({terms}[..., 1:].mean(-1, True) + 1e-6)",
        f"{x}.flip(-1) * torch.rsqrt({statistic} + 1e-6)",
        f"({x} + 1) * torch.rsqrt({statistic} + 1e-6)",
        f"({x} + {other}) * torch.rsqrt(({x} - {other}).pow(2).mean(-1, True) + 1e-6)",
        f"({x} - {x}.mean(-1, True)) * torch.rsqrt({x}.var(-1, keepdim=True) + 1e-6)",
        f"({x} - {x}.sum(-1, True) / {n + 1}) * torch.rsqrt({x}.var(-1, False, True) + 1e-6)",
    ]
    if x.shape[-2:] == (n, n) and len(x.shape) == 2:
        spellings += [f"{x} * torch.rsqrt({terms}.mean(-1) + 1e-6)", f"{x}.mT * torch.rsqrt({statistic} + 1e-6)"] * 4
    return narrowed(p, p.let(*spellings))


def viewed(p, x):
    """The rows stay whole."""
    spellings = [f"{x}.contiguous()", f"{x}.reshape(-1, {x.shape[-1]})", f"{x}[:]"]
    spellings += [f"F.dropout({x}.clone(), 0.1, False)"]  # eager returns its input here, but torch traces a copy
    spellings += [f"{x}[None]", f"{x}.unsqueeze(-2)"] * (len(x.shape) < 4)
    return p.let(*spellings, *[f"{x}.transpose(0, 1)"] * 3 * (len(x.shape) > 2))


def add_norm(p, x):
    with claim(p, "add"):
        shape = p.pick(x.shape, x.shape, x.shape, x.shape[1:], (*x.shape[:-1], 1))
        residual = p.input(*shape, trained=shape[-1] > 1)  # a sum along a row cancels, and eager's error is then luck
        if p.one_in(3):
            x = p.pick(rms_norm, gained, lambda p, x: p.let(f"{x} * 0.22", f"{x} / 3"))(p, x)
        if p.one_in(4):
            x, residual = p.cast(x, F32), p.cast(residual, F32)
        sums = f"{x} + {residual}", f"{residual} + {x}", f"torch.add({residual}, {x}, alpha=0.5)"
        total = p.update(x, f"add_({residual})") if p.one_in(5) else p.let(*sums, f"{x}.clone().add_({residual})")
        if p.one_in(2):
            p.output(narrowed(p, total, odds=4))
        total = narrowed(p, total, odds=4)
        y = norm(p, viewed(p, total) if p.one_in(3) else total)
        p.not_in_prologue["add"] += shape != x.shape or y.shape != total.shape
    return y


def norm_of_a_sum_written_twice(p, x):
    residual = p.input(*x.shape)
    with claim(p, "rms_norm"):
        first, second = (p.let(f"{x} + {residual}", f"{residual} + {x}") for _ in range(2))
        return divided_by_root(p, first, plus_eps(p, mean(p, squares(p, widened(p, second)))))


def gated_norm(p, x):
    def gated(x):
        g = widened(p, p.input(*x.shape))
        return product(p, x, p.let(f"F.silu({g})", f"{g}.sigmoid()", f"{g} * torch.sigmoid({g})"))

    p.not_in_prologue["gate"] += 1
    with claim(p, *["gate"] * (rows(x) > 1)):  # at one row a gate may pass for the weight
        return rms_norm(p, gated(widened(p, x))) if p.one_in(2) else narrowed(p, gated(rms_norm(p, x)))


def constant_table(p, *shape):
    """Its name for the first half of a head, and for the second."""
    table = p.input(*shape, trained=False)
    return table, table


def norm_rope(p, x, table=constant_table, always_on_halves=False):
    if x.shape[-1] % 4:
        return rms_norm(p, x)
    is_true = not p.one_in(4)
    with claim(p, "rope") if is_true else contextlib.nullcontext():
        n = rms_norm(p, x)
        n = p.let(f"{n}.transpose(0, 1)") if len(n.shape) > 2 and p.one_in(2) else n
        half, on_halves = n.shape[-1] // p.pick(2, 2, 4), p.one_in(2) or always_on_halves
        (cos, cos_again), (sin, sin_again) = (table(p, n.shape[-2], half * (2 - on_halves)) for _ in "cs")
        a, b, rest = f"{n}[..., :{half}]", f"{n}[..., {half}:{2 * half}]", f"{n}[..., {2 * half}:]"
        if on_halves:
            first = p.let(f"{a} * {cos} {'-' if is_true else '+'} {b} * {sin}")
            second = p.let(f"{b} * {cos_again} + {a} * {sin_again}", f"{sin_again} * {a} + {cos_again} * {b}")
            parts = [first, second]
        else:
            turned = p.let(f"torch.cat((-{b}, {a}), -1)" if is_true else f"torch.cat(({b}, -{a}), -1)")
            parts = [p.let(f"{n}[..., :{2 * half}] * {cos} + {turned} * {sin}")]
        parts += [rest] * (2 * half < n.shape[-1])
        return narrowed(p, p.let(f"torch.cat([{', '.join(parts)}], -1)") if parts[1:] else parts[0])


def norm_quant(p, x):
    """The codes are an output, and the program goes on from x."""
    with claim(p, "quant"):
        y = widened(p, norm(p, x))
        if p.one_in(4):
            y = p.let(f"{y} {p.pick('*', '/')} {p.input(y.shape[-1], positive=True, trained=False)}")
        dtype, top = p.pick(("torch.int8", 127), ("torch.float8_e4m3fn", 448))
        if p.one_in(4):
            scale = p.let(f"{p.input(1, positive=True, trained=False)} / {top}")
        else:
            y = p.let(f"{y}.unflatten(-1, (-1, 16))") if y.shape[-1] % 16 == 0 and p.one_in(3) else y
            peak = p.let(f"{y}.abs().amax(-1, True)", f"{y}.abs().max(-1, True)[0]", f"{y}.norm(torch.inf, -1, True)")
            scale = p.let(f"{peak}.clamp(min=0.01) / {top}", f"({peak}.float() + 0.01) * (1 / {top})")
            p.output(scale)
        codes = p.let(f"{y} / {scale}", f"{y} * {scale}.reciprocal()")
        codes = p.let(f"{codes}{'.round()' * (top == 127)}.clamp(-{top}, {top})")
        p.output(p.let(f"{codes}.to({dtype})"))
    p.training = False  # the gradient of a code is no number to compare
    return x


def quick_gelu(p, x):
    return narrowed(p, bare_quick_gelu(p, widened(p, x) if p.one_in(2) else x))


def bare_quick_gelu(p, x):
    with claim(p, "quick_gelu"):
        z = p.let(f"1.702 * {x}", f"{x}.mul(1.702)", f"{x} / (1 / 1.702)")
        if p.one_in(3):
            spellings = f"F.silu({z}) / 1.702", f"0.5 * {x} * (1 + torch.tanh({z} / 2))", f"{x} / (1 + torch.exp(-{z}))"
            return p.let(*spellings)
        return product(p, x, p.let(f"torch.sigmoid({z})", f"{z}.clone().sigmoid_()"))


def nearly_quick_gelu(p, x):
    other = p.input(*x.shape)
    return p.let(
        f"{x} * torch.sigmoid(1.7 * {x})", f"{x} * torch.sigmoid(-1.702 * {x})",
        f"{x} * torch.sigmoid(1.702 * {other})",
        f"{x} * torch.sigmoid(1.702 * {x} + 1)", f"{x} * torch.sigmoid(1.702 * {x}.detach())", f"F.silu(1.702 * {x})",
        f"{x} * torch.sigmoid(1.702 * {x}[..., :1])", f"{x} + torch.sigmoid(1.702 * {x})",
    )  # fmt: skip


def vector_norm(p, x):
    """The norm is an output, or divides x."""
    wide, rank = widened(p, x), len(x.shape)
    dims = p.pick((-1,), (-1,), (0, rank - 1), *((dim,) for dim in range(rank) if x.shape[dim] > 1))
    order, divides = p.pick(2, 2, 1, 3, 1.5, "torch.inf"), p.one_in(2)
    over = f"{dims}, {divides or p.one_in(2)}"
    spellings = [f"torch.linalg.vector_norm({wide}, {order}, {over})", f"{wide}.norm({order}, {over})"]
    spellings += {
        1: [f"{wide}.abs().sum({over})"],
        2: [f"{wide}.pow(2).sum({over}).sqrt()", f"({wide} * {wide}).sum({over}) ** 0.5"],
        "torch.inf": [f"{wide}.abs().amax({over})"],
    }.get(order, [f"{wide}.abs().pow({order}).sum({over}).pow(1 / {order})"])
    with claim(p, "vector_norm"):
        if divides and order != "torch.inf" and p.one_in(3):
            return narrowed(p, p.let(f"F.normalize({wide}, {order}, {dims}, 1e-3)"))
        length = p.let(*spellings)
    if not divides:
        p.output(narrowed(p, length))
        return x
    length = p.let(f"{length} + 1e-3", f"{length}.clamp_min(1e-3)", f"{length}.clamp(min=2.0)")
    return narrowed(p, p.let(f"{wide} / {length}", f"{wide} * {length}.reciprocal()"))


def rows(x):
    return math.prod(x.shape[:-1])
