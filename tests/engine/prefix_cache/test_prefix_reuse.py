"""How much of a prompt is read again, in the patterns that chats and agents make."""

import logging

import numpy as np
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


def test_an_edit_in_a_long_answer_resumes_within_it(make_engine):
    engine, _ = make_engine(ctx_size=2048)
    answer = alone(engine, greedy(PROMPT, 1200)).ids
    assert reused(engine, [*PROMPT, *answer[:1000], (answer[1000] + 1) % 50]) == 1024


def test_a_branch_point_gets_a_snapshot(make_engine):
    engine, _ = make_engine(snapshots=9)
    assert [reused(engine, [*PROMPT[:150], *[n] * 50]) for n in (47, 48, 49)] == [0, 0, 150]


def test_the_system_blocks_snapshot_outlives_the_conversation_that_made_it(make_engine):
    engine, _ = make_engine(ctx_size=512, snapshots=30)
    tasks = [[*PROMPT[:100], *[n] * 200] for n in range(10, 20)]
    assert [reused(engine, task, boundaries=[100]) for task in tasks] == [0] + [100] * 9


def test_two_conversations_that_each_fill_the_pool_swap_through_ram(make_engine, caplog):
    engine, _ = make_engine(ctx_size=1024, snapshots=0, ram=16 + 4 * 64)
    assert [reused(engine, [n] * 1000) for n in (1, 2)] == [0, 0]
    with caplog.at_level(logging.INFO):
        assert [reused(engine, [n] * 1000) for n in (1, 2, 1)] == [999] * 3
    assert caplog.text.count("reused from RAM") == 3


def test_titles_do_not_evict_a_conversation_that_fills_every_tier(make_engine):
    engine, _ = make_engine(ctx_size=8192, ubatch_size=512, snapshots=2, ram=4 * 64)
    main = PROMPT * 40
    alone(engine, greedy(main))
    for side in range(1, 41):
        alone(engine, greedy([side] * 300))
    assert reused(engine, [*main, 49]) >= len(main) - 1024


def test_short_of_memory_the_periodic_snapshots_and_the_latest_stay(make_engine):
    engine, _ = make_engine(ctx_size=8192, ubatch_size=512, snapshots=2, ram=10 * 64)
    history = []
    for turn in range(40):
        history += [turn] * 150
        assert reused(engine, history, 0) == 150 * turn
    for edit in range(5990, 0, -500):
        match = engine._tiers.tree.match(np.array(history[:edit], np.int32), edit)
        assert edit - match.tokens < 1024


@pytest.mark.parametrize(
    ("prompt", "fields", "said"),
    [
        ([49] * 9, {}, "0 reused; no cached prompt starts as it does"),
        (PROMPT, {"use_cache": False}, "0 reused; the request turned the cache off"),
        (PROMPT[:195], {}, "194 reused; all of it was seen before"),
        ([*PROMPT, 49], {}, "200 reused; it continues a cached prompt from token 200"),
        (
            [*PROMPT[:20], *[49] * 90],
            {"boundaries": [60]},
            "0 reused; it differs from the cache at token 20, in the tools or the first message; "
            "20 shared tokens are read again",
        ),
        (
            [*PROMPT[:75], *[49] * 90],
            {"boundaries": [60, 100]},
            "60 reused; it differs from the cache at token 75, 15 tokens after message boundary 1 "
            "of 2; 15 shared tokens are read again",
        ),
    ],
)
def test_the_log_says_where_and_why_the_prefix_broke(make_engine, caplog, prompt, fields, said):
    engine, _ = make_engine()
    reused(engine, PROMPT, 0, boundaries=[60])
    with caplog.at_level(logging.INFO):
        reused(engine, prompt, **fields)
    assert said in caplog.text


def test_the_log_tells_an_eviction_from_an_edit(make_engine, caplog):
    engine, _ = make_engine(ctx_size=256, recurrent=False)
    reused(engine, PROMPT)
    reused(engine, [49] * 100)
    with caplog.at_level(logging.INFO):
        reused(engine, PROMPT)
    assert "the cache ends at token 64, and what followed was evicted" in caplog.text
