"""Attention of a few new tokens: its spellings, what it takes in, its masks and its look-alikes."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support import decoding
from tests.support.compare import BF16, DEVICE, F16, F32, INF, NAN, build, check, rand, without_recompiling
from tests.support.decoding import attend, decode, filled, ints, repeated, scores_of, sdpa, slots, step, visible, write
from tests.support.formulas import gemma_norm
from tests.support.observe import check_fused, fusing, launches, lowered, rest_in_eager, sample, without_inductor

LOWEST = torch.finfo(BF16).min


def check_site(fn, *args, patterns="attention", takes=(), leaves=(), compiled=None):
    """fn has one attention site. Its op takes these arguments and not those. Returns the report."""
    with vendorfuse.record() as report, launches() as ran:
        check(fn, *args, compiled=compiled or without_inductor(fn))
    sites = [site for site in report.sites if "attention" in site.patterns]
    assert ["+".join(site.patterns) for site in sites if site.kernel] == [patterns] and ran["attention_decode"], report
    given = dict(sites[0].variant["axes"]["layouts"]).keys()
    assert given >= set(takes) and not given & set(leaves), given
    return report


def additive(mask, fill=LOWEST, dtype=BF16):
    return torch.zeros(mask.shape, dtype=dtype, device=DEVICE).masked_fill(~mask, fill)


def some_mask(batch=2, tokens=1, capacity=48):
    return rand(batch, 1, tokens, capacity) > -0.5


# Spellings


def interleaved_heads(q, keys, values, mask):
    return sdpa(q, keys.repeat_interleave(2, 1), values.repeat_interleave(2, 1), mask)


def as_transformers_writes_it(q, keys, values, mask):
    weights = F.softmax(scores_of(q, keys) + additive(mask, dtype=q.dtype), -1, dtype=torch.float32).to(q.dtype)
    return (F.dropout(weights, 0.1, training=False) @ repeated(values, q)).transpose(1, 2).contiguous()


def by_einsum(q, keys, values, mask):
    scores = torch.einsum("bhgtd,bhsd->bhgts", q.unflatten(1, (2, 2)) / 4, keys)
    return torch.einsum("bhgts,bhsd->bthgd", torch.where(mask[:, None], scores, -INF).softmax(-1), values)


def by_bmm(q, keys, values, mask):
    q, keys, values = (x.flatten(0, 1) for x in (q, repeated(keys, q), repeated(values, q)))
    return torch.bmm(torch.bmm(q * 0.2, keys.transpose(1, 2)).softmax(-1), values)


def capped(q, keys, values, mask):
    scores = torch.tanh(scores_of(q, keys) / 1.5) * 1.5
    return (scores + additive(mask, dtype=q.dtype)).softmax(-1) @ repeated(values, q)


def with_sinks(q, keys, values, mask):
    sinks = values[0, 0, 0, :4].clone().reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    logits = torch.cat([scores_of(q, keys) + additive(mask, dtype=q.dtype), sinks], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(values, q)


def bias_then_fill(q, keys, values, mask):
    scores = scores_of(q, keys) + repeated(values, q)[:1, :, None, :, 0]
    return scores.masked_fill(~mask, -1e9).softmax(-1) @ repeated(values, q)


def fill_then_bias(q, keys, values, mask):
    scores = scores_of(q, keys).masked_fill_(mask, -0.5) + values[:, :1, None, :, 0]
    return scores.softmax(-1) @ repeated(values, q)


def scores_in_float32(q, keys, values, mask):
    scores = (q.float() @ repeated(keys, q).float().mT).masked_fill(~mask, -INF) / 6
    return scores.softmax(-1).to(q.dtype) @ repeated(values, q)


SPELLINGS = {
    "expanded heads": attend,
    "repeat_interleave": interleaved_heads,
    "enable_gqa": lambda q, keys, values, mask: sdpa(q, keys, values, mask, enable_gqa=True),
    "its own scale": lambda q, keys, values, mask: sdpa(q * 0.5, keys, values, scale=0.3, enable_gqa=True),
    "an additive mask": lambda q, keys, values, mask: attend(q, keys, values, additive(mask, -INF, q.dtype)),
    "heads tiled, not repeated": lambda q, keys, values, mask: sdpa(q, *(x.repeat(1, 2, 1, 1) for x in (keys, values))),
    "narrower values": lambda q, keys, values, mask: attend(q, keys, values[..., :16], mask),
    "one cache for all sequences": lambda q, keys, values, mask: attend(q, keys[:1], values[:1], mask),
    "no batch": lambda q, keys, values, mask: sdpa(q[0], keys[0], values[0], mask[0], enable_gqa=True),
    **{
        fn.__name__: fn
        for fn in (
            filled, as_transformers_writes_it, by_einsum, by_bmm, capped, with_sinks, bias_then_fill, fill_then_bias,
            scores_in_float32,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize(("name", "tokens", "dtype"), sample(SPELLINGS, (1, 3), (BF16, F32), every=4), ids=str)
def test_spelling(name, tokens, dtype):
    q, _, _, keys, values = step(tokens=tokens, dtype=dtype)
    check_fused(SPELLINGS[name], "attention", q, keys, values, some_mask(tokens=tokens))


FILLS = {
    "full": lambda: torch.full([], -1e9, device=DEVICE),
    "full, in 16 bits": lambda: torch.full([], fill_value=-1e4, dtype=F16, device=DEVICE),
    "scalar_tensor": lambda: torch.scalar_tensor(-1e9, device=DEVICE),
    "tensor": lambda: torch.tensor(-1e9, device=DEVICE),
}


@pytest.mark.parametrize(("name", "dtype"), sample(FILLS, (F16, BF16), every=2), ids=str)
def test_a_fill_that_is_a_tensor_of_one_number(name, dtype):
    """In float16 -1e9 is an infinity, so a query that sees no key is NaN."""

    def fn(q, keys, values, mask):
        return torch.where(mask, scores_of(q, keys), FILLS[name]()).softmax(-1) @ repeated(values, q)

    (q, _, _, keys, values), mask = step(dtype=dtype), some_mask().clone()
    mask[0] = False
    check_fused(fn, "attention", q, keys, values, mask)


@pytest.mark.parametrize(
    ("heads", "width", "tokens", "capacity"),
    sample([(2, 2), (7, 1), (6, 2), (20, 1)], (16, 64, 80, 96, 256), (1, 2, 8), (33, 300), every=20),
    ids=str,
)
def test_sizes(heads, width, tokens, capacity):
    position = torch.arange(tokens, device=DEVICE) + capacity - 12
    check_site(decode, *step(1, *heads, tokens, capacity, width, F16), position, takes=["key_cache"])


def test_under_autocast():
    def fn(*args):
        with torch.autocast(DEVICE, BF16):
            return decode(*args)

    check_site(fn, *step(dtype=F32), ints(20), takes=["key_cache"])


# What stands before it


@pytest.mark.parametrize(
    ("rotation", "norm", "tokens"),
    sample(
        ("halves", "rotate_half", "rotate_every_two", "pairs_in_float32", "partial"), (False, True), (1, 2), every=3
    ),
)
def test_rotation(rotation, norm, tokens):
    turn = getattr(decoding, rotation)

    def fn(q, k, v, keys, values, position, cos, sin, q_weight, k_weight):
        if norm:
            q, k = gemma_norm(q, q_weight), F.rms_norm(k, (32,), k_weight, 1e-5)
        return decode(turn(q, cos, sin), turn(k, cos, sin), v, keys, values, position)

    columns = {"partial": 6, "halves": 16, "pairs_in_float32": 16}.get(rotation, 32)
    others = *(rand(2, 1, tokens, columns, dtype=BF16) for _ in range(2)), rand(32, dtype=BF16), rand(32, dtype=BF16)
    patterns, position = "rms_norm+" * norm + "rope+attention", ints(20, 21)[:tokens]
    report = check_site(fn, *step(tokens=tokens), position, *others, patterns=patterns, takes=["key_cache"])
    assert len(report.sites) == 1 and report.sites[0].variant["k"]["half"] == (6 if rotation == "partial" else 16)


@pytest.mark.smoke
def test_complex_rotation():
    table = torch.polar(rand(2, 16).abs(), rand(2, 16))

    def fn(q, k, v, *rest):
        return decode(decoding.as_complex(q, table), decoding.as_complex(k, table), v, *rest)

    report = check_site(fn, *step(tokens=2), ints(20, 21), patterns="rope+attention")
    assert report.sites[0].variant["k"]["half"] == 16


def test_the_cache_gets_eagers_bits():
    def fn(q, k, v, keys, values, position, cos, sin):
        return decode(decoding.rotate_half(q, cos, sin), decoding.rotate_half(k, cos, sin), v, keys, values, position)

    q, k, v, keys, values = step()
    rest, ours = (ints(7), *rand(2, 2, 1, 1, 32, dtype=BF16)), (keys.clone(), values.clone())
    with fusing("rope+attention"):
        without_inductor(fn)(q, k, v, *ours, *rest)
    fn(q, k, v, keys, values, *rest)
    assert torch.equal(ours[0], keys) and torch.equal(ours[1], values)


def test_a_norm_without_a_rotation():
    def fn(q, k, *rest):
        return decode(F.rms_norm(q, (32,)), F.rms_norm(k, (32,)), *rest)

    assert len(check_site(fn, *step(), ints(9), patterns="rms_norm+attention").sites) == 1


@pytest.mark.parametrize("case", ["other tables for k", "tables for each head", "k is returned", "turned backwards"])
def test_a_rotation_that_cannot_be_taken_leaves_the_rest(case):
    def fn(q, k, v, keys, values, position, cos, sin):
        if case == "tables for each head":
            cos, sin = cos * q[..., :16], sin * q[..., 16:]
            return decode(decoding.halves(q, cos, sin), k, v, keys, values, position)
        if case == "turned backwards":
            first, second = q.chunk(2, -1)
            q = torch.cat([first * cos + second * sin, second * cos - first * sin], -1)
            return decode(q, k, v, keys, values, position)
        k = decoding.halves(k, *((sin, cos) if case == "other tables for k" else (cos, sin)))
        y = decode(decoding.halves(q, cos, sin), k, v, keys, values, position)
        return (y, k) if case == "k is returned" else y

    patterns = "rope+attention" if case in ("other tables for k", "k is returned") else "attention"
    report = check_site(fn, *step(), ints(9), *rand(2, 1, 16, dtype=BF16), patterns=patterns, takes=["key_cache"])
    assert "k" not in report.sites[0].variant


def test_one_query_is_turned_for_each_sequence():
    def fn(q, keys, values, cos, sin):
        return attend(decoding.halves(q[:1].expand_as(q), cos, sin), keys, values)

    q, _, _, keys, values = step(dtype=F32)
    check_site(fn, q, keys, values, *rand(2, 2, 1, 1, 16), patterns="rope+attention")


# Caches


def assigned(k, v, keys, values, position):
    keys[:, :, position] = k
    values[:, :, position] = v


def counted(k, v, keys, values, position):
    write(k, v, keys, values, torch.arange(k.shape[2], device=DEVICE) + position[0])


def counted_from_two(k, v, keys, values, position):
    write(k, v, keys, values, torch.arange(2, end=2 + k.shape[2], device=DEVICE) + position[0])


def from_the_end(k, v, keys, values, position):
    assigned(k, v, keys, values, position - keys.shape[2])


def by_row(k, v, keys, values, position):
    rows = torch.arange(k.shape[0], device=DEVICE)[:, None]
    own = position - 9 * rows
    keys[rows, :, own] = k.transpose(1, 2)
    values[rows, :, own] = v.transpose(1, 2)


def scattered(k, v, keys, values, position):
    index = torch.stack([position, position - 9])[:, None, :, None].expand_as(k)
    keys.scatter_(2, index, k)
    values.scatter_(2, index, v)


def rows_swapped(k, v, keys, values, position):
    rows = ints(1, 0)[:, None]
    keys[rows, :, position[None]] = k.transpose(1, 2)
    values[rows, :, position[None]] = v.transpose(1, 2)


def sliced(k, v, keys, values, position):
    keys[:, :, 5 : 5 + k.shape[2]] = k
    values[:, :, 5 : 5 + k.shape[2]] = v


def apart(k, v, keys, values, position):
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position - 1, v)


def accumulated(k, v, keys, values, position):
    keys.index_add_(2, position, k)
    values.index_add_(2, position, v)


TAKEN = write, assigned, counted, counted_from_two, from_the_end, by_row, scattered
LEFT = rows_swapped, sliced, apart, accumulated


@pytest.mark.parametrize(("update", "tokens"), sample(TAKEN + LEFT, (1, 3), every=2))
def test_cache_update(update, tokens):
    def fn(q, k, v, keys, values, position):
        update(k, v, keys, values, position)
        return attend(q, keys, values, visible(keys, position))

    taken = {"takes" if update in TAKEN else "leaves": ["key_cache"]}
    check_site(fn, *step(tokens=tokens), ints(20, 21, 22)[:tokens], **taken)


def test_a_cache_laid_out_by_slot():
    def fn(q, k, v, keys, values, position):
        keys[:, position], values[:, position] = k.transpose(1, 2), v.transpose(1, 2)
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        return attend(q, keys, values, visible(keys, position))

    *new, keys, values = step(tokens=2)
    check_site(fn, *new, *(x.transpose(1, 2).contiguous() for x in (keys, values)), ints(4, 30), takes=["key_cache"])


@pytest.mark.parametrize("capacity", [48, 300])
def test_a_token_is_written_though_the_mask_hides_it(capacity):
    def fn(q, k, v, keys, values, position):
        write(k, v, keys, values, position)
        return attend(q, keys, values, ((slots(keys) > 10) & (slots(keys) < 40))[None])

    check_site(fn, *step(1, tokens=3, capacity=capacity), ints(2, 30, 47), takes=["key_cache"])


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, eager leaves either token")
def test_of_two_tokens_for_one_slot_the_later_stays():
    check_site(decode, *step(tokens=3), ints(20, 9, 20), takes=["key_cache"])


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process")
@pytest.mark.parametrize("position", [48, -1])
def test_a_position_outside_the_cache_is_an_error(position):
    with pytest.raises(Exception, match="outside the cache"):
        without_inductor(decode)(*step(), ints(position))


@pytest.mark.smoke
def test_a_growing_cache_compiles_once():
    def fn(q, k, v, keys, values):
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return attend(q, keys, values), filled(q, keys, values, slots(keys) > 2), keys, values

    compiled = without_inductor(fn, dynamic=True)
    with fusing("attention") as report:
        check(fn, *step(3, capacity=20), compiled=compiled)
        check(fn, *step(5, capacity=270), compiled=without_recompiling(compiled))
    assert len(lowered(report)) == 2


@pytest.mark.parametrize("update", [write, assigned])
def test_each_input_has_its_own_dynamic_sizes(update):
    def fn(q, k, v, keys, values, mask, position):
        update(k, v, keys, values, position)
        return attend(q, keys, values, mask)

    def args(batch, capacity):
        return *step(batch, capacity=capacity), some_mask(batch, capacity=capacity), ints(9)

    compiled = without_inductor(fn)
    check(fn, *args(2, 20), compiled=compiled)
    check_site(fn, *args(3, 24), takes=["key_cache"], compiled=compiled)
    check(fn, *args(5, 30), compiled=without_recompiling(compiled))


@pytest.mark.slow
@pytest.mark.fuses
@pytest.mark.usefixtures("as_users_run")
def test_a_larger_cache_runs_under_inductor():
    """As when a later `generate()` is longer. From the second size on, the sizes are dynamic."""
    compiled = build(decode)
    for capacity in (40, 300, 2100):
        call = without_recompiling(compiled) if capacity > 300 else compiled
        with launches() as ran:
            check(decode, *step(capacity=capacity), ints(capacity - 9), compiled=call)
        assert ran["attention_decode"]


def test_layers_share_a_cache_and_steps_follow_each_other():
    def fn(q, k, v, keys, values, position):
        before = attend(q, keys, values)
        first = decode(q, k, v, keys, values, position)
        shared = attend(first, keys, values, visible(keys, position))
        return before, decode(shared, v, k, keys, values, position + 1), keys.sum()

    with fusing("attention") as report:
        check(fn, *step(dtype=F32), ints(20))
    assert len(lowered(report)) == 4


def test_the_cache_is_read_between_its_write_and_the_attention():
    def fn(q, k, v, keys, values, position):
        write(k, v, keys, values, position)
        return keys * 2, attend(q, keys, values)

    check_site(fn, *step(), ints(20), leaves=["key_cache"])


@pytest.mark.parametrize("updated", ["the cache", "a copy of the cache", "the bias"])
def test_an_update_in_place_follows_the_write(updated):
    def fn(q, k, v, keys, values, position, bias):
        keys = keys + 1 if updated == "a copy of the cache" else keys
        write(k, v, keys, values, position)
        if updated == "the bias":
            return bias.add_(scores_of(q, keys)).softmax(-1) @ repeated(values, q)
        return attend(q, keys.mul_(0.5), values)

    check_site(fn, *step(dtype=F32), ints(20), rand(2, 4, 1, 48), leaves=["key_cache"])


def test_transposed_keys_pass_the_self_check(monkeypatch):
    def fn(q, transposed, values):
        return (q @ transposed).softmax(-1) @ values

    monkeypatch.setenv("VENDORFUSE_SELF_CHECK", "1")
    monkeypatch.setenv("VENDORFUSE_TARGET", "sm80")
    q, _, _, keys, values = step(1, 1, 1)
    check_site(fn, q, keys.mT, values)


def test_all_layers_in_one_tensor():
    def fn(q, k, v, cache, position):
        for layer in cache:
            q = decode(q, k, v, layer[0], layer[1], position)
        return q

    with fusing("attention") as report:
        check(fn, *step(dtype=F32)[:3], rand(2, 2, 2, 2, 48, 32), ints(20), compiled=without_inductor(fn))
    assert len(lowered(report)) == 2


# Masks


@pytest.mark.parametrize(
    ("fn", "capacity"),
    sample(
        (
            attend,
            filled,
            functools.partial(filled, fill=LOWEST),
            lambda q, keys, values, mask: filled(q, keys, values, mask, fill=-3.0),
            as_transformers_writes_it,
            with_sinks,
        ),
        (48, 300),
        every=2,
    ),
)
def test_padding_holes_and_a_row_that_sees_nothing(fn, capacity):
    q, _, _, keys, values = step(3, 4, 1, tokens=2, capacity=capacity)
    mask = some_mask(3, 2, capacity) & (slots(keys) > ints(0, capacity - 9, 20).view(3, 1, 1, 1))
    mask[2, :, 0] = False
    check_site(lambda *args: fn(*args), q, keys, values, mask)


@pytest.mark.parametrize(("fill", "dtype"), [(None, BF16), (-INF, BF16), (LOWEST, BF16), (-1e9, F32), (-65504, F16)])
def test_slots_outside_the_live_ones_are_never_read(fill, dtype):
    q, _, _, keys, values = step(capacity=100, dtype=dtype)
    live = (slots(keys) >= ints(0, 37)[:, None]) & (slots(keys) < ints(5, 70)[:, None])
    mask = live[:, None, None] if fill is None else additive(live[:, None, None], fill, dtype)
    compiled, hidden = without_inductor(attend), ~live[:, None, :, None]
    with fusing("attention"):
        clean = compiled(q, keys, values, mask)
        assert torch.equal(clean, compiled(q, keys.masked_fill(hidden, NAN), values.masked_fill(hidden, NAN), mask))


def test_a_moderate_bias_hides_nothing():
    q, _, _, keys, values = step(dtype=F32)
    keys[:, :, 40] = 4000 * q[:, ::2, 0]
    check_site(attend, q, keys, values, additive(slots(keys)[None] < 9, -1e4, F32))


def test_nan_in_live_data_reaches_the_result():
    q, _, _, keys, values = step(capacity=300, dtype=F32)
    keys[0, 0, 280, 3], values[1, 1, 5, 7], values[1, 0, 299, 2] = NAN, NAN, INF
    check_site(filled, q, keys, values, slots(keys) > 1)


def test_a_mask_is_summarised_once_unless_it_changes():
    def fn(q, keys, values, mask, changes):
        for layer in range(3):
            q = attend(q, keys, values, mask[..., :48])
            if changes:
                mask[..., 30 + layer] = True
        return q

    q, _, _, keys, values = step(dtype=F32)
    for changes in (False, True):
        graphs = []
        compiled = torch.compile(fn, backend=functools.partial(keeping, graphs))
        with fusing("attention"):
            check(fn, q, keys, values, slots(keys)[None] < 9, changes, compiled=compiled)
        assert graphs[0].count("live_keys.default(") == 1 - changes


def test_two_readers_of_a_mask_end_in_the_other_order():
    def fn(q, k, v, keys, values, position, others, mask):
        weights = scores_of(q, others).masked_fill(mask, -INF).softmax(-1)
        write(k, v, keys, values, position)
        second = scores_of(q, keys).masked_fill(mask, -INF).softmax(-1) @ repeated(values, q) * 2
        return weights @ repeated(others, q), second

    args = *step(dtype=F32), ints(3), rand(2, 2, 48, 32), torch.arange(48, device=DEVICE) > 9
    with fusing("attention") as report:
        check(fn, *args, compiled=without_inductor(fn))
    assert len(lowered(report)) == 2


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_replicated_dtensors():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def on_replicas(*args):
        return without_inductor(filled)(*(DTensor.from_local(x, mesh, [Replicate()]) for x in args)).to_local()

    q, _, _, keys, values = step(dtype=F32)
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh = init_device_mesh(DEVICE, (1,))
        check_site(filled, q, keys, values, some_mask(), compiled=on_replicas)
    finally:
        torch.distributed.destroy_process_group()


def keeping(graphs, gm, inputs):
    forward = rest_in_eager(gm, inputs)
    graphs.append(gm.code)
    return forward


@pytest.mark.smoke
def test_the_layers_counters_advance_in_one_call():
    def fn(q, k, v, caches, counts):
        for (keys, values), count in zip(caches, counts):
            position = torch.arange(2, device=DEVICE) + count
            count.add_(2)
            write(k, v, keys, values, position)
            q = attend(q, keys, values)
        return q

    def flat(run):
        return lambda q, k, v, a, b, c, d, *counts: run(q, k, v, [(a, b), (c, d)], counts)

    graphs, args = [], (*step(tokens=2, dtype=F32), *step(dtype=F32)[3:], ints(5)[0], ints(9)[0])
    with fusing("attention"):
        check(flat(fn), *args, compiled=flat(torch.compile(fn, backend=functools.partial(keeping, graphs))))
        check(flat(fn), *args, compiled=flat(build(fn)))
    assert graphs[0].count("_foreach_add_(") == 1


def test_the_report_of_a_boolean_mask_is_valid_json():
    report = vendorfuse.explain(decode, "sm90")(*step(), ints(9))
    assert lowered(report) == ["attention"] and '"FILL": "-Infinity"' in json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize(
    ("target", "dtype", "capacity", "is_masked", "kernel"),
    [
        ("sm90", BF16, 2**16, True, "attention_decode"),
        ("sm80", F16, 1024, False, "attention_decode"),
        ("gfx942", BF16, 1024, True, "attention_decode"),
        ("sm90", BF16, 2**16, False, "sdpa"),
        ("sm90", F32, 1024, True, None),
        ("metax", BF16, 1024, True, None),
    ],
    ids=str,
)
def test_where_it_is_on_by_default(target, dtype, capacity, is_masked, kernel):
    q, keys = (torch.empty(1, *shape, 128, dtype=dtype, device="meta") for shape in ((32, 1), (8, capacity)))
    mask = torch.empty(1, capacity, dtype=torch.bool, device="meta") if is_masked else None
    report = vendorfuse.explain(attend, target)(q, keys, torch.empty_like(keys), mask)
    assert [site.kernel for site in report.sites] == [kernel], report


# Look-alikes


MISSES = {
    "causal": lambda q, keys, values: sdpa(q, keys, values, is_causal=True, enable_gqa=True),
    "not contiguous": lambda q, keys, values: attend(q, keys.mT.contiguous().cumsum(0).mT, values),
    "used elsewhere": lambda q, keys, values: ((w := scores_of(q, keys).softmax(-1)) @ repeated(values, q), w),
    "no scale, cap or mask": lambda q, keys, values: scores_of(q, keys).relu().softmax(-1) @ repeated(values, q),
    "scaled after": lambda q, keys, values: ((scores_of(q, keys) + q[..., :1]) * 2).softmax(-1) @ repeated(values, q),
    "that is no scale": lambda q, keys, values: (
        (scores_of(q, keys).masked_fill(slots(keys) > 9, -INF).tanh() * 2).softmax(-1) @ repeated(values, q)
    ),
    "do not pair": lambda q, keys, values: scores_of(q, keys).softmax(-1).mT @ q,
    "wide": lambda q, keys, values: attend(q.repeat(1, 1, 1, 9), keys.repeat(1, 1, 1, 9), values),
}


@pytest.mark.parametrize("reason", MISSES)
def test_near_miss(reason):
    q, _, _, keys, values = step(tokens=2, dtype=F32)
    with vendorfuse.record() as report:
        check(MISSES[reason], q, keys, values, compiled=without_inductor(MISSES[reason]))
    assert {site.kernel for site in report.sites} <= {"sdpa"}, report
    assert [reason in miss.reason for miss in report.near_misses] == [True], report


@pytest.mark.parametrize(("tokens", "grad"), [(9, False), (1, True)])
def test_a_prompt_and_training_stay_with_torchs_kernels(tokens, grad):
    q, _, _, keys, values = step(tokens=tokens)
    with vendorfuse.record() as report:
        check(attend, q, keys, values, grad=grad, compiled=without_inductor(attend))
    assert [site.kernel for site in report.sites] == ["sdpa"] and not report.near_misses


def test_a_long_chain_before_a_softmax():
    """A search that retraced its steps would never end."""

    def fn(x):
        for _ in range(60):
            x = x.sin()
        return x.softmax(-1)

    with fusing():
        check(fn, rand(2, 2, 8), compiled=without_inductor(fn))
