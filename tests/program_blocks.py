"""What random programs are made of. To add a pattern, write a function from a tensor to a tensor and list it in BLOCKS.

It picks among spellings with `p.let`, and says with `claim` what the matcher must find in it.
"""

import contextlib
import functools
import math
from collections import Counter

from compare import F32
from programs import Program

# Besides the patterns, a block may claim these parts of a `linear` site. `test_generated.parts` reads them off a match.
ACTIVATIONS = ("linear+silu", "linear+gelu", "linear+gelu_tanh", "linear+relu", "linear+quick_gelu")
LINEAR_PARTS = (*ACTIVATIONS, "linear+gate", "linear+down", "linear+add", "norm+linear")

# Each of these may be found no more often than it was written.
COUNTED = [("rms_norm", "layer_norm"), ("quick_gelu",), *((name,) for name in (*ACTIVATIONS[:-1], "linear+gate"))]
EXTENSIONS = ("add", "gate", "rope", "quant", *LINEAR_PARTS)  # these give way to a reader, and to the next match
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


def may_round(p, x):
    """Likewise, only the last block rounds to 16 bits where a linear's kernel does not."""
    return p.is_last_block or x.dtype == F32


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


def norm_rope(p, x):
    if x.shape[-1] % 4:
        return rms_norm(p, x)
    is_true = not p.one_in(4)
    with claim(p, "rope") if is_true else contextlib.nullcontext():
        n = rms_norm(p, x)
        n = p.let(f"{n}.transpose(0, 1)") if len(n.shape) > 2 and p.one_in(2) else n
        half, on_halves = n.shape[-1] // p.pick(2, 2, 4), p.one_in(2)
        cos, sin = (p.input(n.shape[-2], half * (2 - on_halves), trained=False) for _ in "cs")
        a, b, rest = f"{n}[..., :{half}]", f"{n}[..., {half}:{2 * half}]", f"{n}[..., {2 * half}:]"
        if on_halves:
            first = p.let(f"{a} * {cos} {'-' if is_true else '+'} {b} * {sin}")
            parts = [first, p.let(f"{b} * {cos} + {a} * {sin}", f"{sin} * {a} + {cos} * {b}")]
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


def linear(p, x, width=None, along_rows=False):
    """`along_rows` keeps to weights of [out, in] with dense rows, which the decode kernel needs."""
    depth, width = x.shape[-1], width or p.pick(*WIDTHS)
    # From a few rows of x, a row of the gradient has the error of one or two roundings, and eager's is then luck.
    weight = functools.partial(p.input, dtype=x.dtype, depth=depth, trained=x.dtype == F32 or rows(x) > 16)
    if not along_rows and p.one_in(4):
        in_out = weight(depth, width)
        out_in = f"{in_out}.t()"
    else:
        out_in = weight(width, depth, plain=along_rows)
        in_out = p.pick(f"{out_in}.t()", f"{out_in}.T", f"{out_in}.transpose(0, 1)")
    bare = f"F.linear({x}, {out_in})", f"{x} @ {in_out}", f"torch.matmul({x}, {in_out})"
    if p.one_in(2):
        return p.let(*bare, *[f"{x}.mm({in_out})"] * (len(x.shape) == 2))
    bias = p.input(width, dtype=x.dtype)
    if may_round(p, x) and p.one_in(3):
        y = p.let(*bare)
        return p.let(f"{y} + {bias}", f"{bias} + {y}")
    flat = f"torch.addmm({bias}, {x}.reshape(-1, {depth}), {in_out})"
    return p.let(*[f"F.linear({x}, {out_in}, {bias})"] * 2, f"{flat}.view(*{x}.shape[:-1], {width})")


