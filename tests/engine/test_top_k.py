"""A back end that scores only the best tokens changes no answer."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from benchmarks.streams import generate
from pintpot.core.config import SpeculationConfig
from pintpot.engine import Request, Sampling
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from tests.engine.speculative.test_speculation import CYCLE, GUESSABLE, EveryFifth, random_request
from tests.support.driver import alone, together
from tools import standin


class WakesAt:
    """After some tokens, allows only multiples of seven."""

    def __init__(self, count):
        self._left = count

    @property
    def resting(self):
        return self._left > 0

    def restrict(self, logits):
        if not self.resting:
            logits[np.arange(len(logits)) % 7 > 0] = -np.inf

    def accept(self, token):
        self._left -= 1


def leave_out_all_that_it_may(backend):
    """Returns the list of each span's `top_k`."""
    step, seen = backend.step, []

    def partial_step(spans):
        logits = step(spans)
        rows = iter(logits)
        for span in spans:
            seen.append(span.top_k)
            for row in (next(rows) for _ in range(span.outputs)):
                rest = np.setdiff1d(np.arange(len(row)), span.adjusted) if span.top_k else []
                row[sorted(rest, key=lambda token: -row[token])[span.top_k :]] = -np.inf
        return logits

    backend.step, backend.uses_top_k = partial_step, True
    return seen


@pytest.mark.parametrize("kind", ["none", "mtp"])
def test_answers_are_those_of_the_whole_head(make_engine, kind):
    def requests():
        rng = random.Random(0)
        for _ in range(24):
            request = random_request(rng, [])
            bias = rng.choice([{}, {3: 4.0, 9: -np.inf}])
            penalty = rng.choice([0, 2, -1])
            sampling = replace(request.sampling, logit_bias=bias, presence_penalty=penalty)
            processor = rng.choice([None, WakesAt(rng.randrange(20))])
            yield replace(request, sampling=sampling, logits_processor=processor)

    options = {"banned": [49], "speculation": SpeculationConfig.of(kind), **GUESSABLE}
    (plain, _), (engine, backend) = make_engine(**options), make_engine(**options)
    seen = leave_out_all_that_it_may(backend)
    found, expected = (together(each, *requests()) for each in (engine, plain))
    assert [run.ids for run in found] == [run.ids for run in expected]
    assert set(seen) == {0, 1, 5}


@pytest.mark.parametrize(
    "needy",
    [
        {"top_logprobs": 2},
        {"sampling": Sampling(temperature=1, top_k=0)},
        {"logits_processor": WakesAt(0)},
        {"logits_processor": EveryFifth()},  # which cannot say whether it rests
        {"scores_prompt": True},
    ],
)
def test_a_request_that_could_need_any_logit_asks_for_all(make_engine, needy):
    engine, backend = make_engine()
    seen = leave_out_all_that_it_may(backend)
    list(generate(engine, replace(Request(CYCLE, Sampling(temperature=0), 1), **needy)))
    assert set(seen) == {0}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    with mock.patch.dict(standin.SIZES, wide=replace(standin.TINY, vocab=9000)):
        return standin.write(
            tmp_path_factory.mktemp("wide") / "wide.gguf", "wide", "ud_q4_k_xl", mtp=True
        )


def test_the_cpu_answers_alike_with_its_copy_of_the_head_and_without(real_engine, wide):
    sampling = Sampling(temperature=1, top_k=20, presence_penalty=1.5, seed=1)
    plain = real_engine(wide, ctx_size=256, repack=False, spec_type="none")
    copied = real_engine(wide, ctx_size=256, spec_type="mtp")
    request = Request(CYCLE, sampling, 30)
    assert alone(copied, request).ids == alone(plain, request).ids
    assert "top_logits" in copied._core._backend.take_profile()
    assert copied._core._backend.uses_top_k
    assert not plain._core._backend.uses_top_k


def test_the_copy_is_planned_only_in_spare_ram(wide):
    def plan(**more):
        return plan_for(Options.of(str(wide), device="cpu", ctx_size=256, **more)).fit

    roomy = plan(ram=8 << 30, cache_ram=0)
    full = plan(ram=8 << 30, cache_ram=8 << 10)
    assert (roomy.copies_head, full.copies_head) == (True, False)
    (memory,) = plan(ram=8 << 30, cache_ram=0, repack=False).memories
    assert roomy.memories[0].parts["weights"] - memory.parts["weights"] == 9008 * 256 * 7 // 16
    assert "output head" in [reason.setting for reason in roomy.reasons]
    assert not plan(ram=8 << 30, repack=False).copies_head
