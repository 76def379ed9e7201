"""The engine's prefix cache on this back end, which takes snapshots inside a span."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from pintpot.backends.reference import ReferenceBackend
from pintpot.engine import Engine
from tests.gpu.steps import HALF, TOKENS, errors
from tests.support.driver import alone, assert_no_leaks, capacity_for, greedy

CTX_SIZE = UBATCH_SIZE = 192
CAPACITY = capacity_for(CTX_SIZE, parallel=1, ubatch_size=UBATCH_SIZE, snapshots=1)


def first_logits(engine, request):
    run = alone(engine, request)
    assert run.finish.error is None
    logprobs = np.array([[logprob for _, logprob in sorted(run.events[0].top)]])
    return run.finish.cached_tokens, logprobs - logprobs.mean()


def test_prompts_resume_from_inside_a_span_and_from_ram(start, tiny, caplog):
    model = tiny("tiny-dense", "f32", slice(2, 4))
    first = TOKENS[:100].tolist()
    turns = [
        (first, 0, ""),
        (TOKENS[200:330].tolist(), 0, ""),  # takes every page and slot
        ([*first[:62], 1, 2], 0, ""),  # a snapshot inside a span cannot be rewound
        ([*first[:70], 1, 2, 3], 64, " from RAM"),
        ([*first[:97], *range(12)], 97, " from RAM"),  # the prompt's end can
    ]
    backend = start(model, CAPACITY)
    warm = Engine(backend, CTX_SIZE, 1, UBATCH_SIZE, cache_ram_bytes=32 * backend.slot_bytes)
    cold = Engine(ReferenceBackend(model, CAPACITY), CTX_SIZE, 1, UBATCH_SIZE)
    with closing(warm), closing(cold), caplog.at_level("INFO"):
        for prompt, reused, tier in turns:
            request = greedy(prompt, 1, top_logprobs=model.vocab_size, boundaries=[70])
            caplog.clear()
            cached, found = first_logits(warm, request)
            assert cached == reused
            assert f"{reused} reused{tier};" in caplog.text
            _, expected = first_logits(cold, replace(request, use_cache=False))
            assert errors(found, expected).max() < 3 * HALF
    assert_no_leaks(warm)