def activated(p, x, name, up=None):
    z = x if may_round(p, x) and not p.one_in(4) else p.cast(x, F32)
    if name == "linear+quick_gelu":
        y = bare_quick_gelu(p, z)
    else:
        cubic = p.pick(f"{z} + 0.044715 * {z}.pow(3)", f"{z} * (1 + 0.044715 * {z} * {z})")
        spellings = {
            "linear+silu": [f"F.silu({z})", f"{z} * torch.sigmoid({z})", f"{z} / (1 + torch.exp(-{z}))"],
            "linear+gelu": [f"F.gelu({z})"],
            "linear+relu": [f"F.relu({z})", f"{z}.relu()", f"{z}.clone().relu_()"],
            "linear+gelu_tanh": [
                f"F.gelu({z}, approximate='tanh')",
                f"0.5 * {z} * (1 + torch.tanh({math.sqrt(2 / math.pi)} * ({cubic})))",
                f"{z} * torch.sigmoid(1.5957691216 * ({cubic}))",
            ],
        }
        y = p.let(*spellings[name])
    if up:
        y = product(p, p.cast(y, x.dtype) if may_round(p, x) else y, up)
    return p.cast(y, x.dtype)


def with_residual(p, y):
    residual = p.input(*y.shape, dtype=y.dtype)
    residual = p.let(f"{residual}.sin()") if p.one_in(2) else residual  # the BLAS may accumulate into this one
    return p.let(f"{y} + {residual}", f"{residual} + {y}", f"{residual}.clone().add_({y})")


def plain_layer(p, x, **options):
    name = p.pick(*ACTIVATIONS)
    with claim(p, name):
        return activated(p, linear(p, x, **options), name)


def gated_layer(p, x, **options):
    width, has_two_weights = p.pick(*WIDTHS), p.one_in(2)
    name = p.pick(*ACTIVATIONS[: None if has_two_weights else -1])  # QuickGELU on a half is a near miss
    with claim(p, name, "linear+gate"):
        if has_two_weights:
            gate, up = (linear(p, x, width, **options) for _ in "gu")
        else:
            both = linear(p, x, 2 * width, **options)
            cut = p.pick(f"{both}.chunk(2, -1)", f"{both}.split({width}, -1)", f"{both}.split([{width}] * 2, -1)")
            halves = p.unpack(p.pick(cut, cut, f"{cut}[0], {cut}[1]", f"{both}[..., :{width}], {both}[..., {width}:]"))
            gate, up = halves[:: p.pick(1, -1)]
        return activated(p, gate, name, up)


def mlp(p, x, layer=plain_layer):
    first_weight, start = len(p.inputs), p.mark()
    hidden = layer(p, x)
    if p.one_in(3):
        return hidden
    with claim(p, *["linear+down"] * (p.training and first_weight in p.trained), since=start):
        y = linear(p, hidden)
    if p.one_in(2):
        return y
    with claim(p, "linear+add", since=start):
        return with_residual(p, y)


def gated_mlp(p, x):
    return mlp(p, x, gated_layer)


def linear_add(p, x):
    with claim(p, "linear+add"):
        y = linear(p, x)
        total = p.let(f"{y} + {linear(p, x, y.shape[-1])}") if p.one_in(6) else with_residual(p, y)
    if p.one_in(2):
        return total
    p.output(total)
    return norm(p, total)


def norm_linears(p, x):
    """As in a decoder: the first linear may have an activation, and the others are outputs."""
    count = p.pick(1, 2, 3, 3, 4)
    p.training &= p.one_in(4)
    decodes = not p.training and rows(x) <= 16
    with claim(p, *["norm+linear"] * min(count, 3) * decodes):
        y = p.pick(norm, norm, add_norm)(p, x)
        first = p.pick(linear, linear, plain_layer, gated_layer)(p, y, along_rows=True)
        for _ in range(count - 1):
            p.output(linear(p, y, along_rows=True))
    if p.one_in(4):
        p.output(y)
    return first


