import math

import numpy as np
import pytest

from pintpot import _native
from pintpot.engine import Sampling
from pintpot.engine.sampling import Sampler
from pintpot.errors import ModelError, RequestError

NONE = np.empty(0, np.int32)


def sampler(vocab, prompt=(), instruction_set=None, **fields):
    prompt = np.array(prompt, np.int32)
    return Sampler(Sampling(**fields), prompt, NONE, vocab, instruction_set=instruction_set)


def top_k(logits, k):
    return np.array([token for token, _ in sampler(len(logits)).sample(logits.copy(), k).top])


def picks(logits, count, prompt=(), **fields):
    picker = sampler(len(logits), prompt, **fields)
    return [picker.sample(np.array(logits, np.float32)).id for _ in range(count)]


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def plain_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """llama-server's chain, by sorting."""
    ids = np.argsort(-logits, kind="stable")[: top_k or None]
    mass = softmax(logits[ids])
    ids = ids[(mass.cumsum() - mass < top_p) & (mass >= min_p * mass[0])]
    probabilities = np.zeros(len(logits))
    probabilities[ids] = softmax(logits[ids] / temperature)
    return probabilities


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.6, "temperature": 3},
        {"top_p": 0.97},
        {"top_p": 0.8, "min_p": 0.02, "temperature": 0.7},
        {"top_p": 0.2, "temperature": 1000},
        {"min_p": 0.1, "temperature": 3},
        {"top_k": 10, "top_p": 0.7, "temperature": 2},
        {"top_k": 20, "top_p": 0.95, "min_p": 0.15, "temperature": 0.7},
    ],
)
@pytest.mark.parametrize("ties", [False, True])
def test_draws_follow_the_distribution(fields, ties):
    logits, draws = np.random.default_rng(1).normal(0, 2, 700).round(0 if ties else 5), 4000
    expected = plain_distribution(logits, **fields) * draws
    seen = np.bincount(picks(logits, draws, seed=0, **fields), minlength=len(logits))
    assert not seen[expected == 0].any()
    common = expected >= 10
    # Chi-squared, with the rare tokens as one class; the bound is five standard deviations.
    statistic = ((seen - expected)[common] ** 2 / expected[common]).sum()
    statistic += (seen - expected)[~common].sum() ** 2 / max(expected[~common].sum(), 1)
    assert statistic < common.sum() + 5 * math.sqrt(2 * common.sum())


@pytest.mark.parametrize("vocab", [1, 63, 64, 1000, 248_320])
@pytest.mark.parametrize("k", [1, 15, 20, 5000])
def test_top_k_equals_a_stable_sort(vocab, k):
    logits = np.random.default_rng(k).normal(size=vocab).round(1).astype(np.float32)
    logits[::7] = -np.inf
    logits[-1] = 9
    best = np.argsort(-logits, kind="stable")[:k]
    assert top_k(logits, k).tolist() == best[logits[best] > -np.inf].tolist()


def test_top_k_under_a_grammar_gives_only_the_few_allowed():
    logits = np.full(248_320, -np.inf, np.float32)
    logits[[5, 248_319, 70_000]] = [1, 3, 2]
    assert top_k(logits, 20).tolist() == [248_319, 70_000, 5]


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
)
def test_the_extremes_are_greedy(fields):
    assert picks([0.1, 0.3, 0.2], 20, **fields) == [1] * 20


def test_seeds_repeat_and_differ():
    seeds = [0, 1, -1, 2**80 + 5, None, None]
    runs = [tuple(picks(np.zeros(99), 12, seed=seed)) for seed in seeds]
    assert len(set(runs)) == len(seeds)
    assert tuple(picks(np.zeros(99), 12, seed=-1)) == runs[2]


@pytest.mark.parametrize(
    ("logits", "prompt", "fields", "expected"),
    [
        ([3, 2, 0], [], {"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ([3, 2, 0], [], {"frequency_penalty": 0.8}, [0, 0, 1, 0]),
        ([3, 2, 0], [], {"repeat_penalty": 2}, [0, 1, 0, 0]),
        ([-2, -3, -9], [], {"repeat_penalty": 2}, [0, 1, 0, 0]),
        ([3, 2, 0], [0], {"presence_penalty": 1.5}, [1, 0, 0, 0]),
        ([3, 2, 0], [0, 2], {"presence_penalty": 9, "repeat_last_n": 1}, [0, 1, 0, 1]),
        ([3, 2, 0], [0], {"presence_penalty": 9, "repeat_last_n": 0}, [0, 0, 0, 0]),
        ([3, 2, 0], [0] + [2] * 99, {"presence_penalty": 9, "repeat_last_n": -1}, [1, 0, 0, 0]),
        ([3, 2, 0], [], {"logit_bias": {0: -math.inf, 2: 2.5}}, [2, 2, 2, 2]),
        ([3, 2, 0], [2], {"logit_bias": {2: 5}, "repeat_penalty": 2}, [0, 2, 2, 2]),
    ],
)
def test_bias_then_penalties(logits, prompt, fields, expected):
    assert picks(logits, 4, prompt, temperature=0, **fields) == expected


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("last_n", [7, 900, -1])
def test_penalties_over_a_real_vocabulary_in_short_and_long_windows(instruction_set, last_n):
    rng = np.random.default_rng(0)
    prompt = rng.choice(rng.integers(248_319, size=600), 5000)
    logits = rng.normal(size=248_319).astype(np.float32)
    fields = {"repeat_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.5}
    picker = sampler(len(logits), prompt, instruction_set, repeat_last_n=last_n, **fields)
    for _ in range(3):
        counts = np.bincount(prompt[-last_n:] if last_n > 0 else prompt, minlength=len(logits))
        lowered = np.where(logits > 0, logits / 1.3, logits * 1.3) - counts * 0.1 - 0.5
        token = picker.sample(row := logits.copy(), 1)
        np.testing.assert_allclose(row, np.where(counts, lowered, logits), atol=1e-6)
        assert token.logprob == pytest.approx(np.log(softmax(logits)[token.id]), abs=1e-5)
        prompt = np.append(prompt, token.id)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("where", [0, 255, 300, 1002])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_logit_that_is_no_number_is_found_anywhere(instruction_set, where, value):
    logits = np.zeros(1003, np.float32)
    logits[where] = value
    with pytest.raises(ModelError, match=str(value)):
        sampler(len(logits), (), instruction_set).sample(logits)


def test_log_probabilities_come_from_the_raw_logits():
    logits = np.array([1, 3, 2, 0], np.float32)
    expected = np.log(softmax(logits))
    token = sampler(4, temperature=0.1, top_k=1, logit_bias={3: 50}).sample(logits, 2)
    assert (token.id, [i for i, _ in token.top]) == (3, [1, 2])
    assert [token.logprob, *(p for _, p in token.top)] == pytest.approx(expected[[3, 1, 2]])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(name, math.nan) for name in ("temperature", "top_p", "min_p", "presence_penalty")],
        ("temperature", -0.1),
        ("temperature", math.inf),
        ("top_k", -2),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("frequency_penalty", -math.inf),
        ("repeat_penalty", 0),
        ("repeat_last_n", -2),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: math.inf}),
    ],
)
def test_out_of_range_is_refused_by_name(field, value):
    with pytest.raises(RequestError, match=field):
        Sampling(**{field: value})
