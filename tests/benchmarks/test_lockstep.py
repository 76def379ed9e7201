import itertools
import random
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from benchmarks import lockstep
from benchmarks.compare.engines import BenchError
from pintpot.options import Options
from pintpot.runtime import Piece, TextRequest, start

REQUEST = TextRequest([5, 6, 7], {"seed": 1}, 6, ignore_eos=True)


@pytest.fixture
def runtimes(standin):
    settings = Options.of(str(standin()), device="cpu", threads=1, ctx_size=256, spec_type="none")
    with ExitStack() as stack:
        yield [stack.enter_context(closing(start(settings, {}))) for _ in range(2)]


def before_each_step(runtime, action):
    step = runtime._backend.step
    runtime._backend.step = lambda spans: (action(), step(spans))[1]


def test_each_side_is_charged_for_its_own_steps_and_none_runs_ahead(runtimes, monkeypatch):
    costs, steps = (1, 100), []
    monkeypatch.setattr(lockstep, "time", SimpleNamespace(perf_counter=lambda: sum(steps)))
    for runtime, cost in zip(runtimes, costs, strict=True):
        before_each_step(runtime, lambda cost=cost: steps.append(cost))

    answers = lockstep.answer(runtimes, REQUEST, random.Random(0))

    assert [each.finish.prompt_seconds for each in answers] == [1, 100]
    assert [each.finish.generation_seconds for each in answers] == [5, 500]
    assert set(zip(steps[::2], steps[1::2], strict=True)) == {(1, 100), (100, 1)}
    alone = [p.token.id for p in runtimes[0].stream(REQUEST) if isinstance(p, Piece) and p.token]
    assert [each.tokens for each in answers] == [alone, alone]


def test_a_side_that_fails_is_reported(runtimes):
    left = itertools.count(2, -1)
    before_each_step(runtimes[1], lambda: 1 / next(left))
    with pytest.raises(BenchError, match="A step failed"):
        lockstep.answer(runtimes, REQUEST, random.Random(0))


def test_an_interrupted_run_lets_go_of_the_engines(runtimes):
    orders = iter([[0, 1], [1, 0]])

    def sample(runners, _):
        if not (order := next(orders, None)):
            raise KeyboardInterrupt
        return [runners[index] for index in order]

    with pytest.raises(KeyboardInterrupt):
        lockstep.answer(runtimes, REQUEST, SimpleNamespace(sample=sample))
    for runtime in runtimes:
        *_, done = runtime.stream(REQUEST)
        assert done.finish.generated_tokens == 6
