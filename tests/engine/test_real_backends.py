"""The engine on real back ends, with a tiny hybrid model and a tiny plain one."""

from contextlib import ExitStack

import pytest

from pintpot.engine import Engine
from pintpot.runtime import load_backend
from pintpot.settings import Settings
from tests.support.driver import alone, greedy, together

PROMPT = [7 * i % 700 for i in range(70)]


@pytest.fixture(params=["tiny", "tiny-llama"])
def start(request, standin):
    with ExitStack() as undo:

        def make(device, ctx_size):
            model = str(standin(request.param, "q8_0"))
            settings = Settings(model, None, device, ctx_size, 1, 3, ubatch_size=32, cache_ram=16)
            backend = load_backend(settings).backend
            undo.callback(backend.close)
            engine = Engine(backend, ctx_size, settings.parallel, settings.ubatch_size)
            undo.callback(engine.close)
            return engine

        yield make


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_rewound_snapshot_gives_the_cold_answer(start, device):
    engine = start(device, 256)
    alone(engine, greedy(PROMPT, 3))
    turn = [*PROMPT[:-2], *range(20)]
    warm = alone(engine, greedy(turn, 1, top_logprobs=1024))
    cold = alone(engine, greedy(turn, 1, top_logprobs=1024, use_cache=False))
    assert (warm.finish.cached_tokens, cold.finish.cached_tokens) == (68, 0)
    assert dict(warm.events[0].top) == pytest.approx(dict(cold.events[0].top), abs=0.05)


def test_company_and_pre_emption_change_no_bit(start, caplog):
    engine = start("cpu", 256)
    requests = [greedy(PROMPT[n:], 185, top_logprobs=1, use_cache=False) for n in (0, 5, 65)]
    solo = [alone(engine, request).events[:-1] for request in requests]
    with caplog.at_level("INFO"):
        assert [run.events[:-1] for run in together(engine, *requests)] == solo
    assert "the context is full" in caplog.text
