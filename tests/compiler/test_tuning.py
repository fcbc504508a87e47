"""Decode linears that no measured rule covers are timed on the card. Here the clock is a fake, and the rest is real."""

import concurrent.futures
import contextlib
import shutil
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import vendorfuse
from tests.patterns.test_gemv import arguments, gated, projection, weight
from tests.support.compare import BF16, check, needs_gpu, rand, without_recompiling
from tests.support.formulas import rms_norm
from tests.support.observe import deterministic_algorithms, launches, lowered, sample, without_inductor
from tests.support.quantized import SPELLINGS
from tests.support.ranks import on_two_ranks, pair_of_ranks  # noqa: F401
from vendorfuse.compiler.report import text
from vendorfuse.compiler.select import estimate
from vendorfuse.lowering import targets
from vendorfuse.lowering.targets.nvidia import Nvidia
from vendorfuse.lowering.targets.plans import GemmPlan, Tile
from vendorfuse.lowering.tuning import autotune, cache, card, chain, graphs, ranks
from vendorfuse.lowering.tuning.result import Timing

pytestmark = pytest.mark.usefixtures("unforced")
BLOCKS = 16, 32, 64  # of the fake card's candidates


@dataclass
class Card:
    us: dict = field(default_factory=lambda: {"0": 9.0, "1": 5.0, "2": 7.0, "baseline": 10.0, "reduction": 4.0})
    spread: float = 0.0
    free_bytes: int = 2**40
    timed: list = field(default_factory=list)  # the names in each timing

    def replay_us(self, replays, device, flush_bytes):
        self.timed.append(list(replays))
        return {name: [2 * self.us[name] * (1 + self.spread * i) for i in range(-2, 3)] for name in replays}


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """An sm80 whose chains are two calls long."""

    def candidates(self, shape):
        return [GemmPlan(Tile(1 if shape.rows == 1 else max(shape.rows, 16), block, 4), 64) for block in BLOCKS]

    found = Card()
    monkeypatch.setenv("VENDORFUSE_TARGET", "sm80")
    monkeypatch.setattr(Nvidia, "decode_candidates", candidates)
    monkeypatch.setattr(chain, "MIN_CALLS", 2)
    monkeypatch.setattr(chain, "MAX_CALLS", 2)
    monkeypatch.setattr(graphs, "timing_on", contextlib.nullcontext)
    monkeypatch.setattr(graphs, "captured", lambda work: (lambda: None, work()))
    monkeypatch.setattr(graphs, "replay_us", found.replay_us)
    monkeypatch.setattr(card, "name", lambda *_: "a card")
    monkeypatch.setattr(card, "free_bytes", lambda _: found.free_bytes)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(estimate, "can_time", lambda: True)
    return found


def compiled_sites(fn=gated, args=None):
    """As a new process would find them."""
    torch.compiler.reset()
    autotune.own_timing.cache_clear()
    with vendorfuse.record() as report:
        check(fn, *(args or arguments(1, BF16)), compiled=without_inductor(fn))
    return report


def linear_site(report):
    (site,) = (site for site in report.sites if "linear" in site.patterns)
    return site


def test_the_fastest_candidate_runs_and_the_report_has_both_times(fake):
    report = compiled_sites()
    site = linear_site(report)
    assert (site.kernel, site.us, site.inductor_us, site.awaits_timing) == ("linear_decode", 5.0, 10.0, False)
    assert site.launches[0].constants["BLOCK"] == BLOCKS[1]
    assert "5.0 us against Inductor's 10.0" in str(report) and fake.timed == [["0", "1", "2", "baseline"]]


@pytest.mark.parametrize(("baseline", "spread", "reason"), [(5.1, 0, "1.02 times"), (5.5, 0.1, "too noisy")])
def test_a_tie_or_a_noisy_result_goes_to_inductor(baseline, spread, reason, fake, tmp_path):
    fake.us["baseline"], fake.spread = baseline, spread
    report = compiled_sites()
    assert lowered(report) == ["rms_norm"] and reason in linear_site(report).reason
    assert f"5.0 us against Inductor's {baseline}" in str(report)
    assert len(fake.timed) == (chain.ATTEMPTS if spread else 1)
    assert len(list(tmp_path.glob("cache/vendorfuse/*"))) == (0 if spread else 1)


