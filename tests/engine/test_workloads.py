"""Random workloads under pressure: neither the cache nor company may change an answer."""

import random
from dataclasses import replace

import pytest

from pintpot.engine import Request, Sampling
from tests.support.driver import Run, alone, assert_no_leaks, together

CTX_SIZE = 384


def random_run(rng, histories, use_cache):
    """A prompt that repeats, extends, trims or branches from an earlier one, or is new."""
    base = rng.choice(histories)
    keep = rng.choice([len(base), len(base), len(base) - rng.randint(1, 10), rng.randint(0, 130)])
    added = rng.choices(range(50), k=rng.choice([0, 1, 7, 30, 64, 150]))
    prompt = (base[: max(keep, 0)] + added)[: CTX_SIZE - 1] or [0]
    sampling = Sampling(temperature=rng.choice([0, 1]), presence_penalty=1, seed=rng.randrange(99))
    request = Request(prompt, sampling, rng.choice([0, 1, 5, 40, 120]), use_cache=use_cache)
    cancel_at = rng.choice([None, None, None, 1, 9])
    return Run(request, lambda run: len(run.ids) == cancel_at and run.handle.cancel())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize("use_cache", [True, False])
def test_answers_equal_cold_solo_answers(make_engine, seed, recurrent, use_cache):
    rng = random.Random(seed)
    options = {
        "ctx_size": CTX_SIZE,
        "ubatch_size": rng.choice([3, 8, 20, 64, 100]),
        "recurrent": recurrent,
        "rounding": not use_cache,  # resuming cuts a prompt elsewhere; nothing else may
    }
    busy, backend = make_engine(parallel=rng.randint(1, 4), snapshots=rng.randint(0, 5), **options)
    solo, _ = make_engine(parallel=1, **options)
    histories, reused = [[]], 0
    for _ in range(6):
        runs = [random_run(rng, histories[-6:], use_cache) for _ in range(rng.randint(1, 5))]
        victim, step = rng.choice(runs), len(backend.steps) + rng.randint(0, 30)
        backend.before_step = lambda v=victim, s=step: len(backend.steps) == s and v.handle.cancel()
        for run in together(busy, *runs):
            assert run.finish.error is None
            expected = alone(solo, replace(run.request, use_cache=False)).ids
            if run.finish.reason == "cancelled":
                expected = expected[: len(run.ids)]
            assert run.ids == expected
            histories += [run.request.prompt, run.request.prompt + run.ids]
            reused += run.finish.cached_tokens
        assert_no_leaks(busy)
    assert (reused > 0) == use_cache
