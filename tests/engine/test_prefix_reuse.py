"""How much of a prompt is read again, in the patterns that chats and agents make."""

import logging

import pytest

from tests.support.driver import alone, greedy, reused, together

PROMPT = [i % 47 for i in range(200)]


def test_a_growing_conversation_reads_only_its_new_tokens(make_engine, caplog):
    engine, _ = make_engine()
    answer = alone(engine, greedy(PROMPT, 20)).ids
    with caplog.at_level(logging.INFO):
        assert reused(engine, PROMPT + answer + [1, 2, 3]) == 219
    assert "223 tokens: 219 reused" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "recurrent", "expected"),
    [
        (PROMPT, True, 199),
        ([*PROMPT[:198], 49, 49, 49], True, 198),  # the next turn drops "<think>\n"
        ([*PROMPT[:192], 49], True, 192),
        ([*PROMPT[:191], 49], True, 0),
        ([*PROMPT[:77], 49], False, 77),
    ],
)
def test_where_a_prompt_resumes(make_engine, prompt, recurrent, expected):
    engine, _ = make_engine(recurrent=recurrent)
    alone(engine, greedy(PROMPT, 20))
    assert reused(engine, prompt) == expected


def test_a_request_can_refuse_the_cache(make_engine):
    engine, _ = make_engine()
    alone(engine, greedy(PROMPT))
    assert reused(engine, PROMPT, use_cache=False) == 0


def test_one_slot_is_enough_for_a_growing_conversation(make_engine):
    engine, _ = make_engine(parallel=1, snapshots=0)
    answer = alone(engine, greedy(PROMPT)).ids
    assert reused(engine, PROMPT + answer) == 203


@pytest.mark.parametrize(("recurrent", "snapshots"), [(True, 2), (False, 0)])
def test_duplicates_are_dropped(make_engine, recurrent, snapshots):
    engine, _ = make_engine(recurrent=recurrent)
    for _ in range(3):
        alone(engine, greedy(PROMPT))
    held = engine.stats().device
    assert (held.pages, held.snapshots) == (4, snapshots)


def test_requests_that_share_a_prefix_share_its_pages(make_engine):
    engine, backend = make_engine(ctx_size=5 * 64)
    alone(engine, greedy(PROMPT, 1))
    together(engine, greedy([*PROMPT, 1], 9), greedy([*PROMPT, 2], 9))
    assert max(len(step) for step in backend.steps) == 2


def test_a_tool_loop_keeps_the_snapshot_at_the_last_user_turn(make_engine):
    engine, _ = make_engine(ctx_size=8192, parallel=1, ubatch_size=512, snapshots=8)
    turn = PROMPT * 10
    history = list(turn)
    for _ in range(30):
        history += alone(engine, greedy(history, 12)).ids + [48] * 30
    assert reused(engine, [*turn[:-2], 49, 49, 49]) == len(turn) - 2


def test_side_requests_keep_the_main_conversation(make_engine):
    engine, _ = make_engine(ctx_size=2560, parallel=1, ubatch_size=512, snapshots=2)
    main = PROMPT * 10
    alone(engine, greedy(main))
    for side in range(1, 11):
        alone(engine, greedy([side] * 40))
    assert reused(engine, [*main, 1]) >= len(main)


def test_pages_come_from_a_stale_conversation_before_the_live_one(make_engine):
    engine, _ = make_engine(ctx_size=1024, snapshots=8)
    alone(engine, greedy([48] * 600))
    alone(engine, greedy(PROMPT[:20], 1))
    alone(engine, greedy(PROMPT * 3, 1))
    assert reused(engine, PROMPT[:20]) == 19
    assert reused(engine, [48] * 600) == 0
