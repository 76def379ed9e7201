"""A back end that samples, with steps queued ahead, gives the answers that whole logits give."""

import random
from dataclasses import replace

import numpy as np
import pytest

from pintpot.cli.bench import Stopwatch
from pintpot.core.config import EngineConfig, SpeculationConfig
from pintpot.engine import Engine, Request, Sampling
from pintpot.engine.request import PromptImage
from pintpot.engine.sampling import Sampler
from pintpot.errors import DeviceError
from tests.support.driver import Run, alone, capacity_for, greedy, together
from tests.support.sample import sampled
from tests.support.sampling_backend import SamplingHashBackend, expected_candidates

USUAL = Sampling(top_k=20, top_p=0.95, presence_penalty=1.5, seed=1)
SETTINGS = [
    Sampling(temperature=0),
    USUAL,
    Sampling(0, frequency_penalty=0.5, repeat_penalty=1.25, repeat_last_n=5),
    Sampling(0.7, 4, min_p=0.3, seed=2, logit_bias={3: 2.0, 4: -np.inf, 49: -np.inf}),
    replace(USUAL, top_p=0),
]


class Grammar:
    """Rests, forbids a few tokens, forbids most, forces one or replaces one, by turns."""

    def __init__(self):
        self.count = 0

    @property
    def resting(self):
        return self.count % 10 < 3

    def restrict(self, logits):
        ids, turn = np.arange(len(logits)), self.count % 10
        if turn == 9:
            best = max([7, 8, 9], key=logits.item)
            logits[:] = -np.inf
            logits[best] = 0
        elif not self.resting:
            logits[ids % 6 > 0 if turn == 8 else ids % 9 == 0] = -np.inf

    def accept(self, token):
        self.count += 1
        return 11 if self.count % 17 == 0 else None


@pytest.fixture
def both(make_engine):
    """An engine that gets whole logits, one that gets candidates, and the second's back end."""

    def make(wrong_every=0, **options):
        engine, backend = make_engine(kind=SamplingHashBackend, wrong_every=wrong_every, **options)
        return make_engine(**options)[0], engine, backend

    return make


@pytest.mark.parametrize("sampling", SETTINGS)
@pytest.mark.parametrize("banned", [(), range(45, 50), (0, 5, 48, 49)])
def test_each_step_is_queued_before_the_last_is_read(both, sampling, banned):
    plain, engine, backend = both(banned=banned)
    request = Request([1, 2, 3], sampling, 80)
    assert alone(engine, request).ids == alone(plain, request).ids
    # A snapshot comes after the prompt's step, and no step comes after the last.
    assert backend.calls == ["queue", "wait", "queue", *["follow", "wait"] * 78, "wait"]


@pytest.mark.parametrize(
    "request_",
    [
        greedy([1], top_logprobs=1),
        Request([1], replace(USUAL, top_k=0), 4),
        Request([1], replace(USUAL, repeat_last_n=-1), 4),
    ],
)
def test_what_needs_whole_logits_gets_them(both, request_):
    plain, engine, backend = both()
    assert alone(engine, request_).events[:-1] == alone(plain, request_).events[:-1]
    assert backend.calls == []


@pytest.mark.parametrize("sampling", SETTINGS)
def test_a_grammar_stays_exact_and_seldom_needs_whole_logits(both, sampling):
    plain, engine, backend = both()
    found, expected = (
        alone(each, Request([1], sampling, 100, logits_processor=Grammar())).ids
        for each in (engine, plain)
    )
    assert found == expected
    assert 0 < backend.calls.count("row") < 25
    assert backend.calls.count("follow") > 33  # it overrules many guesses, and each costs two


def test_candidates_decide_a_restricted_token_only_when_no_other_logit_could():
    rng, empty, reads = np.random.default_rng(0), np.empty(0, np.int32), []

    class Mask:
        resting = False

        def restrict(self, logits):
            logits[forbidden] = -np.inf

        def accept(self, token):
            pass

    for seed in range(600):
        logits = (rng.normal(size=200) * rng.choice([1, 4])).round(1).astype(np.float32)
        forbidden = np.flatnonzero(rng.random(199) < rng.random())
        sampling = Sampling(
            rng.choice([0.5, 3]), 12, rng.choice([0.8, 1]), seed % 2 / 20, seed=seed
        )
        whole, few = (Sampler(sampling, empty, empty, 200, Mask()) for _ in range(2))
        best = expected_candidates(logits, few.selection([]))
        best = best._replace(read_row=lambda row=logits: reads.append(1) or row.copy())
        assert few.sample_among(best) == whole.sample(logits)
    assert 20 < len(reads) < 300


