"""The GPU's cache of experts that live in RAM: its results, and its policy."""

import numpy as np
import pytest

from pintpot.backends.gpu.moe_offload.expert_cache import EMPTY, ExpertCache
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from tests.backends.gpu.steps import CAPACITY, HALF, INT8, errors, feed
from tests.support.sample import sampled


@pytest.mark.parametrize("quant", ["IQ3_S", "F16"])
@pytest.mark.parametrize("cached", sampled([0, 1, 3, 4], [0, 3]))
def test_the_expert_cache_moves_logits_by_rounding_only(start, quant, cached):
    make = RandomWeights()
    model = make.model(make.attention(1, 1, 32, False), quant)
    one_expert = 3 * model.feed_forward.routed.gate.data[0].nbytes
    counts = [16, 3, 1]
    backend = start(model, CAPACITY, cpu_moe=1, cache=cached * one_expert)
    found, resident = feed(backend, counts), feed(start(model, CAPACITY), counts)
    assert errors(found, resident).max() < (INT8 if quant == "IQ3_S" else HALF)
    facts = backend.describe()
    assert facts["experts_cached"] == cached
    assert facts["expert_cache_hits"] + facts["expert_cache_misses"] == 2 * sum(counts)
    assert (facts["expert_cache_hits"] > 0, facts["expert_cache_misses"] > 0) == (
        cached > 0,
        cached < 4,
    )


def test_the_cache_takes_in_the_experts_that_are_in_use(start):
    make = RandomWeights()
    model = make.model(make.attention(1, 1, 32, False), "Q8_0")
    model.embedding.data[:] = model.embedding.data[5]  # so every token chooses the same two
    one_expert = 3 * model.feed_forward.routed.gate.data[0].nbytes
    backend = start(model, CAPACITY, cpu_moe=1, cache=2 * one_expert)
    feed(backend, [12])
    before = backend.describe()["expert_cache_misses"]
    assert before > 0, "the cache began with the right experts, so this proves nothing"
    backend._stages[0].device.synchronize("copy")
    feed(backend, [1], 12)  # they arrive during this step
    before = backend.describe()["expert_cache_misses"]
    found = feed(backend, [2], 13)
    assert backend.describe()["expert_cache_misses"] == before
    assert errors(found, feed(ReferenceBackend(model, CAPACITY), [15])[13:]).max() < INT8


def test_the_policy_follows_a_change_of_subject_and_never_shares_a_place():
    cache, random = ExpertCache(experts=1000, size=100), np.random.default_rng(0)
    for subject in (np.arange(80), np.arange(500, 580)):
        for token in range(200):
            if token == 150:
                cache.hits = cache.misses = 0
            used = np.r_[random.choice(subject, 9, replace=False), random.integers(1000)]
            cache.observe(used, 1)
            cache.arrived()
            _, arriving = cache.admit(2)
            held = cache.entries[cache.entries != EMPTY]
            assert len({*held, *arriving}) == len(held) + len(arriving) <= 100
        assert cache.hits > 0.88 * (cache.hits + cache.misses)


def test_a_prompt_counts_as_its_tokens_would_one_by_one():
    at_once, one_by_one = ExpertCache(2, 1), ExpertCache(2, 1)
    at_once.observe(np.zeros(256, int), 256)
    for _ in range(256):
        one_by_one.observe(np.zeros(1, int), 1)
    np.testing.assert_allclose(at_once.scores[0], one_by_one.scores[0], rtol=1e-4)


def test_the_most_used_experts_are_brought_in_first():
    cache = ExpertCache(experts=10, size=5)
    cache.observe(np.array([7, 7, 7, 3, 3, 9]), 1)
    assert cache.admit(2).experts.tolist() == [7, 3]


def test_an_entry_that_is_withdrawn_during_its_copy_is_never_published():
    cache = ExpertCache(experts=10, size=1)
    (expert,), (entry,) = cache.admit(1)
    assert cache.withdraw(entry) == expert
    cache.restore(entry)
    cache.arrived()
    assert (cache.entries == EMPTY).all()


def test_an_entry_is_used_again_only_when_all_of_its_pages_are_back():
    cache, admitted = ExpertCache(experts=10, size=1), []
    for change in (cache.withdraw, cache.withdraw, cache.restore, cache.restore):
        change(0)
        admitted.append(len(cache.admit(1).experts))
    assert admitted == [0, 0, 0, 1]


def test_an_unused_experts_score_never_becomes_a_denormal():
    cache = ExpertCache(experts=2, size=1)
    cache.observe(np.array([0]), 1)
    for _ in range(400):
        cache.observe(np.array([1]), 256)
        assert cache.scores[0] > np.finfo(cache.scores.dtype).tiny
