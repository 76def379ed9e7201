"""The engine on this back end: snapshots inside a span, and drafts that rewind its slots."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.reference import ReferenceBackend
from pintpot.core.config import EngineConfig, SpeculationConfig
from pintpot.engine import Engine
from tests.backends.gpu.steps import HALF, TOKENS, errors
from tests.support.driver import alone, assert_no_leaks, capacity_for, greedy

CTX_SIZE = UBATCH_SIZE = 192
CAPACITY = capacity_for(CTX_SIZE, parallel=1, ubatch_size=UBATCH_SIZE, snapshots=1)


def first_logits(engine, request):
    run = alone(engine, request)
    assert run.finish.error is None
    logprobs = np.array([[logprob for _, logprob in sorted(run.events[0].top)]])
    return run.finish.cached_tokens, logprobs - logprobs.mean()


@pytest.mark.full
def test_prompts_resume_from_inside_a_span_and_from_ram(start, tiny, caplog):
    both = tiny("tiny-dense", "f32", slice(2, 4))
    first = TOKENS[:100].tolist()
    turns = [
        (first, 0, ""),
        (TOKENS[200:330].tolist(), 0, ""),  # takes every page and slot
        ([*first[:62], 1, 2], 0, ""),  # a snapshot inside a span cannot be rewound
        ([*first[:70], 1, 2, 3], 64, " from RAM"),
        ([*first[:97], *range(12)], 97, " from RAM"),  # the prompt's end can
    ]
    backend = start(both, CAPACITY)
    warm = Engine(
        backend, EngineConfig(CTX_SIZE, 1, UBATCH_SIZE, cache_ram_bytes=32 * backend.slot_bytes)
    )
    cold = Engine(ReferenceBackend(both, CAPACITY), EngineConfig(CTX_SIZE, 1, UBATCH_SIZE))
    with closing(warm), closing(cold), caplog.at_level("INFO"):
        for prompt, reused, tier in turns:
            request = greedy(prompt, 1, top_logprobs=both.vocab_size, boundaries=[70])
            caplog.clear()
            cached, found = first_logits(warm, request)
            assert cached == reused
            assert f"{reused} reused{tier};" in caplog.text
            _, expected = first_logits(cold, replace(request, use_cache=False))
            assert errors(found, expected).max() < 3 * HALF
    assert_no_leaks(warm)


def test_ngram_drafts_that_are_kept_and_refused_leave_the_answer_as_it_was(start, tiny):
    """Only two tokens may come, and every run of three is in the prompt: so each step drafts."""
    both = tiny("tiny-dense", "f32", slice(2, 4))
    request = greedy([0, 0, 0, 1, 0, 1, 1, 1, 0, 0, 1], 10, top_logprobs=2)
    config, banned = EngineConfig(CTX_SIZE, 1, UBATCH_SIZE), range(2, both.vocab_size)
    ngram = replace(config, speculation=SpeculationConfig.of("ngram", 3))
    drafting = Engine(start(both, CAPACITY), ngram, banned)
    plain = Engine(ReferenceBackend(both, CAPACITY), config, banned)
    with closing(drafting), closing(plain):
        found, expected = alone(drafting, request), alone(plain, request)
    drafts = found.finish.drafts["ngram"]
    assert drafts.drafted > drafts.accepted > 0
    assert found.ids == expected.ids
    logprobs = [[token.logprob for token in run.events[:-1]] for run in (found, expected)]
    np.testing.assert_allclose(*logprobs, atol=3 * HALF)
    assert_no_leaks(drafting)


@pytest.mark.full
def test_mtp_drafts_leave_the_answer_as_it_was(start, mtp_model):
    both, request = mtp_model(layers=slice(2, 4)), greedy(TOKENS[:12].tolist(), 5)
    sizes = CTX_SIZE, 1, UBATCH_SIZE
    drafting = Engine(
        start(both, CAPACITY), EngineConfig(*sizes, speculation=SpeculationConfig.of("mtp", 2))
    )
    plain = Engine(
        ReferenceBackend(both, CAPACITY),
        EngineConfig(*sizes, speculation=SpeculationConfig.of("none")),
    )
    with closing(drafting), closing(plain):
        found, expected = alone(drafting, request), alone(plain, request)
    assert found.finish.drafts["mtp"].drafted > 0
    assert found.ids == expected.ids
    assert_no_leaks(drafting)
