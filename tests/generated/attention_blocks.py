"""Random programs that spell attention with its masks and its cache, or nearly that."""

import torch

from tests.generated.program_blocks import claim, norm_rope, rms_norm
from tests.support.compare import DEVICE, F32

HEAD_WIDTHS = (32, 64, 48)


def heads(p, batch, count, tokens, width):
    if p.one_in(2):
        return p.input(batch, count, tokens, width, dtype=p.dtype, plain=True)
    x = p.input(batch, tokens, count * width, dtype=p.dtype, plain=True)
    return p.let(f"{x}.unflatten(-1, ({count}, {width})).transpose(1, 2)")


def normalised(p, x):
    def table(p, *shape):  # with no NaN, which a hidden key need not pass on
        return [p.input(*shape, trained=False, plain=True)] * 2

    y = rms_norm(p, x) if p.one_in(2) else norm_rope(p, x, table)
    return p.cast(y if y.shape == x.shape else x, p.dtype)


def cached(p, new, slots, at):
    """The whole cache, with the new keys or values in it."""
    batch, count, tokens, width = new.shape
    if at is None:
        past = p.input(batch, count, slots - tokens, width, dtype=p.dtype, plain=True, trained=False)
        return p.let(f"torch.cat([{past}, {new}], 2)")
    cache = p.input(batch, count, slots, width, dtype=p.dtype, plain=True, trained=False)
    return p.let(
        f"{cache}.index_copy_(2, {at}, {new})", f"{cache}.index_copy(2, {at}, {new})",
        f"{cache}.scatter_(2, {at}[:, None].expand({new}.shape), {new})",
    )  # fmt: skip


def repeated(p, x, times):
    batch, count, slots, width = x.shape
    expanded = f"{x}[:, :, None].expand(-1, -1, {times}, -1, -1).reshape({batch}, {count * times}, {slots}, {width})"
    return p.let(expanded, f"{x}.repeat_interleave({times}, 1)") if times > 1 else x


def allowed(p, batch, tokens, slots, at):
    """A boolean mask. Some of them leave a query no key."""
    key = p.let(f"torch.arange({slots}, device={DEVICE!r})")
    query = p.let(f"{at}[:, None]" if at else f"{key}[{slots - tokens}:, None]")

    def integers(low, high, *shape):
        return p.given(torch.tensor([p.random.randint(low, high) for _ in range(batch * shape[-1])]).view(shape))

    def causal():
        ones = f"torch.ones({tokens}, {slots}, dtype=torch.bool, device={DEVICE!r})"
        shift = p.pick(0, 0, 0, 1, -1)
        by_triangle = f"{ones}.tril({slots - tokens + shift})", f"~{ones}.triu({slots - tokens + shift + 1})"
        return p.let(f"{key} <= {query} + {shift}", f"{query} - {key} > {-shift - 1}", *by_triangle * (not at))

    def window():
        size = p.pick(1, 3, 17)
        return p.let(f"{key} > {query} - {size}", f"({query} - {key}).abs() < {size}", f"{key} // 8 == {query} // 8")

    def padding():
        edge = integers(0, slots, batch, 1, 1, 1)
        return p.let(f"{key} < {edge}", f"{key} >= {edge}")

    def holes():
        return p.let(f"{integers(0, 3, batch, slots)}.bool()[:, None, None]")

    def documents():
        numbers = p.let(f"({integers(0, 9, batch, slots)} == 0).cumsum(1)", f"{integers(0, 2, batch, slots)} + 0")
        return p.let(f"({numbers}[:, {slots - tokens}:, None] == {numbers}[:, None])[:, None]")

    def strided():
        return p.let(f"({query} - {key}) % 3 == 0", f"{key} >= {query}")

    mask = p.pick(causal, causal, causal, window, padding, holes)()
    for _ in range(p.pick(0, 1, 1, 2)):
        other = p.pick(causal, window, padding, holes, documents, strided)()
        mask = p.let(f"{mask} & {other}", f"{other} & {mask}", f"{mask} & {other}", f"{mask} | {other}")
    return p.let(f"{mask}.expand({batch}, 1, {tokens}, {slots})") if p.one_in(3) else mask


def hiding(p, dtype):
    return p.pick("-torch.inf", torch.finfo(dtype).min, *[-1e9] * (dtype.itemsize == 4), -1e4)


def additive(p, mask, fill):
    return p.let(f"torch.where({mask}, 0.0, {fill}).to({p.dtype})")


def by_sdpa(p, q, k, v, mask):
    times = q.shape[1] // k.shape[1]
    options = f"scale={p.pick(None, None, 0.1)}"
    if times > 1 and p.one_in(2):
        options += ", enable_gqa=True"
    else:
        k, v = repeated(p, k, times), repeated(p, v, times)
    if mask and p.one_in(2):
        # In a row that is all the lowest number, the backward of PyTorch's kernels is no reference: it is wrong.
        mask = additive(p, mask, "-torch.inf" if p.training else hiding(p, p.dtype))
    elif not mask and q.shape[2] > 8 and p.one_in(2):
        options += ", is_causal=True"
    return p.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, {options})")


