"""The programs of the kind `streams`: one or two streams of heads, their norms, and a rotation of neighbours."""

import contextlib

from tests.generated.program_blocks import claim, narrowed, product, rms_norm
from tests.support.compare import F32


def heads_of_streams(p):
    p.is_last_block = True
    shape = [*p.pick((5,), (3, 4), (2, 3, 4), (1, 6, 2), (2, 1, 3)), p.pick(32, 48, 64)]
    turn = p.pick(_whole_tables, _half_tables, _matrices, _complex)
    if turn is _complex and p.one_in(3):
        x = p.input(*shape, dtype=p.dtype)
        p.most["rope"] += 1
        return p.output(narrowed(p, turn(p, x, is_true=True)))
    is_true, is_joined = not p.one_in(4), not p.one_in(3)
    if is_joined and p.one_in(4):
        return p.output(_joined(p, shape))
    with claim(p, "rope") if is_true else contextlib.nullcontext():
        x = _joined(p, shape) if is_joined else rms_norm(p, p.input(*shape, dtype=p.dtype))
        x = p.let(f"{x}.transpose(0, -2)") if len(shape) > 2 and p.one_in(3) else x
        turning = x.shape[-1] // p.pick(1, 1, 2)
        if turning == x.shape[-1]:
            y = turn(p, x, is_true)
        else:
            y = p.let(f"torch.cat([{turn(p, p.let(f'{x}[..., :{turning}]'), is_true)}, {x}[..., {turning}:]], -1)")
        p.output(narrowed(p, y))
    if not p.least["cat"] and is_joined:
        del p.least["rope"]


def _joined(p, shape):
    """Two norms that are spelt alike must be joined. Others may round at other points."""
    dim, is_alike = p.random.randrange(len(shape) - 1), not p.one_in(4)
    is_transposed = len(shape) > 2 and p.one_in(2)
    eps, parts = p.pick(1e-6, 0.1), []
    with claim(p, "cat") if is_alike else contextlib.nullcontext():
        for size in (shape[dim], p.pick(1, 2, 7)):
            own = [*shape[:dim], size, *shape[dim + 1 :]]
            if is_transposed:
                own[0], own[-2] = own[-2], own[0]
            x, w = p.input(*own, dtype=p.dtype), p.input(shape[-1], dtype=p.dtype)
            with claim(p, "rms_norm") if is_alike else contextlib.nullcontext():
                n = p.let(f"F.rms_norm({x}, {x.shape[-1:]}, {w}, {eps})") if is_alike else rms_norm(p, x)
            parts.append(p.let(f"{n}.transpose(0, -2)") if is_transposed else n)
        return p.let(f"torch.cat([{', '.join(parts[:: p.pick(1, -1)])}], {p.pick(dim, dim - len(shape))})")


def _table(p, x, *columns, **options):
    leading = [p.pick(size, 1) for size in x.shape[:-1]]
    return p.input(*leading[p.pick(0, 0, 1) :], *columns, trained=False, **options)


def _pairs(p, x):
    spellings = f"{x}.unflatten(-1, (-1, 2)).unbind(-1)", f"({x}[..., ::2], {x}[..., 1::2])"
    return p.unpack(p.pick(*spellings))


def _interleaved(p, a, b):
    return p.let(
        f"torch.stack([{a}, {b}], -1).flatten(-2)", f"torch.cat([{a}[..., None], {b}[..., None]], -1).flatten(-2)"
    )


def _whole_tables(p, x, is_true):
    cos, sin = (_table(p, x, x.shape[-1]) for _ in "cs")
    a, b = _pairs(p, x)
    swapped = _interleaved(p, *((f"(-{b})", a) if is_true else p.pick((b, f"(-{a})"), (f"(-{a})", b), (b, a))))
    return p.let(f"{product(p, x, cos)} + {product(p, swapped, sin)}")


def _half_tables(p, x, is_true):
    half = x.shape[-1] // 2
    cos, sin = p.unpack(f"{_table(p, x, half, 2)}.unbind(-1)") if p.one_in(2) else (_table(p, x, half) for _ in "cs")
    a, b = _pairs(p, x)
    first, second = p.let(f"{a} * {cos} - {b} * {sin}"), p.let(f"{b} * {cos} + {a} * {sin}")
    return _interleaved(p, *((first, second) if is_true else (second, first)))


def _matrices(p, x, is_true):
    table, pairs = _table(p, x, x.shape[-1] // 2, 2, 2), p.let(f"{x}.reshape(*{x}.shape[:-1], -1, 1, 2)")
    left, right = (product(p, f"{table}[..., {column}]", f"{pairs}[..., {column}]") for column in (0, 1))
    return p.let(f"({left} {'+' if is_true else '-'} {right}).reshape({x}.shape)")


def _complex(p, x, is_true):
    turns = p.let(f"torch.view_as_complex({_table(p, x, x.shape[-1] // 2, 2, dtype=F32, plain=True)})")
    pairs = p.let(f"{p.cast(x, F32)}.unflatten(-1, (-1, 2)).clone(memory_format=torch.contiguous_format)")
    turned = product(p, f"torch.view_as_complex({pairs})" + ".conj()" * (not is_true), turns)
    return p.let(f"torch.view_as_real({turned}).flatten(-2)")
