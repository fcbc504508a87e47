"""The blocks of the kinds of program in `program_generator.KINDS`, and what their callers do after the graph."""

import math

import torch

from tests.generated.linear_blocks import activated, gated_mlp
from tests.generated.program_blocks import (
    ACTIVATIONS,
    WIDTHS,
    add_norm,
    claim,
    constant_table,
    divided_by_root,
    gained,
    gated_norm,
    grouped_norm,
    mean,
    narrowed,
    norm,
    norm_rope,
    product,
    quick_gelu,
    squares,
    vector_norm,
    widened,
)
from tests.generated.programs import GRAD_MODES
from tests.support import compare
from tests.support.compare import BF16, F16, F32

# Outputs that are updated after the graph


def norm_that_returns_its_sum(p, x):
    """Transposed or over two axes, the sum that is returned is a view of the one that the kernel wrote."""
    residual = p.input(*x.shape, dtype=x.dtype)
    if len(x.shape) > 2 and p.one_in(2):
        x, residual = p.let(f"{x}.transpose(0, 1)"), p.let(f"{residual}.transpose(0, 1)")
    total = p.let(f"{x} + {residual}")
    p.output(p.let(f"{total}.flatten(0, 1)", f"{total}.mT", f"{total}[1:]") if p.one_in(4) else total)
    if len(x.shape) == 2 or p.one_in(2):
        return norm(p, total)
    name = p.pick("rms_norm", "layer_norm")
    with claim(p, name):
        return p.let(f"F.{name}({total}, {x.shape[-2:]}, {p.input(*x.shape[-2:], dtype=x.dtype)}, eps=1e-5)")


def update_an_output(p):
    """One alone, or a refusal would hide the others."""
    inputs = {p.value(name).untyped_storage().data_ptr() for name in p.inputs}
    writable = [
        x for x in p.outputs
        if compare._is_real(x.value) and all(x.value.stride()) and x.value.untyped_storage().data_ptr() not in inputs
    ]  # fmt: skip
    if writable:
        x = p.pick(writable[0], *writable)
        p.afterwards.append(p.pick(f"{x}.mul_(-3)", f"{x} += 2", f"{x}.clamp_(min=0)", f"{x}.detach().mul_(4)"))
        p.updates_an_output = True


# Many readers under autocast


def _weights(p, x, count):
    """Half the time they are equal, so that the readers' gradients add up or cancel exactly."""
    shape = p.pick(*WIDTHS), x.shape[-1]
    size = p.pick(1, 8)  # with large ones, what the linears send back is the largest gradient of all
    weights = [p.input(*shape, dtype=F32, depth=shape[1], trained=False, size=size) for _ in range(count)]
    if p.one_in(2):
        for weight in weights[1:]:
            p.inputs[weight].copy_(p.inputs[weights[0]])
    return weights


def _product(p, x, weight):
    return p.let(f"F.linear({x}, {weight})", f"{x} @ {weight}.t()")


def _gated(p, x, gate, up):
    name = p.pick(*ACTIVATIONS)
    with claim(p, name, "linear+gate"):
        return activated(p, _product(p, x, gate), name, _product(p, x, up))


def norm_and_readers(p, x):
    y = p.pick(norm, norm, add_norm, gated_norm, grouped_norm, quick_gelu)(p, x)
    weights = _weights(p, y, p.pick(2, 3, 4, 4, 5, 7))
    if p.one_in(4):
        p.output(_gated(p, y, weights.pop(), weights.pop()))
    for weight in weights:
        p.output(_product(p, y, weight))
    if p.one_in(6):
        p.output(y)


def gated_readers(p, x):
    gate, up, other = _weights(p, x, 3)
    x = p.let(f"{x} / 8") if p.one_in(2) else x
    hidden = _gated(p, x, gate, up)
    p.output(_product(p, hidden, *_weights(p, hidden, 1)) if p.one_in(2) else hidden)
    if p.one_in(3):
        p.output(_product(p, x, other))


