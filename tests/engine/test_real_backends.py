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

        def make(device, ubatch_size):
            model = str(standin(request.param, "q8_0"))
            settings = Settings(
                model,
                device=device,
                ctx_size=256,
                threads=1,
                parallel=3,
                ubatch_size=ubatch_size,
                cache_ram=16,
            )
            backend = load_backend(settings).backend
            undo.callback(backend.close)
            engine = Engine(backend, settings.ctx_size, settings.parallel, ubatch_size)
            undo.callback(engine.close)
            return engine

        yield make


# On the CPU, other cuts round the int8 activations differently, unless every span is short.
@pytest.mark.parametrize(
    ("device", "ubatch_size", "error"), [("reference", 32, 0.01), ("cpu", 8, 0)]
)
def test_a_rewound_snapshot_gives_the_cold_answer(start, device, ubatch_size, error):
    engine = start(device, ubatch_size)
    alone(engine, greedy(PROMPT, 3))
    turn = [*PROMPT[:-2], *range(20)]
    warm = alone(engine, greedy(turn, 1, top_logprobs=1024))
    cold = alone(engine, greedy(turn, 1, top_logprobs=1024, use_cache=False))
    assert (warm.finish.cached_tokens, cold.finish.cached_tokens) == (68, 0)
    assert dict(warm.events[0].top) == pytest.approx(dict(cold.events[0].top), abs=error)


def test_company_and_pre_emption_change_no_bit(start, caplog):
    engine = start("cpu", 32)
    requests = [greedy(PROMPT[n:], 185, top_logprobs=1, use_cache=False) for n in (0, 5, 65)]
    solo = [alone(engine, request).events[:-1] for request in requests]
    with caplog.at_level("INFO"):
        assert [run.events[:-1] for run in together(engine, *requests)] == solo
    assert "the context is full" in caplog.text