@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize("ending", ["stop", "cancel"])
def test_a_step_past_the_end_leaves_no_trace_in_the_cache(both, recurrent, ending):
    """The hash back end's logits change with anything stale in a page or a slot."""
    plain, engine, backend = both(recurrent=recurrent)
    prompt = [1] * 58
    ids = alone(plain, greedy(prompt, 12)).ids
    for last in (at for at in range(2, 9) if ids[at] not in ids[:at]):
        if ending == "stop":
            run = Run(greedy(prompt, 12, stop_tokens=frozenset([ids[last]])))
        else:
            run = Run(greedy(prompt, 12), lambda r, n=last: len(r.ids) > n and r.handle.cancel())
        assert alone(engine, run).ids == ids[: last + 1]
        assert backend.calls[-2:] == ["follow", "wait"]
        for kept in (last, last - 1):
            turn = greedy([*prompt, *ids[:kept], 40, 41])
            found = alone(engine, turn)
            assert found.ids == alone(plain, replace(turn, use_cache=False)).ids
            assert found.finish.cached_tokens >= len(prompt) + last * (kept == last)


def test_periodic_snapshots_are_taken_between_steps(both):
    plain, engine, _ = both(ctx_size=2048, ubatch_size=512)
    prompt = [1] * 1000
    turn = greedy([*prompt, *alone(engine, greedy(prompt, 60)).ids[:30], 45])
    found = alone(engine, turn)
    assert (found.finish.cached_tokens, found.ids) == (1024, alone(plain, turn).ids)


def test_ngram_drafts_take_over_where_the_text_repeats(both):
    plain, engine, backend = both(bias=9, speculation=SpeculationConfig.of("auto"))
    found = alone(engine, Request([0], replace(USUAL, presence_penalty=0.5), 200))
    assert found.ids == alone(plain, found.request).ids
    assert found.finish.drafts["ngram"].accepted > 100
    assert backend.calls.count("follow") >= 20


@pytest.mark.parametrize("seed", sampled(range(40), range(6)))
def test_crowds_that_are_preempted_shifted_and_misguessed_get_their_own_answers(both, seed):
    kind = ["none", "ngram", "auto", "mtp"][seed % 4]
    plain, engine, backend = both(
        *(seed % 3 * 4,),
        ctx_size=256,
        parallel=3,
        keep=4,
        bias=2,
        ram=200,
        recurrent=seed % 5 > 0,
        mtp=kind == "mtp",
        speculation=SpeculationConfig.of(kind),
    )

    def requests():
        rng = random.Random(seed)
        image = PromptImage(2, 2, 3, b"x", lambda: np.ones((6, 4), np.float32))
        return [
            Request(
                [rng.randrange(3)] * rng.randint(9, 90),
                rng.choice(SETTINGS),
                rng.randint(1, 220),
                frozenset(rng.sample(range(50), rng.randrange(2))),
                logits_processor=rng.choice([None, Grammar()]),
                images=[image] * rng.randrange(2),
            )
            for _ in range(5)
        ]

    found = [(run.ids, run.finish.reason) for run in together(engine, *requests())]
    assert found == [(run.ids, run.finish.reason) for run in together(plain, *requests())]
    assert ("follow" in backend.calls) == (kind != "mtp")


def test_a_failed_step_ends_its_requests_and_the_next_one_runs(both):
    plain, engine, backend = both()
    backend.before_step = lambda: 1 / (len(backend.steps) - 5)
    assert alone(engine, greedy([1], 20)).finish.reason == "error"
    backend.before_step = lambda: None
    assert alone(engine, greedy([1], 20)).ids == alone(plain, greedy([1], 20)).ids


def test_a_device_that_fails_while_a_row_is_read_stops_the_engine(monkeypatch):
    backend = SamplingHashBackend(capacity_for(128, 1, 32, 1))
    engine, noted = Engine(backend, EngineConfig(128, 1, 32)), backend._noted

    def fail():
        raise DeviceError("it fell off the bus")

    monkeypatch.setattr(backend, "_noted", lambda n, f, s: noted(n, fail if n == "row" else f, s))
    run = alone(engine, greedy([1], 100, logits_processor=Grammar()))
    assert run.finish.reason == "error"
    assert engine.wait_for_fault()


@pytest.mark.parametrize(
    ("mtp", "calls"),
    [(False, ["queue", *["follow", "wait"] * 2, "wait"]), (True, ["queue", "wait"] * 3)],
)
def test_bench_decodes_as_the_engine_does(mtp, calls):
    backend = SamplingHashBackend(capacity_for(128, 1, 32, 1), mtp=mtp)
    Stopwatch(backend, 32).decode(0, 3)
    assert backend.calls == calls
