"""What each step holds."""

import logging

import pytest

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
def test_the_youngest_is_pre_empted_and_its_answer_is_unchanged(make_engine, caplog, recurrent):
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
