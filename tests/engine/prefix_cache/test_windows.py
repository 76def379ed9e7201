"""The prefix cache and speculation on models with sliding layers, far past their window of 40."""

import random
from dataclasses import replace

import pytest

from pintpot.engine import Request, Sampling
from tests.support.driver import alone, greedy

SIZES = ["tiny-gpt-oss", pytest.param("tiny-gemma4", marks=pytest.mark.full)]


def text(seed, count):
    return random.Random(seed).choices(range(700), k=count)


def turn(*messages):
    ends = [sum(map(len, messages[: n + 1])) for n in range(len(messages))]
    tokens = [token for message in messages for token in message]
    return greedy(tokens, 3, top_logprobs=3, boundaries=ends[:-1])


def reused_rightly(engine, request):
    warm, cold = alone(engine, request), alone(engine, replace(request, use_cache=False))
    assert warm.events[:-1] == cold.events[:-1]
    return warm.finish.cached_tokens


@pytest.mark.parametrize("size", SIZES)
def test_the_cache_survives_an_edit_a_side_task_and_a_restart(real_engine, tmp_path, size):
    options = {"ctx_size": 640, "parallel": 1, "cache_ram": 64, "slot_save_path": str(tmp_path)}
    system, first, second = text(0, 150), text(1, 130), text(2, 140)
    engine = real_engine(size, **options)
    alone(engine, turn(system, first, second))

    edited = turn(system, first, text(3, 90))
    assert reused_rightly(engine, edited) == 280
    alone(engine, turn(text(4, 600)))  # it takes nearly every page, and the only running slot
    assert reused_rightly(engine, turn(system, first, [*second[:-4], *text(5, 50)])) == 416
    engine.close()

    engine = real_engine(size, **options)
    assert reused_rightly(engine, edited) == len(edited.prompt) - 1
    assert reused_rightly(engine, turn(system, text(6, 60))) == 150


@pytest.mark.parametrize("size", SIZES)
def test_drafts_change_no_bit(real_engine, size):
    """A bias keeps the text to three tokens, so that a random model's can be looked up."""
    sampling = Sampling(temperature=5, seed=1, logit_bias=dict.fromkeys([3, 4, 5], 99))
    request = Request(text(0, 100), sampling, 110, top_logprobs=2)
    plain, drafted = (
        alone(real_engine(size, ctx_size=256, spec_type=kind), request)
        for kind in ("none", "ngram")
    )
    assert drafted.events[:-1] == plain.events[:-1]
    counts = drafted.finish.drafts["ngram"]
    assert counts.drafted > counts.accepted >= 10
