"""Random workloads under pressure: neither the cache nor company may change an answer."""

import random
from dataclasses import replace

import pytest

from pintpot.engine import Request, Sampling, chunking
from tests.engine.prefix_cache.agent_patterns import common_length
from tests.support.driver import Run, alone, assert_no_leaks, together

CTX_SIZE = 384


def random_run(rng, histories, use_cache):
    """A prompt that repeats, extends, trims or branches from an earlier one, or is new."""
    base = rng.choice(histories)
    keep = rng.choice([len(base), len(base), len(base) - rng.randint(1, 10), rng.randint(0, 300)])
    added = rng.choices(range(50), k=rng.choice([0, 1, 7, 30, 64, 150]))
    prompt = (base[: max(keep, 0)] + added)[: CTX_SIZE - 1] or [0]
    sampling = Sampling(temperature=rng.choice([0, 1]), presence_penalty=1, seed=rng.randrange(99))
    boundaries = rng.choices(range(CTX_SIZE), k=rng.choice([0, 2, 9]))
    max_tokens = rng.choice([0, 1, 5, 40, 120])
    request = Request(prompt, sampling, max_tokens, use_cache=use_cache, boundaries=boundaries)
    cancel_at = rng.choice([None, None, None, 1, 9])
    return Run(request, lambda run: len(run.ids) == cancel_at and run.handle.cancel())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("recurrent", "alignment", "use_cache"),
    [(True, 0, True), (True, 16, True), (False, 0, True), (True, 0, False), (True, 16, False)],
)
def test_answers_equal_cold_solo_answers(
    make_engine, monkeypatch, caplog, seed, recurrent, alignment, use_cache
):
    monkeypatch.setattr(chunking, "INTERVAL", 96)
    rng = random.Random(seed)
    options = {
        "ctx_size": CTX_SIZE,
        "ubatch_size": rng.choice([3, 8, 20, 64, 300]),
        "snapshots": rng.randint(0, 5),
        "keep": rng.choice([None, None, 0, 20]),
        "recurrent": recurrent,
        "alignment": alignment,
        "lends_pages": seed % 2 == 1,
        "rounding": not use_cache,  # resuming cuts a prompt elsewhere; nothing else may
    }
    sizes = [0, 3, 70, 200, 330, 900] if recurrent else [0, 3, 12, 40]
    load = {"parallel": rng.randint(1, 4), "ram": rng.choice(sizes), "disk": rng.choice(sizes)}
    busy, backend = make_engine(**load, **options)
    solo, _ = make_engine(parallel=1, **options)
    histories, reused = [[]], 0
    for _ in range(7):
        runs = [random_run(rng, histories[-8:], use_cache) for _ in range(rng.randint(1, 5))]
        victim, step = rng.choice(runs), len(backend.steps) + rng.randint(0, 30)
        backend.before_step = lambda v=victim, s=step, b=backend: (
            len(b.steps) == s and v.handle.cancel()
        )
        for run in together(busy, *runs):
            assert run.finish.error is None
            expected = alone(solo, replace(run.request, use_cache=False)).ids
            if run.finish.reason == "cancelled":
                expected = expected[: len(run.ids)]
            assert run.ids == expected
            histories += [run.request.prompt, run.request.prompt + run.ids]
            reused += run.finish.cached_tokens
        assert_no_leaks(busy)
        if load["disk"] and rng.random() < 0.3:
            busy.close()
            busy, backend = make_engine(**load, **options)
    assert (reused > 0) == use_cache
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("alignment", [0, 16])
def test_with_memory_enough_no_edit_reads_more_than_an_interval_again(
    make_engine, monkeypatch, seed, alignment
):
    monkeypatch.setattr(chunking, "INTERVAL", 64)
    rng = random.Random(seed)
    sizes = rng.randint(1, 3), rng.choice([8, 20, 64, 100, 300]), rng.randint(0, 5)
    engine, _ = make_engine(CTX_SIZE, *sizes, ram=10**6, alignment=alignment)
    histories = [[]]
    for _ in range(25):
        run = alone(engine, random_run(rng, histories[-8:], use_cache=True))
        prompt = run.request.prompt
        shared = max(common_length(prompt, earlier) for earlier in histories)
        assert shared - run.finish.cached_tokens <= 64
        histories.append(prompt + run.ids[:-1])