def written_out(p, q, k, v, mask, is_nearly):
    (batch, count, tokens, width), slots = q.shape, k.shape[2]
    times, scale = count // k.shape[1], p.pick(width**-0.5, 0.1)
    k, v = repeated(p, k, times), repeated(p, v, times)
    if is_nearly and p.one_in(3):
        k = p.let(f"{k}.flip(1)", f"{k}.flip(2)", f"{k}.roll(1, 1)")
    scores = p.let(
        f"{q} @ {k}.mT * {scale}", f"torch.matmul({q} * {scale}, {k}.transpose(2, 3))",
        f"torch.einsum('bhqd,bhkd->bhqk', {q}, {k}) / {1 / scale}",
        f"torch.bmm({q}.flatten(0, 1), {k}.flatten(0, 1).mT).unflatten(0, ({batch}, {count})) * {scale}",
    )  # fmt: skip
    if p.one_in(4):
        scores = p.let(f"torch.tanh({scores} / 3) * 3", f"5 * ({scores} * 0.2).tanh()")
    if p.one_in(4):
        scores = p.let(f"{scores} + {p.input(p.pick(1, batch), count, tokens, slots, dtype=p.dtype, plain=True)}")
    if mask and p.one_in(2):
        scores = p.let(f"{scores} + {additive(p, mask, hiding(p, p.dtype))}")
    elif mask:
        fill = hiding(p, scores.dtype)
        scores = p.let(f"{scores}.masked_fill(~{mask}, {fill})", f"torch.where({mask}, {scores}, {fill})")
    if is_nearly and p.one_in(3):
        scores = p.let(f"{scores} * 0.5", f"{scores}.tanh() * 2", f"{scores}.clamp(max=1)", f"{scores}.flip(-1)")
    has_sinks = p.one_in(5)
    if has_sinks:
        sinks = f"{p.input(count, dtype=p.dtype, plain=True)}[:, None, None].expand({batch}, -1, {tokens}, 1)"
        scores = p.let(f"torch.cat([{scores}, {sinks}], -1)")
    axis = p.pick(-2, 1) if is_nearly and p.one_in(3) else p.pick(-1, 3)
    weights = p.let(f"{scores}.softmax({axis})", f"F.softmax({scores}, {axis}, dtype={F32}).to({v.dtype})")
    if has_sinks:
        weights = p.let(f"{weights}[..., :-1]", *[f"{weights}[..., 1:]"] * is_nearly)
    if is_nearly and p.one_in(2):
        weights = p.let(f"{weights} * {mask or 2}", f"{weights}.square()", f"{weights}.detach()", f"{weights}.flip(2)")
    return p.let(f"{weights} @ {v}", f"torch.einsum('bhqk,bhkd->bhqd', {weights}, {v})")


def attention(p):
    p.is_last_block = True
    p.training &= bool(p.autocast) or p.dtype != F32  # only `force` takes that backward, which is less exact than eager
    batch, shared, times, width = p.pick(1, 2), p.pick(1, 2), p.pick(1, 1, 2, 3), p.pick(*HEAD_WIDTHS)
    has_cache, is_nearly = p.one_in(2), p.one_in(5)
    tokens = p.pick(1, 1, 2, 5, 12) if has_cache else p.pick(19, 32, 70)
    slots = p.pick(24, 67, 130) if has_cache else tokens
    q, k, v = (heads(p, batch, count, tokens, width) for count in (shared * times, shared, shared))
    at = None
    if has_cache:
        p.training = False
        if p.one_in(3):
            q, k = normalised(p, q), normalised(p, k)
            p.least.clear()  # the attention takes them in, or some of them
        if not p.one_in(4):
            first = p.random.randrange(slots - tokens + 1)
            at = p.given(torch.tensor(p.pick(range(first, first + tokens), p.random.sample(range(slots), tokens))))
        k, v = cached(p, k, slots, at), cached(p, v, slots, at)
    mask = None if p.one_in(6) else allowed(p, batch, tokens, slots, at)
    start, is_sdpa = p.mark(), p.one_in(2) and not is_nearly
    with claim(p, "attention"):
        y = by_sdpa(p, q, k, v, mask) if is_sdpa else written_out(p, q, k, v, mask, is_nearly)
    p.output(p.let(f"{y}.transpose(1, 2).flatten(2)", f"{y}.transpose(1, 2).contiguous()", f"{y} * 1"))
    may_cast_mask = p.autocast and p.dtype == F32
    if is_nearly or (is_sdpa and (not mask or may_cast_mask)) or p.dynamic or p.mark()[:2] != start[:2]:
        p.least.clear()  # to leave it to Inductor is right
