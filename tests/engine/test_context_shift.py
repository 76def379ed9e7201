"""With --context-shift, the model sees exactly the shorter history, recurrent state included."""

import numpy as np
import pytest

from pintpot.engine.context_shift import History, kept_tokens, shift
from pintpot.engine.images import SequenceImages
from tests.support.driver import alone, greedy

PROMPT = [i % 47 for i in range(200)]


@pytest.mark.parametrize(
    ("keep", "boundaries", "expected"),
    [(0, [], 1), (0, [30, 90], 30), (12, [30], 12), (-1, [30], 100), (500, [], 100)],
)
def test_what_keep_means(keep, boundaries, expected):
    prompt = History(np.arange(100), boundaries, SequenceImages())
    assert kept_tokens(keep, prompt, ctx_size=256) == expected
    assert kept_tokens(keep, prompt, ctx_size=40) == min(expected, 20)


@pytest.mark.parametrize("ctx_size", [2, 3, 9, 64])
def test_a_shift_keeps_the_start_and_the_end_and_leaves_room(ctx_size):
    for length in range(ctx_size, 4 * ctx_size):
        for kept in range(1, ctx_size // 2 + 1):
            history = History(np.arange(length), list(range(5, length, 7)), SequenceImages())
            tokens = shift(history, kept, ctx_size).tokens
            assert kept <= len(tokens) < ctx_size
            assert tokens.tolist() == [*range(kept), *range(length - len(tokens) + kept, length)]


@pytest.mark.parametrize("recurrent", [True, False])
def test_an_answer_goes_on_as_if_the_dropped_tokens_had_never_been(make_engine, recurrent):
    engine, _ = make_engine(ctx_size=256, keep=56, recurrent=recurrent)
    run = alone(engine, greedy(PROMPT, 200))
    assert (run.finish.reason, run.finish.truncated, len(run.ids)) == ("length", True, 200)
    assert (run.finish.prompt_tokens, engine.stats().totals.context_shifts) == (200, 2)
    plain, _ = make_engine(ctx_size=256, recurrent=recurrent)
    history, expected = list(PROMPT), []
    while len(expected) < 200:
        expected += (ids := alone(plain, greedy(history, None)).ids)
        history = history[:56] + (history + ids)[156:]
    assert run.ids == expected[:200]


def test_a_long_prompt_loses_whole_messages_and_its_next_turn_is_cached(make_engine):
    engine, _ = make_engine(ctx_size=256, keep=0)
    prompt, boundaries = PROMPT + PROMPT[::-1][:80], [40, 100, 160, 230]
    run = alone(engine, greedy(prompt, boundaries=boundaries))
    seen = prompt[:40] + prompt[160:]
    assert (run.finish.prompt_tokens, run.finish.truncated) == (len(seen), True)
    plain = alone(make_engine()[0], greedy(seen))
    assert (plain.ids, plain.finish.truncated) == (run.ids, False)
    turn = greedy(prompt + run.ids + [1] * 20, boundaries=boundaries)
    assert alone(engine, turn).finish.cached_tokens == len(seen) + 3
