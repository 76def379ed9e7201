"""A request's life: checks, ends, cancelling and failures."""

import math
import threading
from dataclasses import asdict

import numpy as np
import pytest

from benchmarks.streams import generate
from pintpot.core.config import EngineConfig, SpeculationConfig
from pintpot.engine import Engine, Finish, Request, Sampling
from pintpot.engine.request import DraftCounts
from pintpot.errors import ContextOverflowError, QueueFullError, RequestError
from tests.support.driver import PATIENCE, Run, alone, capacity_for, greedy, together
from tests.support.hash_backend import HashBackend


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([]), "empty"),
        (Request([1, 50]), "token id 50.*0 to 49"),
        (Request([-1]), "token id -1"),
        (Request([2**70]), "token id"),
        (Request([1.5]), "token id 1.5"),
        (Request([1], Sampling(logit_bias={50: 1.0})), "logit_bias holds token id 50"),
        (Request([1], Sampling(logit_bias=dict.fromkeys(range(50), -math.inf))), "every token"),
    ],
)
def test_bad_requests_are_refused_at_once(make_engine, request_, message):
    engine, _ = make_engine()
    with pytest.raises(RequestError, match=message):
        engine.submit(request_, print)


@pytest.mark.parametrize("field", ["max_tokens", "top_logprobs"])
def test_counts_cannot_be_negative(field):
    with pytest.raises(RequestError, match=field):
        Request([1], **{field: -1})


def test_one_request_can_fill_the_context_and_no_more(make_engine):
    engine, _ = make_engine(ctx_size=128)
    with pytest.raises(ContextOverflowError, match="128 tokens"):
        engine.submit(greedy([1] * 128), print)
    for length, limit in [(127, 10), (3, None), (127, None)]:
        finish = alone(engine, greedy([1] * length, limit)).finish
        assert (finish.reason, finish.generated_tokens) == ("length", 128 - length)


def test_a_back_end_too_small_for_the_settings_is_refused():
    with pytest.raises(ValueError, match="too small"):
        Engine(HashBackend(capacity_for(128, 1, 32, 0)), EngineConfig(129, 1, 32))


def test_a_stop_token_is_reported_and_ends_the_request(make_engine):
    engine, _ = make_engine()
    ids = alone(engine, greedy([1, 2, 3], 6)).ids
    run = alone(engine, greedy([1, 2, 3], 6, stop_tokens=frozenset([ids[2]])))
    assert (run.ids, run.finish.reason) == (ids[: ids.index(ids[2]) + 1], "stop")


def test_no_tokens_wanted_only_reads_the_prompt(make_engine):
    engine, backend = make_engine()
    run = alone(engine, greedy([1] * 50, 0, stop_tokens=frozenset([1])))
    assert (run.ids, run.finish.reason) == ([], "length")
    assert not any(span.outputs for step in backend.steps for span in step)
    assert alone(engine, greedy([1] * 60)).finish.cached_tokens == 50


def test_banned_tokens_are_never_picked(make_engine):
    engine, _ = make_engine(banned=range(2, 50))
    request = Request([1], Sampling(seed=0, logit_bias={7: 1e300}), 40)
    assert set(alone(engine, request).ids) == {0, 1}


def test_cancelling_a_prefill_stops_it_and_keeps_what_was_read(make_engine):
    engine, backend = make_engine()
    run = Run(greedy([1] * 500))
    backend.before_step = lambda: len(backend.steps) == 2 and run.handle.cancel()
    assert alone(engine, run).finish.reason == "cancelled"
    assert len(backend.steps) == 3
    assert alone(engine, greedy([1] * 500)).finish.cached_tokens == 3 * 32


def test_a_waiting_request_can_be_cancelled(make_engine):
    engine, _ = make_engine(parallel=1)
    second = Run(greedy([2]))
    first, _ = together(engine, Run(greedy([1]), lambda run: second.handle.cancel()), second)
    assert (first.finish.reason, second.finish.reason, second.ids) == ("length", "cancelled", [])


def test_closing_the_iterator_cancels(make_engine):
    engine, backend = make_engine(ctx_size=2**20, parallel=1)
    events = generate(engine, greedy([1], None))
    next(events)
    events.close()
    assert isinstance(list(generate(engine, greedy([2])))[-1], Finish)
    assert len(backend.steps) < 2**19


def test_a_raising_callback_cancels_only_its_own_request(make_engine):
    engine, _ = make_engine()
    bad, good = together(engine, Run(greedy([1], 9), lambda run: 1 / 0), greedy([2], 9))
    assert (bad.finish.reason, len(bad.ids)) == ("cancelled", 1)
    assert (good.finish.reason, len(good.ids)) == ("length", 9)


@pytest.mark.parametrize("method", ["step", "copy_slot", "copy_page", "rewind"])
def test_a_failing_back_end_fails_the_request_and_not_the_engine(make_engine, monkeypatch, method):
    engine, backend = make_engine()
    expected = alone(engine, greedy([1] * 20)).ids

    def fail(*args):
        raise MemoryError("out of pages")

    with monkeypatch.context() as patch:
        patch.setattr(backend, method, fail)
        finish = alone(engine, greedy([1] * 18 + [2] * 5)).finish
    assert (finish.reason, finish.error) == ("error", "A step failed: out of pages")
    assert alone(engine, greedy([1] * 20)).ids == expected


