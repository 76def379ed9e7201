"""`auto` against a clock of the back end's own: it must find the gain, and never lose."""

import itertools
import random

import numpy as np
import pytest

from pintpot.core.config import SpeculationConfig
from pintpot.engine.speculative.acceptance import AcceptanceRates
from pintpot.engine.speculative.costs import DraftCosts
from pintpot.engine.speculative.ngram import PRIORS, PromptLookup
from tests.support.driver import Run, alone, greedy, together

CPU, GPU, PROHIBITIVE = 0.6, 0.05, 1e3  # what a token adds to a step of none
PASS = 0.1  # of a step of one


class NoRepeats:
    """Keeps the text from being looked up, and leaves it for a guess of the next token."""

    def __init__(self, backend, accuracy):
        self._rng = random.Random(0)
        self._text = [self._rng.randrange(40) for _ in range(4000)]
        self._at = self._ahead = 0
        self.accuracy = accuracy
        backend.draft_token = self._guess

    def restrict(self, logits):
        logits[self._text[self._at]] = 1e3

    def accept(self, token):
        self._at = self._ahead = self._at + 1

    def _guess(self, token):
        self._ahead += 1
        return self._text[self._ahead - 1] if self._rng.random() < self.accuracy else 49


@pytest.fixture
def speed(make_engine):
    """Relative to no speculation."""

    def measure(speculation, token_cost, accuracy=None, bias=0, tokens=400, streams=1, noise=0):
        mtp = accuracy is not None
        engine, backend = make_engine(2048, 4, bias=bias, mtp=mtp, speculation=speculation)
        backend.token_cost, backend.pass_cost = token_cost, PASS * (1 + token_cost)
        rng, stalls = random.Random(1), []

        def stall():
            stalls.append(noise * (1 + token_cost) * rng.expovariate(1) ** 2)
            backend.seconds += stalls[-1] * backend.step_seconds

        backend.before_step = stall
        processor = NoRepeats(backend, accuracy) if mtp else None
        together(
            engine,
            *(greedy([first], tokens, logits_processor=processor) for first in range(streams)),
        )
        taken = backend.seconds / backend.step_seconds - sum(stalls)
        return tokens * (1 + streams * token_cost) / taken

    return measure


@pytest.mark.parametrize("token_cost", [CPU, GPU, PROHIBITIVE])
@pytest.mark.parametrize("accuracy", [None, 0, 0.3, 0.6, 1])
def test_it_never_loses(speed, token_cost, accuracy):
    assert speed(SpeculationConfig.of("auto"), token_cost, accuracy, noise=0.2) > 0.97


def test_drafts_that_all_fail_cost_little_even_in_a_short_first_answer(speed):
    assert speed(SpeculationConfig.of("auto"), CPU, accuracy=0, tokens=64) > 0.98
    assert speed(SpeculationConfig.of("mtp"), CPU, accuracy=0, tokens=64) < 0.5


@pytest.mark.parametrize(("token_cost", "accuracy"), [(CPU, 0.9), (GPU, 0.6), (GPU, 0.9)])
def test_it_comes_close_to_the_best_fixed_length(speed, token_cost, accuracy):
    each = token_cost / (1 + token_cost) + PASS
    best = max(sum(accuracy**i for i in range(n + 1)) / (1 + n * each) for n in range(8))
    assert (
        speed(SpeculationConfig.of("auto"), token_cost, accuracy, tokens=1500, noise=0.05)
        > 0.88 * best
        > 1
    )


@pytest.mark.parametrize("streams", [1, 3])
def test_it_finds_the_gain_in_a_text_that_repeats(speed, streams):
    best = speed(SpeculationConfig.of("ngram"), GPU, bias=99, streams=streams)
    assert speed(SpeculationConfig.of("auto"), GPU, bias=99, streams=streams) > 0.85 * best > 2


def test_an_idle_layer_is_taken_up_again_once_it_is_right(make_engine):
    engine, backend = make_engine(2048, mtp=True, speculation=SpeculationConfig.of("auto"))
    processor, steps = NoRepeats(backend, accuracy=0), {}

    def react(run):
        steps[len(run.ids)] = len(backend.steps)
        processor.accuracy = len(run.ids) >= 300

    alone(engine, Run(greedy([0], 700, logits_processor=processor), react))
    assert steps[300] > 290
    assert steps[700] - steps[500] < 50


def test_a_layer_that_doubts_itself_but_is_right_drafts_deep(make_engine):
    engine, backend = make_engine(mtp=True, speculation=SpeculationConfig.of("auto"))
    backend.confidence = 0.001
    alone(engine, greedy([0], 300, logits_processor=NoRepeats(backend, accuracy=1)))
    assert len(backend.steps) < 75


def test_a_long_repeat_spares_the_layers_passes(make_engine):
    engine, backend = make_engine(bias=99, mtp=True, speculation=SpeculationConfig.of("auto"))
    drafts = alone(engine, greedy([*range(23)] * 3, 300)).finish.drafts
    assert drafts["ngram"].accepted > 240
    assert len(backend.drafted) < 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4], None),
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], [4, 5, 6]),  # the longest
        ([2, 3, 4, 4, 4, 2, 3, 5, 5, 5, 9, 2, 3], [5, 5, 5]),  # the latest
        ([1, 2, 1, 2], [1, 2, 1]),
        ([7, 7, 7], [7, 7, 7]),
        ([1, 2, 3, -5, -6, 1, 2], [3]),  # never into an image
        ([1, 2, -5, -6, 1, 2], None),
    ],
)
def test_what_prompt_lookup_proposes(text, expected):
    proposal = PromptLookup(AcceptanceRates(PRIORS), 2).propose(np.array(text, np.int32), 3)
    assert (proposal and proposal.tokens) == expected


@pytest.mark.parametrize("where", [0, 1, 62, 63, 64, 65, 100_000, 262_000])
def test_a_repeat_is_found_anywhere_in_a_full_context(where):
    text = np.arange(262_144, dtype=np.int32)
    text[-2:] = where, where + 1
    assert PromptLookup(AcceptanceRates(PRIORS), 2).propose(text, 2).tokens == [
        where + 2,
        where + 3,
    ]


def test_after_an_edit_it_resumes_near_where_it_broke_off():
    original = [*range(100, 120), 1, 2, 30, *range(200, 260), 1, 2, 40]
    lookup, copy = PromptLookup(AcceptanceRates(PRIORS), 2), [*range(100, 118)]
    assert lookup.propose(np.array(original + copy, np.int32), 1).tokens == [118]
    assert lookup.propose(np.array([*original, *copy, 9, 9, 9, 1, 2], np.int32), 1).tokens == [30]


def test_one_stalled_plain_step_does_not_make_drafts_look_free():
    costs, numbers = DraftCosts(1, 7), itertools.count()
    steps = [(0, 1), (1, 1.3)] * 4 + [(7, 3.1)] * 20 + [(0, 2.5), (5, 2.5), (5, 2.5)]
    for drafts, seconds in steps:
        costs.observe_step(next(numbers), drafts, seconds)
    assert min(costs.steps[1:]) == pytest.approx(1.3)