@pytest.mark.parametrize("name", sample(SPELLINGS, every=7))
def test_a_quantized_weight_is_timed_and_checked_even_where_floats_have_a_rule(name, fake, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "sm90")
    make, fn = SPELLINGS[name]
    site = linear_site(compiled_sites(fn, (rand(1, 96, dtype=BF16), *make(40, 96, BF16))))
    assert (site.kernel, site.us) == ("linear_decode", 5.0) and fake.timed == [["0", "1", "2", "baseline"]]


def test_layers_of_one_shape_share_a_timing_and_a_lost_add_goes_to_the_next_norm(fake, monkeypatch):
    def fn(x, gain, *weights):
        for w in weights:
            x = rms_norm(x + F.linear(x, w), gain)
        return x

    monkeypatch.setattr(estimate.Estimator, "_has_rival", lambda *_: True)  # as on a GPU
    fake.us["baseline"] = 1.0
    report = compiled_sites(fn, [rand(1, 32, dtype=BF16), rand(32, dtype=BF16), weight(32, 32), weight(32, 32)])
    assert lowered(report) == ["add+rms_norm"] * 2 and len(fake.timed) == 1


@pytest.mark.parametrize("fault", ["wrong", "unbuilt"])
def test_a_faulty_candidate_cannot_win(fault, fake, monkeypatch):
    def call(args, config, tag, call=chain.call):
        if config.candidate == 1 and fault == "unbuilt":
            raise RuntimeError("out of resource: shared memory")
        return [result * (1.2 if config.candidate == 1 else 1) for result in call(args, config, tag)]

    monkeypatch.setattr(chain, "call", call)
    with pytest.warns(UserWarning, match="failed its check") if fault == "wrong" else contextlib.nullcontext():
        site = linear_site(compiled_sites())
    assert (site.us, site.launches[0].constants["BLOCK"]) == (7.0, BLOCKS[2])


def test_short_of_memory_it_declines_and_tries_again_in_the_next_process(fake):
    fake.free_bytes = 2**20
    assert "has 1 MiB free" in linear_site(compiled_sites()).reason and not fake.timed
    fake.free_bytes = 2**40
    assert linear_site(compiled_sites()).kernel


def test_a_warm_compile_times_nothing_even_from_a_copy_of_the_cache(fake, tmp_path, monkeypatch):
    cold = linear_site(compiled_sites())
    shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "copy")
    monkeypatch.setattr(chain, "measure", None)
    assert linear_site(compiled_sites()) == cold


KEY = cache.Key("sample", "tag", False, "card", "driver", "torch", "triton")


@pytest.mark.parametrize(
    "damage",
    [lambda text: b"", lambda text: text[:-9], lambda text: b"\xff" + text, lambda t: t.replace(b"1", b"2", 1)],
)
def test_a_damaged_record_is_measured_again(damage, fake, tmp_path):
    cache.cached(KEY, lambda: Timing(1, 3))
    (record,) = tmp_path.glob("cache/vendorfuse/*")
    record.write_bytes(damage(record.read_bytes()))
    assert cache.cached(KEY, lambda: Timing(4, 5)) == cache.cached(KEY, None) == Timing(4, 5)


