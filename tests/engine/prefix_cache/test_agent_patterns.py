"""Agents' patterns: at most 1,024 shared tokens are read again, and answers are the cold ones."""

from dataclasses import replace
from functools import partial

import pytest

from pintpot.engine import chunking
from tests.engine.prefix_cache.agent_patterns import PATTERNS, Day, a_working_day
from tests.support.driver import alone

ON_CPU = {"ctx_size": 5120, "ubatch_size": 512, "cache_ram": 64}

each_pattern = pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.__name__)


def hashed_day(make_engine, **options):
    cold, _ = make_engine(ctx_size=8192, ubatch_size=4096, recurrent=options.get("recurrent", True))

    def assert_same(run):
        assert run.events[:-1] == alone(cold, replace(run.request, use_cache=False)).events[:-1]

    return Day(lambda: make_engine(**{"ctx_size": 5120, **options})[0], assert_same)


@each_pattern
@pytest.mark.parametrize(("alignment", "ubatch_size"), [(0, 500), (64, 4096)])
def test_a_pattern_reads_little_again(make_engine, pattern, alignment, ubatch_size):
    day = hashed_day(
        make_engine, ram=9999, disk=9999, snapshots=7, alignment=alignment, ubatch_size=ubatch_size
    )
    pattern(day)
    assert max(day.reread) <= PATTERNS[pattern] + alignment


@pytest.mark.parametrize(
    "options",
    [
        {"snapshots": 0, "parallel": 1},
        {"snapshots": 0, "alignment": 64},
        {"snapshots": 2, "alignment": 64, "ubatch_size": 1000},
        {"recurrent": False},
    ],
    ids=str,
)
def test_the_disk_alone_is_enough(make_engine, options):
    a_working_day(hashed_day(make_engine, disk=9999, **{"ubatch_size": 4096, **options}))


@pytest.mark.parametrize(
    ("pattern", "shrink"),
    [
        (a_working_day, 8),
        *(pytest.param(pattern, 1, marks=pytest.mark.full) for pattern in PATTERNS),
    ],
)
def test_the_cpu_gives_the_cold_log_probabilities(
    real_engine, tmp_path, monkeypatch, pattern, shrink
):
    """To the bit, since with one-token answers all history is read in long spans."""
    monkeypatch.setattr(chunking, "INTERVAL", chunking.INTERVAL // shrink)
    cold = real_engine("tiny", **ON_CPU)

    def assert_same(run):
        assert run.events[0] == alone(cold, replace(run.request, use_cache=False)).events[0]

    warm = partial(real_engine, "tiny", slot_save_path=str(tmp_path), **ON_CPU)
    pattern(Day(warm, assert_same, answer_tokens=1, shrink=shrink))


@pytest.mark.full
def test_decoded_history_differs_from_cold_by_no_more_than_rounding(
    real_engine, tmp_path, monkeypatch
):
    """The yardstick is two cold runs: one rounds as prefill does, and one as decoding does."""
    monkeypatch.setattr(chunking, "INTERVAL", chunking.INTERVAL // 4)
    colds = [real_engine("tiny", **{**ON_CPU, "ubatch_size": size}) for size in (512, 8)]
    errors, rounding = [], []

    def assert_same(run):
        request = replace(run.request, max_tokens=1, top_logprobs=1024, use_cache=False)
        long, short = (dict(alone(cold, request).events[0].top) for cold in colds)
        for token, logprob in run.events[0].top:
            errors.append(abs(logprob - long[token]))
            rounding.append(abs(short[token] - long[token]))

    warm = partial(real_engine, "tiny", slot_save_path=str(tmp_path), **ON_CPU)
    a_working_day(Day(warm, assert_same, shrink=4))
    assert 0 < sum(errors) <= sum(rounding)
