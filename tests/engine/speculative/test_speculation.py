"""Speculation changes how many steps an answer takes, and nothing else."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from pintpot.core.config import SpeculationConfig
from pintpot.core.step import Span
from pintpot.engine import Request, Sampling, Token, engine_core
from pintpot.engine.prefix_cache.tree import descendants
from pintpot.engine.request import DraftCounts
from pintpot.engine.speculative import speculator
from pintpot.engine.speculative.acceptance import AcceptanceRates
from pintpot.engine.speculative.proposer import Proposal
from pintpot.engine.speculative.speculator import PROPOSERS
from tests.support.driver import Run, alone, greedy, together
from tests.support.hash_backend import successor

KINDS = ["ngram", "mtp", "auto"]
CYCLE = [*range(23), *range(23)]
GUESSABLE = {"bias": 3.5, "mtp": True}


class EveryFifth:
    """Forces each fifth token, and writes down how it was called."""

    def __init__(self, fail_at=None):
        self.calls = []
        self._fail_at = fail_at

    def restrict(self, logits):
        if len(self.calls) // 2 == self._fail_at:
            raise RuntimeError("the processor broke")
        if len(self.calls) % 10 == 8:
            logits[:] = -np.inf
            logits[7] = 0
        self.calls.append("restrict")

    def accept(self, token):
        self.calls.append(token)


def random_request(rng, earlier):
    start = rng.choice([[], *earlier])
    prompt = start[: rng.choice([len(start), rng.randint(0, len(start))])][:150]
    prompt += [rng.randrange(50), *CYCLE[rng.randrange(40) :]]
    sampling = Sampling(
        temperature=rng.choice([0, 0.4, 0.7]),
        top_k=rng.choice([0, 5]),
        top_p=rng.choice([1, 0.8]),
        presence_penalty=rng.choice([0, 0.3]),
        repeat_last_n=rng.choice([4, -1]),
        seed=rng.randrange(99),
    )
    stops = frozenset(rng.sample(range(50), rng.choice([0, 0, 1])))
    return Request(prompt, sampling, rng.randint(1, 130), stops, top_logprobs=rng.choice([0, 2]))


def told(run):
    finish = run.finish
    return run.events[:-1], finish.reason, finish.truncated


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"recurrent": False}, {"alignment": 8, "ram": 400}, {"keep": 5, "snapshots": 0}],
    ids=["recurrent", "dense", "aligned", "shifting"],
)
def test_crowded_requests_give_what_they_would_alone_without_drafts(make_engine, kind, options):
    sizes = {"ctx_size": 256, "parallel": 3, **GUESSABLE, **options}
    plain, _ = make_engine(**sizes)
    engine, _ = make_engine(**sizes, speculation=SpeculationConfig.of(kind))
    rng, earlier = random.Random(len(options)), []
    for _ in range(4):
        runs = together(engine, *(random_request(rng, earlier) for _ in range(4)))
        for run in runs:
            assert told(run) == told(alone(plain, replace(run.request, use_cache=False)))
        earlier += [[*run.request.prompt, *run.ids] for run in runs]
    totals = engine.stats().totals
    drafts = sum(totals.drafts.values(), DraftCounts())
    assert drafts.drafted > drafts.accepted > 50
    assert totals.preemptions
    assert totals.cached_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_counts_add_up_by_proposer(make_engine, kind):
    engine, backend = make_engine(**GUESSABLE, speculation=SpeculationConfig.of(kind))
    finishes = [alone(engine, greedy([first, *CYCLE[:20]], 90)).finish for first in (30, 31)]
    total = sum((each for finish in finishes for each in finish.drafts.values()), DraftCounts())
    assert total == sum(engine.stats().totals.drafts.values(), DraftCounts())
    checks = [span for (span,) in backend.steps if span.outputs > 1]
    assert (total.rounds, total.drafted) == (len(checks), sum(s.outputs - 1 for s in checks))
    assert total.accepted == 180 - len(backend.steps)
    assert kind == "auto" or set(finishes[0].drafts) == {kind}


@pytest.mark.parametrize("limit", range(1, 12))
@pytest.mark.parametrize("how", ["max_tokens", "stop", "cancel", "context", "processor"])
def test_an_answer_ends_at_any_token_of_a_step_and_resumes_from_there(make_engine, how, limit):
    sizes = {"ctx_size": 46 + limit if how == "context" else 128, "bias": 99}
    engine, _ = make_engine(**sizes, speculation=SpeculationConfig.of("ngram"))
    request = greedy(CYCLE, limit if how == "max_tokens" else None, top_logprobs=1)
    run = Run(replace(request, stop_tokens=frozenset([limit - 1] * (how == "stop"))))
    if how == "cancel":
        run.react = lambda run: len(run.ids) == limit and run.handle.cancel()
    if how == "processor":
        run.request = replace(request, logits_processor=EveryFifth(fail_at=limit))
    ids = alone(engine, run).ids
    assert len(ids) == limit
    if how != "context":
        again = Request([*CYCLE, *ids, 40], Sampling(temperature=0), 3, top_logprobs=5)
        resumed = alone(engine, again)
        assert resumed.finish.cached_tokens == 46 + limit - (how != "processor")
        assert told(resumed) == told(alone(make_engine(**sizes)[0], again))


@pytest.mark.parametrize("kind", KINDS)
def test_a_logits_processor_sees_only_the_tokens_that_go_out(make_engine, kind):
    processors = EveryFifth(), EveryFifth()
    for processor, speculation in zip(processors, [None, SpeculationConfig.of(kind)], strict=True):
        engine, _ = make_engine(**GUESSABLE, speculation=speculation)
        run = alone(engine, greedy(CYCLE, 80, logits_processor=processor))
    expected = [call for token in run.ids for call in ("restrict", token)]
    assert processors[1].calls == processors[0].calls == expected
    assert sum(each.accepted for each in run.finish.drafts.values()) > 20


def test_snapshots_stay_where_they_would_be(make_engine):
    ends = []
    for speculation in (None, SpeculationConfig.of("ngram")):
        engine, _ = make_engine(2048, ubatch_size=512, bias=99, speculation=speculation)
        alone(engine, greedy(CYCLE * 22, 40))
        nodes = descendants(engine._tiers.tree.root)
        ends.append({snapshot.end for node in nodes for snapshot in node.snapshots})
    assert ends[0] == ends[1] == {1012, 1024, 1051}


def test_sampling_keeps_the_models_distribution(make_engine):
    """The second and third tokens, which a step with drafts gives, against exact probabilities."""
    engine, _ = make_engine(64, 1, bias=3, mtp=True, speculation=SpeculationConfig.of("mtp"))
    sampling, draws = Sampling(top_k=3, temperature=1.5), 1000
    runs = [alone(engine, Request([5], replace(sampling, seed=seed), 4)) for seed in range(draws)]
    seen = Counter(tuple(run.ids[:3]) for run in runs)
    drafts = engine.stats().totals.drafts["mtp"]
    assert 0.2 < drafts.accepted / drafts.drafted < 0.8

    _, model = make_engine(64, 1, bias=3)
    exact = {(): 1.0}
    for _ in range(3):
        longer = {}
        for prefix, chance in exact.items():
            (logits,) = model.step([Span(np.array([5, *prefix]), 0, np.array([0]), 0)])
            best = np.argsort(-logits)[:3]
            weights = np.exp(logits[best] / 1.5)
            for token, weight in zip(best.tolist(), weights / weights.sum(), strict=True):
                longer[*prefix, token] = chance * weight
        exact = longer
    assert set(seen) <= set(exact)
    statistic = sum((seen[key] - draws * p) ** 2 / (draws * p) for key, p in exact.items())
    assert statistic < 26 + 4 * math.sqrt(2 * 26)  # chi-squared, within four standard deviations


@pytest.mark.parametrize(
    ("speculation", "longest"),
    [
        (SpeculationConfig.of("none"), 1),
        (SpeculationConfig.of("auto", 0), 1),
        (SpeculationConfig.of("mtp"), 4),
        (SpeculationConfig.of("ngram", 2), 3),
        (SpeculationConfig.of("auto", 16), 8),
        (SpeculationConfig.of("ngram", 2, n_min=3), 1),
        (SpeculationConfig.of("ngram", 64, n_min=48), 8),
        (SpeculationConfig.of("mtp", n_min=5), 6),
    ],
)
def test_the_options_bound_a_step(make_engine, speculation, longest):
    engine, backend = make_engine(bias=99, mtp=True, speculation=speculation)
    assert alone(engine, greedy(CYCLE, 46)).events[:-1] == [Token(each) for each in CYCLE]
    assert max(span.outputs for (span,) in backend.steps) == longest


def test_drafts_fit_a_back_end_with_few_outputs(make_engine):
    engine, backend = make_engine(bias=99, mtp=True, speculation=SpeculationConfig.of("mtp"))
    backend.capacity = replace(backend.capacity, step_outputs=4)
    runs = together(engine, greedy(CYCLE[23:], 23), greedy(CYCLE[24:], 23))
    assert [run.ids for run in runs] == [CYCLE[:23]] * 2
    assert [2, 2] in ([span.outputs for span in step] for step in backend.steps)


def test_a_text_of_rare_tokens_is_drafted_from_the_whole_vocabulary(make_engine):
    engine, backend = make_engine(bias=99, mtp=True, speculation=SpeculationConfig.of("mtp"))
    alone(engine, greedy([45] * 12, 70))
    assert (backend.drafted[0][1], backend.drafted[-1][1]) == (True, False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("trimmed", range(10))
def test_drafts_do_not_change_what_a_later_prompt_reuses(make_engine, kind, trimmed):
    """On a real back end, a token that is reused is rounded otherwise than one read again."""

    def reused(speculation):
        engine, _ = make_engine(bias=99, mtp=True, speculation=speculation)
        history = [*CYCLE, *alone(engine, greedy(CYCLE, 41)).ids]
        return alone(engine, greedy([*history[: len(history) - trimmed], 40])).finish.cached_tokens

    assert reused(SpeculationConfig.of(kind)) == reused(SpeculationConfig.of("none"))


class SuccessorProposer:
    """Drafts the one token that the back end favours."""

    name = "successor"

    def __init__(self, backend, config, clock):
        self.rates, self.sequences, self.outcomes = AcceptanceRates([0.5]), set(), []

    def add(self, sequence):
        self.sequences.add(sequence)

    def remove(self, sequence):
        self.sequences.remove(sequence)

    def propose(self, context):
        ready = (each for each, limit in context.limits.items() if limit)
        return {
            each: Proposal([successor(int(each.tokens[-1]))], [0], self.rates) for each in ready
        }

    def observe(self, sequence, outcomes):
        self.outcomes += outcomes


@pytest.mark.parametrize("kind", ["auto", "successor"])
def test_a_new_proposer_needs_only_its_place_in_the_list(make_engine, monkeypatch, kind):
    for module in (speculator, engine_core):
        monkeypatch.setattr(module, "PROPOSERS", [*PROPOSERS, SuccessorProposer])
    engine, _ = make_engine(bias=99, speculation=SpeculationConfig.of(kind))
    run = alone(engine, greedy([0], 22))
    assert run.ids == CYCLE[1:23]
    assert run.finish.drafts["successor"].accepted >= 7
    assert engine.stats().totals.drafts["successor"] == run.finish.drafts["successor"]
    proposer = engine._core._speculator.proposers[-1]
    assert (set(proposer.outcomes), proposer.sequences) == ({True}, set())
    assert proposer.rates.rates[0] > 0.9