def test_each_part_of_the_key_counts_and_writers_may_race(fake, tmp_path):
    keys = [KEY, *(KEY._replace(**{name: "other"}) for name in KEY._fields)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: cache.cached(keys[i // 8], lambda: Timing(i // 8 + 1, 99)), range(8 * len(keys))))
    assert [cache.cached(key, None).us for key in keys] == list(range(1, len(keys) + 1))
    assert len(list(tmp_path.glob("cache/vendorfuse/*"))) == len(keys)


def test_deterministic_algorithms_ignore_even_a_cached_timing(fake):
    compiled_sites()
    with deterministic_algorithms():
        assert lowered(compiled_sites()) == ["rms_norm"]


def test_the_users_random_state_is_left_alone(fake):
    args = arguments(1, BF16)
    state = torch.get_rng_state()
    without_inductor(gated)(*args)
    assert fake.timed and torch.equal(state, torch.get_rng_state())


def test_row_counts_that_were_not_timed_go_to_the_blas(fake):
    def given(rows):
        x, *rest = arguments(rows, BF16)
        torch._dynamo.mark_dynamic(x, 0)
        return x, None, *rest[1:]

    compiled = without_inductor(gated)
    compiled(*given(3))
    for rows, count in ((8, 1), (9, 0)):
        with launches() as ran:
            check(gated, *given(rows), compiled=without_recompiling(compiled))
        assert ran["linear_decode"] == count


@pytest.mark.slow
def test_with_coordinate_descent_it_must_also_beat_inductors_own_kernel(fake):
    options = {"coordinate_descent_tuning": True}
    with vendorfuse.record() as report:
        check(
            projection, *arguments(1, BF16), compiled=torch.compile(projection, backend="vendorfuse", options=options)
        )
    assert not lowered(report) and linear_site(report).inductor_us == 4.0


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm100", "gfx90a", "gfx942", "gfx950"])
def test_without_a_card_the_site_is_lowered_for_the_card_to_confirm(target):
    report = vendorfuse.explain(gated, target)(*arguments(1, BF16))
    assert lowered(report) == ["rms_norm+linear"] and "if the card confirms it" in str(report)


def test_a_report_from_before_the_timings_still_renders():
    data = vendorfuse.explain(gated, "sm80")(*arguments(1, BF16)).to_dict()
    for name in ("us", "inductor_us", "awaits_timing"):
        del data["sites"][0][name]
    assert "linear_decode" in text.text(data) and "linear_decode" in text.text(data, detailed=True)


@pytest.mark.parametrize(("cores", "awaits_timing"), [(132, False), (114, True)])
@pytest.mark.parametrize("rows", [1, 8192])
def test_hoppers_rules_hold_only_on_a_card_like_theirs(rows, cores, awaits_timing, monkeypatch):
    monkeypatch.setattr(targets, "choose", lambda *_: replace(targets.named("sm90"), cores=cores))
    x, w = torch.empty(rows, 2048, dtype=BF16, device="meta"), torch.empty(8192, 2048, dtype=BF16, device="meta")
    (site,) = vendorfuse.explain(lambda x, w, up: F.silu(F.linear(x, w)) * F.linear(x, up))(x, w, w.clone()).sites
    assert site.kernel and site.awaits_timing == awaits_timing


@pytest.mark.slow
@on_two_ranks
def test_ranks_take_one_timing_and_none_waits_for_another():
    rank, found = dist.get_rank(), [None, None]

    def measure():
        dist.barrier()  # so that both measure
        return Timing(1 + rank, 2)

    dist.all_gather_object(found, ranks.agreed("both", measure))
    assert found[0] == found[1] and found[0].us in (1, 2)
    if rank == 0:
        assert ranks.agreed("one", lambda: Timing(3, 4)) == Timing(3, 4)
    dist.barrier()
    assert ranks.agreed("one", None) == Timing(3, 4)


@needs_gpu
@pytest.mark.parametrize(("rows", "options"), [(1, {}), (32, {}), (1, {"coordinate_descent_tuning": True})])
def test_a_real_timing(rows, options, monkeypatch, tmp_path):
    def fn(x, gain, w, up):
        y = rms_norm(x, gain)
        return F.silu(F.linear(y, w)) * F.linear(y, up)

    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    args = rand(rows, 1536, dtype=BF16), rand(1536, dtype=BF16), weight(4096, 1536), weight(4096, 1536)
    state = torch.cuda.get_rng_state()
    compiled = torch.compile(fn, backend="vendorfuse", options={"vendorfuse.target": "sm80", **options})
    with vendorfuse.record() as report, torch.inference_mode():
        compiled(*args)
    assert torch.equal(state, torch.cuda.get_rng_state())
    check(fn, *args, compiled=compiled)
    site = linear_site(report)
    assert 1 < site.us < 1000 and 1 < site.inductor_us < 1000, report