@pytest.mark.parametrize("top_logprobs", [0, 3])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damaged_logits_fail_their_request_alone(make_engine, monkeypatch, damage, top_logprobs):
    engine, backend = make_engine()
    step = backend.step

    def damaged(spans):
        logits = step(spans)
        if len(backend.steps) == 1:
            logits[0, 17] = damage
        return logits

    monkeypatch.setattr(backend, "step", damaged)
    bad, good = together(engine, greedy([1] * 9, top_logprobs=top_logprobs), greedy([2]))
    assert "probably damaged" in bad.finish.error
    assert good.finish.reason == "length"
    assert alone(engine, greedy([1] * 9)).finish.cached_tokens == 0


def test_closing_ends_running_and_waiting_requests(make_engine):
    engine, _ = make_engine(parallel=1)
    runs = together(engine, Run(greedy([1], None), lambda run: engine.close()), greedy([2]))
    assert all("closed" in run.finish.error for run in runs)
    with pytest.raises(RequestError, match="closed"):
        engine.submit(greedy([1]), print)


def test_the_queue_is_bounded_and_a_hang_up_frees_its_place_at_once(make_engine):
    engine, _ = make_engine(parallel=1, max_queue=2)
    runs = [Run(greedy([n])) for n in range(4)]
    with engine._changed:
        for run in runs[:3]:
            run.start(engine)
        with pytest.raises(QueueFullError, match="2 requests are waiting"):
            runs[3].start(engine)
        assert engine.stats().waiting == 3
        runs[1].handle.cancel()
        runs[3].start(engine)
    assert [run.finish.reason for run in runs] == ["length", "cancelled", "length", "length"]
    together(engine, *(greedy([n]) for n in range(3)))


class Forcing:
    """A logits processor that forces these tokens, and raises when it has no more."""

    def __init__(self, *tokens):
        self.left = list(tokens)

    def restrict(self, logits):
        logits[np.arange(len(logits)) != self.left[0]] = -np.inf

    def accept(self, token):
        assert token == self.left.pop(0)


def test_a_logits_processor_picks_the_tokens_and_log_probabilities_stay_raw(make_engine):
    engine, _ = make_engine()
    free = alone(engine, greedy([1], 1, top_logprobs=50)).events[0]
    worst = free.top[-1]
    run = alone(
        engine, Request([1], max_tokens=2, top_logprobs=50, logits_processor=Forcing(worst[0], 7))
    )
    assert (run.ids, run.events[0].logprob, run.events[0].top) == (
        [worst[0], 7],
        worst[1],
        free.top,
    )


@pytest.mark.parametrize(("tokens", "message"), [([5], "out of range"), ([5, 9], "logit_bias")])
def test_a_failing_logits_processor_fails_alone_and_keeps_its_prompt(make_engine, tokens, message):
    engine, _ = make_engine(banned=[9])
    bad, good = together(
        engine, greedy([1] * 40, logits_processor=Forcing(*tokens)), greedy([2], 9)
    )
    assert (bad.ids, bad.finish.reason, good.finish.reason) == ([5], "error", "length")
    assert message in bad.finish.error
    assert alone(engine, greedy([1] * 40)).finish.cached_tokens == 39


@pytest.mark.parametrize("method", ["export_page", "export_slot", "import_page", "import_slot"])
def test_a_failing_transfer_leaks_nothing(make_engine, monkeypatch, method):
    engine, backend = make_engine(ctx_size=256, parallel=1, snapshots=0, ram=999)
    expected = alone(engine, greedy([1] * 200)).ids
    alone(engine, greedy([2] * 200))
    with monkeypatch.context() as patch:
        patch.setattr(backend, method, lambda *args: 1 / 0)
        assert alone(engine, greedy([1] * 200)).finish.reason == "error"
    assert alone(engine, greedy([1] * 200)).ids == expected


def test_stats_add_up(make_engine):
    engine, backend = make_engine(parallel=1)
    seen = []
    watched = Run(greedy([1] * 100, 5), lambda run: seen.append(engine.stats()))
    finishes = [run.finish for run in together(engine, watched, greedy([1] * 100 + [2] * 30, 3))]
    assert (seen[0].running, seen[0].waiting, seen[0].active_pages) == (1, 1, 2)
    assert [stats.totals.generated_tokens for stats in seen] == [1, 2, 3, 4, 5, 5]
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.active_pages, stats.total_pages) == (0, 0, 0, 16)
    assert asdict(stats.totals) == {
        "requests": 2,
        "prompt_tokens": 230,
        "cached_tokens": 100,
        "generated_tokens": 8,
        "prompt_seconds": pytest.approx(sum(each.prompt_seconds for each in finishes)),
        "generation_seconds": pytest.approx(sum(each.generation_seconds for each in finishes)),
        "steps": len(backend.steps),
        "preemptions": 0,
        "context_shifts": 0,
        "drafts": {"ngram": asdict(DraftCounts()), "mtp": asdict(DraftCounts())},
    }


def test_an_idle_engine_sleeps_until_it_is_woken(make_engine, monkeypatch):
    engine, _ = make_engine(speculation=SpeculationConfig.of("auto"))
    waits, asleep, wait = [], threading.Event(), engine._changed.wait

    def watched(*timeout):
        waits.append(timeout)
        asleep.set()
        return wait(*timeout)

    run = Run(greedy([1] * 9), lambda run: monkeypatch.setattr(engine._changed, "wait", watched))
    alone(engine, run)
    assert asleep.wait(PATIENCE)
    assert waits == [(None,)]
