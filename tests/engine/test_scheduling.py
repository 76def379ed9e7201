"""What each step holds."""

import logging

import pytest

from pintpot.engine import Request, Sampling
from pintpot.engine.chunking import ChunkSizer
from pintpot.engine.scheduler import MAX_OVERTAKEN
from tests.support.driver import Run, alone, greedy, together


def shapes(backend):
    return [[(len(span.tokens), span.outputs) for span in step] for step in backend.steps]


@pytest.mark.parametrize(
    ("length", "chunks"),
    [(5, [5]), (32, [32]), (33, [24, 9]), (41, [32, 9]), (64, [32, 32]), (67, [32, 26, 9])],
)
def test_the_last_chunk_is_long_enough_to_rewind_and_alone_asks_for_logits(
    make_engine, length, chunks
):
    engine, backend = make_engine()
    alone(engine, greedy([1] * length, 1))
    assert shapes(backend) == [[(n, 0)] for n in chunks[:-1]] + [[(chunks[-1], 1)]]


def test_a_step_holds_every_decoder_and_one_chunk(make_engine):
    engine, backend = make_engine(parallel=3)
    together(engine, greedy([1] * 10, 4), greedy([2] * 64, 1), greedy([3] * 20, 2))
    assert shapes(backend) == [
        [(10, 1)],
        [(1, 1), (32, 0)],
        [(1, 1), (20, 1)],
        [(1, 1), (32, 1), (1, 1)],
    ]


def test_a_short_prompt_goes_next_during_a_long_one(make_engine):
    engine, backend = make_engine()
    short = Run(greedy([2] * 10, 1))
    backend.before_step = lambda: len(backend.steps) == 1 and short.start(engine)
    alone(engine, greedy([1] * 320, 1))
    assert shapes(backend)[:4] == [[(32, 0)], [(32, 0)], [(10, 1)], [(32, 0)]]


def test_a_prompt_that_cannot_fit_yet_waits_unread(make_engine):
    engine, backend = make_engine(ctx_size=256)
    together(engine, greedy([1] * 160, 3), greedy([2] * 160, 3))
    assert sum(n for step in shapes(backend) for n, _ in step) == 2 * 162


@pytest.mark.parametrize("recurrent", [True, False])
def test_the_newest_is_pre_empted_and_its_answer_is_unchanged(make_engine, caplog, recurrent):
    requests = [greedy([1] * 50, 180), greedy([2] * 50, 180)]
    options = {"ctx_size": 256, "recurrent": recurrent, "rounding": True}
    solo = [alone(make_engine(**options)[0], request).ids for request in requests]
    order = []
    runs = [Run(request, lambda run: order.append(run.request)) for request in requests]
    with caplog.at_level(logging.INFO):
        together(make_engine(**options)[0], *runs)
    assert caplog.text.count("the context is full") == 1
    assert [run.ids for run in runs] == solo
    assert order[-1] is requests[1]


def test_a_stream_gets_as_much_time_as_a_long_prefill(make_engine):
    engine, backend = make_engine(ctx_size=8192, ubatch_size=256)
    together(engine, greedy([1] * 6000, 1), greedy([2] * 10, 30))
    chunks = [index for index, step in enumerate(shapes(backend)) if (256, 0) in step]
    assert chunks[:3] == [0, 17, 31]  # a chunk lasts 16 steps of the stream, which then ends


def test_a_small_request_borrows_pages_that_a_long_prompt_has_yet_to_fill(make_engine):
    engine, backend = make_engine()
    progress = []  # of both prompts
    small = Run(greedy([2] * 40), lambda _: progress.append(prefilled(backend)))
    together(engine, greedy([1] * 1020, 1), small)
    assert 0 < max(progress) - 40 < 200
    assert (prefilled(backend) - 40, engine.stats().totals.preemptions) == (1020, 0)


def test_small_requests_pass_one_that_does_not_fit_but_not_for_ever(make_engine):
    engine, _ = make_engine()
    ended = []
    requests = [greedy([1] * 600, 200), greedy([2] * 600), *(greedy([n], 1) for n in range(3, 33))]
    runs = [Run(each, lambda run: run.done.is_set() and ended.append(run)) for each in requests]
    together(engine, *runs)
    engine.close()
    assert ended.index(runs[0]) == MAX_OVERTAKEN


def prefilled(backend):
    return sum(n for step in shapes(backend) for n, _ in step if n > 1)


@pytest.mark.parametrize("recurrent", [True, False])
def test_requests_with_one_prompt_share_its_prefill(make_engine, recurrent):
    engine, backend = make_engine(parallel=4, recurrent=recurrent)
    requests = [Request([1] * 200, Sampling(seed=seed), 9) for seed in range(4)]
    runs = together(engine, *requests)
    assert prefilled(backend) == 200
    assert max(len(step) for step in backend.steps) == 4
    assert [run.ids for run in runs] == [
        alone(make_engine(recurrent=recurrent)[0], each).ids for each in requests
    ]


def test_sub_agents_that_start_together_read_their_system_block_once(make_engine):
    engine, backend = make_engine(parallel=3)
    together(engine, *(greedy([1] * 400 + [n] * 50, boundaries=[400]) for n in (2, 3, 4)))
    assert prefilled(backend) == 400 + 3 * 50


def test_a_hang_up_does_not_strand_those_that_wait_to_share_its_prompt(make_engine):
    engine, backend = make_engine()
    first = Run(greedy([1] * 320))
    backend.before_step = lambda: len(backend.steps) == 2 and first.handle.cancel()
    _, second = together(engine, first, greedy([1] * 320))
    assert (second.finish.reason, second.finish.cached_tokens) == ("length", 96)


@pytest.mark.parametrize(
    ("alignment", "snapshots", "expected"),
    [
        (0, 9, [(700, []), (324, []), (1024, []), (352, []), (600, [])]),
        (64, 9, [(3000, [640, 1024, 2048, 2368])]),
        (64, 3, [(3000, [640, 1024, 2048])]),
        (64, 2, [(2048, [640, 1024]), (952, [320])]),
    ],
)
def test_a_back_end_that_can_snapshot_inside_a_span_is_not_split(
    make_engine, alignment, snapshots, expected
):
    engine, backend = make_engine(4096, 1, 4096, snapshots, alignment=alignment, ram=999)
    alone(engine, greedy([1] * 3000, 1, boundaries=[700, 2400, 2410, 2995]))
    spans = [span for step in backend.steps for span in step]
    assert [(len(s.tokens), [count for count, _ in s.snapshots]) for s in spans] == expected


@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({}, [1024, 236, 224, 224]),
        ({"disk": 999}, [1024, 126, 113, 112]),
        ({"alignment": 64}, [1024] * 3),
    ],
)
def test_slow_chunks_are_shortened_where_splitting_is_cheap(make_engine, options, chunks):
    engine, backend = make_engine(ctx_size=4096, ubatch_size=1024, **options)
    backend.step_seconds = 1
    alone(engine, greedy([1] * 3072, 1))
    assert [step[0][0] for step in shapes(backend)[:4]] == chunks


def test_a_first_chunk_deep_in_the_context_is_short_until_one_has_been_timed():
    sizer = ChunkSizer(1024, step_seconds=15)
    assert [sizer.size(depth) for depth in (0, 16384, 131072, 2**20)] == [1024, 1024, 128, 64]
    sizer.observe(131072, 128, seconds=3)
    assert [sizer.size(depth) for depth in (0, 131072, 262144)] == [1024, 640, 320]