def combine_the_outputs(p):
    """One gradient reaches all those of a shape: in full, or with the first and the last cancelling."""
    alike = [x for x in p.outputs if (x.shape, x.dtype) == (p.outputs[-1].shape, p.outputs[-1].dtype)]
    factors = [1] * len(alike)
    if len(alike) > 2 and p.one_in(2):
        factors = [1, *[2**-7] * (len(alike) - 2), -1]
    terms = " + ".join(f"{factor} * {x}.float()" for factor, x in zip(factors, alike, strict=True))
    p.afterwards += [f"loss = {terms}", "loss = loss - loss.detach()"]  # the values are compared one by one
    p.returned = ["loss", *(f"{x}.detach()" if x in alike else x for x in p.outputs)]


def scale_the_loss(p):
    """Nearly as far as eager's gradients stay finite, as a GradScaler does."""

    def is_finite(scale):
        p.afterwards[-1] = f"loss = loss * {scale:.0f}"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(p.draw)
            values = compare._run(p.reference(), list(p.inputs.values()), p.gradients).values
        return all(value.isfinite().all() for value in values.values())

    p.afterwards.append("")
    low, high = 1, 2**20
    try:
        while high > 1.05 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if is_finite(middle) else (low, middle)
    except RuntimeError:  # the program overwrites what its backward needs
        low = 1
    p.afterwards[-1] = f"loss = loss * {max(0.95 * low, 1):.0f}"


# Extreme scales


def _extreme(p, shape):
    """An input whose squares leave the range of its dtype, or nearly, and a factor that brings them back."""
    exponent = p.pick(7, 12, -8, -11) if p.dtype == F16 else p.pick(40, 61, 66, 90, 120, -40, -61, -70, -83, -110)
    factor = 2.0 ** -(exponent if p.one_in(2) else round(0.7 * exponent)) * p.pick(1, 1, 0.75)
    return p.input(*shape, dtype=p.dtype, size=2.0**exponent), factor


def _times(p, x, factor):
    return p.let(f"{x} * {factor}", f"{factor} * {x}", f"{x} / {1 / factor}")


def scaled_before_the_squares(p, shape):
    x, factor = _extreme(p, shape)
    x = widened(p, x)
    if p.one_in(4):
        x = p.let(f"{x} - {mean(p, x)}")
    small = _times(p, x, factor)
    statistic = mean(p, squares(p, small))
    statistic = p.let(f"{statistic} + {p.pick(1e-6, 1e-2)}") if p.one_in(2) else statistic
    y = p.pick(
        lambda: divided_by_root(p, small, statistic),
        lambda: _times(p, divided_by_root(p, x, statistic), factor),
        lambda: p.let(f"{x} / ({statistic}.sqrt() / {factor})", f"{x} * ({statistic}.rsqrt() * {factor})"),
        lambda: divided_by_root(p, _times(p, x, factor), statistic),
    )()
    return narrowed(p, gained(p, y) if p.one_in(2) else y)


def scaled_among_the_squares(p, shape):
    """The factor is on one of the two, on the terms of the sum, or on the variance."""
    x, factor = _extreme(p, shape)
    x, n = widened(p, x), shape[-1]
    return p.let(
        f"{x} * ((({x} * {factor}) * {x}).mean(-1, True).rsqrt() * {math.sqrt(factor)})",
        f"{x} * ({x} * {x} / {n}).sum(-1, True).rsqrt()",
        f"{x} * ({x} / {math.sqrt(n)}).square().sum(-1, True).rsqrt()",
        f"{x} / (({x} * {factor}).norm(2, -1, True) / {factor * math.sqrt(n)})",
        f"({x} - {x}.mean(-1, True)) / (({x} * {factor}).std(-1, correction=0, keepdim=True) / {factor})",
        f"({x} - ({x} * {factor}).mean(-1, True) / {factor}) * {factor} / ({x} * {factor}).var(-1, False, True).sqrt()",
    )


