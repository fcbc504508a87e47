"""The blocks of random programs that spell linears, and what stands around them."""

import functools
import math

from tests.generated.program_blocks import ACTIVATIONS, WIDTHS, add_norm, bare_quick_gelu, claim, norm, product, rows
from tests.support.compare import F32


def may_round(p, x):
    """Only the last block rounds to 16 bits where a linear's kernel does not."""
    return p.is_last_block or x.dtype == F32


def linear(p, x, width=None, along_rows=False):
    """`along_rows` keeps to weights of [out, in] with dense rows, as one decode kernel needs them all to lie alike."""
    depth, width = x.shape[-1], width or p.pick(*WIDTHS)
    is_wide = x.dtype == F32 and not p.autocast
    # From a few rows of x, a row of the gradient has the error of one or two roundings, and eager's is then luck.
    weight = functools.partial(p.input, dtype=x.dtype, depth=depth, trained=is_wide or rows(x) > 16)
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
    keeps_dtype = p.autocast in (False, x.dtype)  # or the sum with a separate bias is wider than the product
    if may_round(p, x) and keeps_dtype and p.one_in(3):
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