def nearly_a_layer(p, x):
    n = p.pick(32, 48)
    y, other = linear(p, x, n), p.input(*x.shape[:-1], n, dtype=x.dtype)
    w, b = p.input(n, x.shape[-1], dtype=x.dtype, depth=x.shape[-1], trained=False), p.input(n, dtype=x.dtype)
    flat, half = f"{x}.reshape(-1, {x.shape[-1]})", n // 2
    if p.one_in(4):  # the activation is true, but what multiplies it is no second linear of the same rows
        p.most["linear+silu"] += 1
        ups = other, f"F.linear({x}.flip(-1), {w})", f"F.linear({x}, {w}[:1])", f"F.linear({x}, {w}).flip(-1)", y
        return p.let(f"F.silu({y}) * {p.pick(*ups)}")
    return p.let(
        f"{y} * torch.sigmoid(1.1 * {y})", f"{y} * torch.sigmoid({other})", f"F.silu({y} * 2)", f"F.silu({y}.flip(-1))",
        f"0.5 * {y} * (1 + torch.tanh(0.7978845608 * ({y} + 0.05 * {y} ** 3)))", f"{y} * torch.sigmoid({y}.detach())",
        f"F.silu({y}[..., ::2]) * {y}[..., 1::2]", f"F.silu({y}[..., :{half}]) * {y}[..., 1:{half + 1}]",
        f"F.silu({y}[..., :{half}]) * {y}[..., :{half}]", f"F.silu({y}[..., :{half}]) + {y}[..., {half}:]",
        f"F.gelu(torch.addmm({b}, {flat}, {w}.t(), beta=0.5))", f"F.gelu(torch.addmm({b}, {flat}, {w}.t(), alpha=2))",
        f"F.gelu(torch.addmm({other}.reshape(-1, {n}), {flat}, {w}.t()))", f"F.gelu({x} @ {w}.t() - {b})",
        f"{other} - {y}", f"torch.add({other}, {y}, alpha=0.5)", f"{y} + {other}[:1]", f"{y} + {other}.float()",
        f"{y} + {y}", f"{y}.flip(0) + {other}",
    )  # fmt: skip


def other_work(p, x):
    n = x.shape[-1]
    if p.one_in(3):
        return p.let(f"F.linear({x}, {p.input(n, n, dtype=x.dtype, plain=True, trained=False)}) / {math.sqrt(n)}")
    return p.let(f"{x}.sin()", f"{x}.mT.contiguous().mT", f"{x}[-1:]", f"{x}[..., :{max(n // 2, 16)}]")


BLOCKS = [
    rms_norm, rms_norm, layer_norm, grouped_norm, nearly_a_norm, nearly_a_norm, add_norm, add_norm, add_norm,
    norm_of_a_sum_written_twice, gated_norm, norm_rope, norm_quant, quick_gelu, nearly_quick_gelu, vector_norm,
    vector_norm, mlp, mlp, gated_mlp, gated_mlp, linear_add, norm_linears, norm_linears, nearly_a_layer,
]  # fmt: skip


def generate(random):
    p = Program(random)
    x = p.input(*p.pick((6,), (2, 3), (3, 1), (1, 5), (2, 3, 2), (32,), (3, 11)), p.pick(*WIDTHS), dtype=p.dtype)
    count, are_apart, goes_on = p.pick(1, 1, 1, 2, 2, 3), p.one_in(2), p.one_in(4)
    for index in range(count):
        p.is_last_block = index == count - 1 and not goes_on
        x = p.let(f"{x}.flip(0)") if index and are_apart else x
        x = p.pick(viewed, other_work)(p, x) if p.one_in(4) else x
        x = p.pick(*BLOCKS)(p, x)
    p.output(p.pick(viewed, other_work)(p, x) if goes_on else x)
    p.least -= Counter(pattern for pattern, inside in p.insides if inside & p.disturbed)  # by a later block
    for pattern in EXTENSIONS if count > 1 and not are_apart else ():
        del p.least[pattern]
    if p.changes_grad_mode:
        p.least.clear()
    return p