def scaled_vector_norm(p, shape):
    x, factor = _extreme(p, shape)
    x = widened(p, x)
    small = _times(p, x, factor)
    length = p.let(
        f"{small}.norm({p.pick(2, 2, 1, 3)}, -1, True)", f"{small}.pow(2).sum(-1, True).sqrt()",
        f"({small} * {x}).sum(-1, True).sqrt() * {math.sqrt(factor)}", f"{small}.abs().amax(-1, True)",
    )  # fmt: skip
    return p.let(
        f"{length} / {factor}", f"{x} / ({length} / {factor})", f"{small} / {length}.clamp_min(1e-12)",
        f"{x} / {length} * {factor}",
    )  # fmt: skip


def scaled_before_a_block(p, shape):
    """The factor may be taken into the block, as a branch's is. In two steps, their product may be out of range."""
    x, factor = _extreme(p, shape)
    x = _times(p, x, factor)
    if p.dtype != F16 and p.one_in(3):
        x = _times(p, _times(p, x, 1 / factor), factor)
    return p.pick(norm, add_norm, add_norm, gated_norm, norm_rope, quick_gelu, vector_norm, gated_mlp)(p, x)


def unscaled(p, shape):
    """Eager's own steps may stay in range where others, or the same in another order, would not."""
    x, _ = _extreme(p, shape)
    return p.pick(norm, add_norm, gated_norm, norm_rope, quick_gelu, vector_norm)(p, x)


def scaled_weight(p, shape):
    weight, factor = _extreme(p, shape[-1:])
    x = widened(p, p.input(*shape, dtype=p.dtype, size=p.pick(1, 2**-6, 2**6, 1 if p.dtype == F16 else 2**40)))
    scale = p.let(f"({mean(p, squares(p, x))} + 1e-6).rsqrt()")
    return p.let(
        f"({x} * {scale}) * ({weight} * {factor}) / {factor}", f"({x} * {factor}) * {weight} * {scale} / {factor}",
        f"({x} * {factor}) * {scale} * {weight} / {factor}", f"{x} * ({scale} * {weight})",
    )  # fmt: skip


def scaled_activation(p, shape):
    x, factor = _extreme(p, shape)
    if p.one_in(2):
        x = _product(p, x, p.input(32, shape[-1], dtype=x.dtype, depth=shape[-1], trained=False))
    slope, small = p.pick(1.702, 1.702, 1.0), _times(p, x, factor)
    p.most.update(("quick_gelu", "linear+quick_gelu", "linear+silu"))
    gate = p.let(f"torch.sigmoid({slope} * {x})", f"torch.sigmoid({small} * {slope / factor})")
    return _times(p, product(p, small, gate), 1 / factor) if p.one_in(2) else product(p, x, gate)


def _as_a_norm(block):
    def counted(p, shape):
        p.most["rms_norm"] += 1
        return block(p, shape)

    return counted


SCALED = [
    *map(_as_a_norm, [scaled_before_the_squares] * 3 + [scaled_among_the_squares, scaled_vector_norm, scaled_weight]),
    scaled_before_a_block,
    unscaled,
    scaled_activation,
]

# Views in mixed grad modes


def rope_of_viewed_tables(p, x):
    """One table is trained, and each half of a head reads it through a view of its own."""
    are_trained = iter(p.pick((True, False), (False, True)))

    def table(p, *shape):
        if not next(are_trained):
            return constant_table(p, *shape)
        # Of a tensor that is trained, even a view made under no_grad says that it requires a gradient. A cast does not.
        source = p.input(*shape, dtype=p.pick(BF16, F16, p.dtype))
        view = p.pick("{0}[None][0]", "{0}.float()[...]", "{0}.float()[None][0]", "{0}.float().view({0}.shape)")
        modes = p.pick(("no_grad", "grad"), (p.pick(*GRAD_MODES), p.pick(*GRAD_MODES)))
        return [p.in_grad_mode(source, view, mode) for mode in modes]

    view, p.view = p.view, None  # or the norm would seldom be whole
    y = norm_rope(p, x, table, always_on_halves=True)
    p.view = view
    return y
