"""Random programs that spell a mixture of experts, or nearly one."""

from tests.generated.program_blocks import WIDTHS, claim, product
from tests.support.compare import F32


def logits(p, tokens, experts):
    """Far apart, so that every precision chooses the same experts."""
    name = p.input(tokens, experts, dtype=p.dtype, plain=True, trained=False)
    p.inputs[name].copy_(p.inputs[name].float().argsort(-1) * 0.375 - 1.0625)
    return name


def router(p, scores, k):
    """The weights and the indices."""
    if p.one_in(3):
        top, indices = p.unpack(f"{scores}.topk({k})")
        return p.let(f"{top}.softmax(-1)", f"F.softmax({top}, 1, dtype=torch.float32)", f"{top}.sigmoid()"), indices
    shares = p.let(
        f"{scores}.softmax(-1)", f"{scores}.float().softmax(1)", f"{scores}.sigmoid()", f"{scores}.softmax(1) * 2"
    )
    top, indices = p.unpack(p.pick(f"{shares}.topk({k})", f"torch.topk({shares}, {k}, 1, sorted=False)"))
    if p.one_in(2):
        total = p.let(f"{top}.sum(-1, keepdim=True)", f"{top}.sum(1)[:, None]", f"{top}.sum()", f"{top}.sum(0)")
        top = p.let(f"{top} / {total}", f"{top}.clone().div_({total})")
    return top, indices


def projection(p, x, indices, experts, width, is_transposed):
    """Of [tokens, k, width], from x of that rank or with one row for each token."""
    (tokens, k), depth, is_shared = indices.shape, x.shape[-1], len(x.shape) == 2
    stack = p.input(experts, *((width, depth)[:: -1 if is_transposed else 1]), dtype=p.dtype, depth=depth, plain=True)
    w = p.let(f"{stack}[{indices}]", f"{stack}.index_select(0, {indices}.flatten()).unflatten(0, ({tokens}, {k}))")
    out_in, in_out = (f"{w}.mT", w) if is_transposed else (w, f"{w}.mT")
    rows = f"{x}[:, None]" if is_shared else x
    pairs = f"{x}.repeat_interleave({k}, 0)" if is_shared else f"{x}.flatten(0, 1)"
    y = p.let(
        f"torch.einsum('{'ti' if is_shared else 'tai'},{'taio' if is_transposed else 'taoi'}->tao', {x}, {w})",
        f"({out_in} @ {rows}[..., None]).squeeze(-1)", f"({rows}[:, :, None] @ {in_out}).squeeze(2)",
        f"torch.bmm({out_in}.flatten(0, 1), {pairs}[..., None]).view({tokens}, {k}, -1)",
        *[f"({out_in} * {rows}[:, :, None]).sum(-1)"] * (p.dtype == F32 and not p.autocast),
    )  # fmt: skip
    if p.one_in(3) and y.dtype == p.dtype:
        bias = f"{p.input(experts, width, dtype=p.dtype)}[{indices}]"
        return p.let(f"{y} + {bias}", f"{bias} + {y}", f"{y}.add_({bias})")
    return y


def hidden(p, x, indices, experts, inner):
    is_transposed = p.one_in(3)
    if p.one_in(2):
        both = projection(p, x, indices, experts, 2 * inner, is_transposed)
        cut = p.pick(f"{both}.chunk(2, -1)", f"{both}[..., ::2], {both}[..., 1::2]", f"{both}.split([{inner}] * 2, 2)")
        gate, up = p.unpack(cut)[:: p.pick(1, -1)]
    else:
        gate, up = projection(p, x, indices, experts, inner, is_transposed), None
    gate = p.let(f"{gate}.clamp(max=1.5)", f"{gate}.clamp(-1, 1)") if p.one_in(4) else gate
    y = p.let(
        f"F.silu({gate})", f"F.gelu({gate})", f"F.gelu({gate}, approximate='tanh')", f"{gate}.relu()",
        f"{gate} * torch.sigmoid({gate} * 1.702)", f"{gate}.sigmoid() * {gate}",
    )  # fmt: skip
    if up is None and p.one_in(4):
        return y
    up = up or projection(p, x, indices, experts, inner, is_transposed)
    up = p.let(f"{up}.clamp(-0.5, 0.5)", f"{up}.clamp_min(0)") if p.one_in(4) else up
    return product(p, y, p.let(f"{up} + 1") if p.one_in(4) else up)


def mixture(p):
    p.training &= p.one_in(8)
    p.is_last_block = True
    tokens, k, experts, width = p.pick(1, 1, 2, 3), p.pick(1, 2, 2, 3), p.pick(3, 4, 6), p.pick(*WIDTHS)
    x = p.input(tokens, width, dtype=p.dtype)
    p.most["quick_gelu"] += 1  # which is left if the experts are not taken
    start, is_nearly = p.mark(), p.one_in(6)
    with claim(p, "experts"):
        weights, indices = router(p, logits(p, tokens, experts), k)
        indices = p.let(f"{indices}.clamp(0, {experts - 1})", f"{indices}.clamp(0, 1)") if p.one_in(4) else indices
        inner = hidden(p, x, indices, experts, p.pick(*WIDTHS))
        if is_nearly:
            inner = p.let(f"{inner}.flip(1)", f"{inner} * 2", f"{inner}.flip(0)", inner)
            indices = p.let(f"{indices}.flip(1)", f"{indices}.flip(0)", indices)
        rows = projection(p, inner, indices, experts, width, p.one_in(3))
        if is_nearly and p.one_in(2):
            rows = p.let(f"{rows}.transpose(0, 1).reshape({rows}.shape)", f"{rows}.mT.reshape({rows}.shape)")
        y = p.let(
            f"({rows} * {weights}[..., None]).sum(1).to({rows}.dtype)",
            f"torch.einsum('tai,ta->ti', {rows}, {weights}.to({rows}.dtype))",
            f"({weights}.to({rows}.dtype)[:, None] @ {rows}).squeeze(1)",
        )
    if p.one_in(2):
        y = p.let(f"{y} + {p.input(tokens, width, dtype=y.dtype)}", f"{x} + {y}")
    p.output(y)
    if is_nearly or p.training or p.dynamic or p.reads != start[0]:
        p.least.clear()  # to leave it to Inductor is right
